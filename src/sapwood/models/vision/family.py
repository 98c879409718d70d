"""What the vision families have in common."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec
import numpy as np

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import convert, one_spelling
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.models.vision.towers.layers import Adaptable, Stacker, Tensors, Tower

T = TypeVar("T")
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

# What a checkpoint may hold beyond the layer whose features are taken, or for another layout.
_SPARE = re.compile(
    r"tower\.(newline|vit\.(encoder\.layers|post_layernorm|head|embeddings\.position_ids)\b.*)"
)
_LANGUAGE_MODELS = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "phi3": "Phi3ForCausalLM",
}


class TowerInput(NamedTuple):
    """A run of positions that one call of the tower fills."""

    length: int
    inputs: dict[str, np.ndarray]
    # [3, length] time, row and column, from the end of the last text. None counts on as text.
    positions: np.ndarray | None = None


# Of what replaces a placeholder: features, text, or a token by its id.
Piece = TowerInput | str | int


class Vision(ABC):
    """A family, made from config.json and the settings. Any thread may use it."""

    text_config: dict[str, Any]  # the language model's own config.json
    placeholders: dict[str, int]  # the token for an "image", and for a "video" if there is one
    # The image placeholder's text, where a checkpoint's tokenizer may lack it.
    image_text: str | None = None
    tower_checkpoint: Checkpoint | None = None  # pinned, if the config names one apart
    num_video_frames = 16  # taken from a video file
    # The tokens on either side of a placeholder that go with it, when a video takes its place.
    video_brackets: tuple[int, int] | None = None
    num_deep_features = (
        0  # the decoder's first layers, to whose outputs the tower adds features too
    )
    max_span_tokens = 0  # stated only where a span attends both ways, and so must fit in one step
    # Whether the white space at the ends of a layout is tokenized together with the prompt's own.
    joins_white_space: ClassVar[bool] = False
    # The start of a tensor's name in a checkpoint, and its start here. The first match counts.
    renames: ClassVar[Mapping[str, str]]

    @property
    def text_width(self) -> int:
        """The language model's hidden size. Configs leave out only the default, a 7B model's."""
        return convert(self.text_config.get("hidden_size", 4096), int)

    def modality(self, asked: Modality, num_images: int) -> Modality:
        """How an image is treated, in a prompt that has that many."""
        return asked

    @property
    @abstractmethod
    def sight(self) -> object:
        """All but weights that shapes an image's features, however the files spell it."""

    @abstractmethod
    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[Piece]:
        """What replaces a placeholder. Lazy, so that a caller can stop once it is too long."""

    @abstractmethod
    def _tower(self, tensors: "Tensors") -> "Tower": ...

    def build_tower(self, weights: "Stacker") -> "Adaptable":
        from sapwood.models.vision.towers.layers import Adaptable, Tensors

        tensors = Tensors(weights)
        return Adaptable(self._tower(tensors), tensors)

    def num_values(self) -> tuple[int, int]:
        """Of the tower's weights, and of the activations that it may hold at once."""
        tower, sizes = self._outline()
        return sum(sizes.values()), tower.working_values

    def arrange(self, stored: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        """A checkpoint's tensors, under the names by which the decoder and the tower ask."""
        return self.rename(self._complete(renamed(stored, self.renames), self._outline()[1]))

    def rename(self, stored: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
        """The same for any of its tensors, with none added."""
        _, wanted = self._outline()
        arranged = {}
        for name, tensor in renamed(stored, self.renames).items():
            if name in wanted:
                # A convolution whose stride is its size is a product with each patch.
                rows = tensor.flatten(1) if tensor.ndim > 2 else tensor
                arranged[name] = rows if rows.ndim else rows[None]  # a scalar is one row
            elif not _SPARE.fullmatch(name):
                arranged[name] = tensor
        return arranged

    def _complete(
        self, tensors: dict[str, "Tensor"], wanted: Mapping[str, int]
    ) -> dict[str, "Tensor"]:
        """Adds those that the family keeps outside its checkpoint."""
        return tensors

    def _outline(self) -> tuple["Tower", dict[str, int]]:
        """A tower without values, and the size of each tensor that it asks for."""
        from sapwood.models.vision.towers.layers import OutlineStacker

        outline = OutlineStacker()
        return self.build_tower(outline), outline.sizes


def renamed(tensors: Mapping[str, T], renames: Mapping[str, str]) -> dict[str, T]:
    def rename(name: str) -> str:
        old = next(filter(name.startswith, renames), None)
        return name if old is None else renames[old] + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}


def language_model(config: dict[str, Any], model_type: str) -> dict[str, Any]:
    """`config`, as that of a text model of this type."""
    if model_type not in _LANGUAGE_MODELS:
        raise StartupError(
            f"the model's text_config is of type {model_type}, which is not supported with "
            f"images; Sapwood has {', '.join(_LANGUAGE_MODELS)}"
        )
    return config | {"architectures": [_LANGUAGE_MODELS[model_type]], "model_type": model_type}


def nested_text_config(raw: dict[str, Any], settings: ModelSettings) -> dict[str, Any]:
    """`text_config`, with what is said of it outside, and the user's overrides at the top level."""
    text = one_spelling(convert(raw.get("text_config") or {}, dict[str, Any]))
    for key in ("dtype", "eos_token_id", "quantization_config", "tie_word_embeddings"):
        if raw.get(key) and not text.get(key):
            text[key] = raw[key]
    overrides = one_spelling(json.loads(settings.json_model_override_args))
    overrides.pop("model_type", None)
    return text | overrides
