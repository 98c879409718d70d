"""Qwen3.5: Qwen3-VL's tower, whose features all come from its last layer."""

from typing import Any, ClassVar

from sapwood.models.config_files import convert
from sapwood.models.vision.qwen3_vl import Qwen3VL
from sapwood.protocol.settings import ModelSettings

_TOKENS = {
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
    "image_token_id": 248056,
    "video_token_id": 248057,
}


class Qwen35VL(Qwen3VL):
    language_model = "Qwen3_5"
    pixel_defaults: ClassVar = {
        "image_mean": (0.5, 0.5, 0.5),
        "image_std": (0.5, 0.5, 0.5),
        "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
    }
    # Some releases of transformers saved fine-tunes with these prefixes.
    renames: ClassVar = {
        "model.language_model.visual.": "tower.",
        "model.language_model.language_model.language_model.": "model.",
        **Qwen3VL.renames,
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        vit = convert(raw["vision_config"], dict[str, Any])
        shallow: dict[str, Any] = vit | {"deepstack_visual_indexes": []}
        super().__init__(_TOKENS | raw | {"vision_config": shallow}, settings)


class Qwen35MoeVL(Qwen35VL):
    language_model = "Qwen3_5Moe"
