"""What a model that does not generate makes of a prompt's last state."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from sapwood.models.checkpoint import fetch, read_json
from sapwood.models.config_files import convert
from sapwood.models.families.base import Count
from sapwood.models.linear import Linear, Part
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Task
from sapwood.protocol.settings import Settings

_POOLING_FILE = "1_Pooling/config.json"  # sentence-transformers' record of how a model was trained


class Role(NamedTuple):
    """What the ending of an architecture's name says about the model's head."""

    task: Task
    head: str | None = None  # a classifier's name in the checkpoint
    has_hidden_layer: bool = False


# An ending comes before any that it ends with.
ROLES = {
    "ForCausalLM": Role("generate"),
    "LMHeadModel": Role("generate"),
    "ForConditionalGeneration": Role("generate"),
    "ForSequenceClassification": Role("classify", "score"),
    "ForClassification": Role("classify", "classification_head"),
    "ForRewardModel": Role("classify", "score", has_hidden_layer=True),
    "EmbeddingModel": Role("embed"),
    "Model": Role("embed"),
}


class _Labels(Struct):
    id2label: dict[int, str] | None = None
    num_labels: Count | None = None
    classification_out_size: Count | None = None


def read_labels(raw: dict[str, Any], role: Role) -> list[str]:
    if role.task != "classify":
        return []
    stated = convert(raw, _Labels)
    names = stated.id2label or {}
    count = stated.classification_out_size or stated.num_labels or len(names) or 2
    count = 1 if role.has_hidden_layer else count
    return [names.get(index, f"LABEL_{index}") for index in range(count)]


def refuse_other_pooling(settings: Settings) -> None:
    folder = fetch(
        settings.model_path,
        [_POOLING_FILE],
        revision=settings.revision,
        download_dir=settings.download_dir,
    )
    if (folder / _POOLING_FILE).is_file():
        stated = read_json(folder / _POOLING_FILE)
        if not (stated.get("pooling_mode_lasttoken") or stated.get("pooling_mode") == "lasttoken"):
            raise StartupError(
                f"the model's {_POOLING_FILE} asks for pooling that is not supported: "
                "use a model whose embedding is its last token's state"
            )


class Pool:
    """Makes an embedding, or applies a classifier's layers, with a ReLU between two."""

    def __init__(self, role: Role, hidden: int, num_labels: int, weights: Weights) -> None:
        def load(name: str, *shape: int) -> Tensor:
            return weights.stack({name: shape[0]}, *shape[1:], dtype=torch.float32)

        outputs = {role.head: num_labels} if role.head else {}
        if role.has_hidden_layer:
            outputs = {f"{role.head}.0": hidden, f"{role.head}.2": num_labels}
        parts = [Part.whole(f"{name}.weight", count, hidden) for name, count in outputs.items()]
        # These hold only adapters: scores are multiplied out in float32, which no backend does.
        self.linears = [Linear(weights.ops, "exact", [part]) for part in parts]
        self._matrices = [load(part.name, *part.shape) for part in parts]
        self._biases = [
            load(f"{name}.bias", count) if role.has_hidden_layer else None
            for name, count in outputs.items()
        ]

    def __call__(self, states: Tensor, adapter_slots: Tensor | None) -> Tensor:
        """[rows, hidden] -> float32 [rows, hidden or labels]"""
        x = states.float()
        for index, linear in enumerate(self.linears):
            x = x.relu_() if index else x
            y = F.linear(x, self._matrices[index], self._biases[index])
            x = linear.add_updates(x.to(states.dtype), adapter_slots, y)
        return x if self.linears else F.normalize(x)
