"""LLaVA, LLaVA-NeXT and LLaVA-OneVision, in the format of transformers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from msgspec import Struct

from sapwood.models.config_files import Count, convert
from sapwood.models.vision.family import TokenId, TowerInput, language_model, nested_text_config
from sapwood.models.vision.llava_recipe import LlavaRecipe
from sapwood.models.vision.pixels import read_preprocessor
from sapwood.models.vision.tiles import Tiled, max_tiles_of
from sapwood.models.vision.vit import Activation, read_vit
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings


class _LlavaConfig(Struct, kw_only=True):
    vision_config: dict[str, Any]
    image_token_index: TokenId = 32000
    image_token_id: TokenId | None = None  # another spelling
    image_text: str | None = None  # given for a GGUF file, whose vocabulary may lack that token
    video_token_index: TokenId = 151647
    video_token_id: TokenId | None = None
    projector_hidden_act: Activation = "gelu"
    multimodal_projector_bias: bool = True
    vision_feature_select_strategy: Literal["default", "full"] = "default"
    vision_feature_layer: int | list[int] = -2
    image_grid_pinpoints: list[tuple[Count, Count]] | None = None  # heights and widths
    vision_aspect_ratio: str = "anyres_max_9"


class Llava(Tiled):
    """One tile for each image."""

    defaults: ClassVar[dict[str, Any]] = {}
    default_types: ClassVar = "llama", "clip"
    renames: ClassVar = {
        # As checkpoints are written,
        "language_model.": "",
        "vision_tower.vision_model.": "tower.vit.",
        "vision_tower.": "tower.vit.",
        "multi_modal_projector.": "tower.projector.",
        "image_newline": "tower.newline",
        # and as transformers holds them.
        "model.language_model.": "model.",
        "model.vision_tower.vision_model.": "tower.vit.",
        "model.vision_tower.": "tower.vit.",
        "model.multi_modal_projector.": "tower.projector.",
        "model.image_newline": "tower.newline",
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        self.config = config = convert(self.defaults | raw, _LlavaConfig)
        text, (text_type, vit_type) = nested_text_config(raw, settings), self.default_types
        self.text_config = language_model(text, str(text.get("model_type", text_type)))
        self.placeholders = {"image": config.image_token_id or config.image_token_index}
        self.image_text = config.image_text
        vit, states = read_vit(config.vision_config, vit_type), config.vision_feature_layer
        preprocessor = read_preprocessor(raw, settings)
        self.recipe = LlavaRecipe(
            vit=vit,
            preprocessor=preprocessor,
            depths=[vit.depth(each) for each in (states if isinstance(states, list) else [states])],
            drops_first=config.vision_feature_select_strategy == "default",
            projector_act=config.projector_hidden_act,
            projector_bias=config.multimodal_projector_bias,
            pads=bool(preprocessor.do_pad),
        )


class LlavaNext(Llava):
    """Any resolution, with the padding cropped."""

    defaults: ClassVar[dict[str, Any]] = {
        "image_grid_pinpoints": [(336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008)]
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        super().__init__(raw, settings)
        canvases = [(width, height) for height, width in self.config.image_grid_pinpoints or ()]
        self.recipe = replace(self.recipe, canvases=canvases, stitches=True, unpads=True)


class LlavaOnevision(LlavaNext):
    """Bounds an image's features, and has a token for video."""

    defaults: ClassVar[dict[str, Any]] = {
        "image_token_index": 151646,
        "vision_feature_select_strategy": "full",
        "vision_feature_layer": -1,
        "image_grid_pinpoints": [(384 * y, 384 * x) for y in range(1, 7) for x in range(1, 7)],
    }
    default_types: ClassVar = "qwen2", "siglip"
    num_video_frames = 32

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        super().__init__(raw, settings)
        if not self.image_text:  # which then stands for a video too
            self.placeholders["video"] = self.config.video_token_id or self.config.video_token_index
        if (max_tiles := max_tiles_of(self.config.vision_aspect_ratio)) is None:
            raise StartupError("the model's vision_aspect_ratio must be like anyres_max_9")
        self.recipe = replace(self.recipe, max_tiles=max_tiles)

    def modality(self, asked: Modality, num_images: int) -> Modality:
        return "multi-images" if asked == "image" and num_images > 1 else asked

    def _video(self, clip: Clip) -> Iterator[TowerInput]:
        for number, frame in enumerate(clip.frames, 1):
            yield self._tile(frame, number == clip.num_frames, halved=True)
