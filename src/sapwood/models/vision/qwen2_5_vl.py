"""Qwen2.5-VL: an image keeps its shape, and its tokens have positions in time, rows and columns."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from sapwood.models.config_files import convert
from sapwood.models.vision.family import (
    TokenId,
    TowerInput,
    Vision,
    language_model,
    nested_text_config,
)
from sapwood.models.vision.pixels import Size, read_preprocessor
from sapwood.models.vision.vit import WindowedVit
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors, Tower

# As Qwen samples video: two frames a second, of at most this many tokens for each pair.
_DEFAULT_INTERVAL_S = 0.5
_MAX_FRAME_TOKENS = 768
# Where they differ from Qwen2's.
_TEXT_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "eos_token_id": 151645,
}


class _QwenVlConfig(Struct, kw_only=True):
    vision_config: WindowedVit
    image_token_id: TokenId = 151655
    video_token_id: TokenId = 151656


class Qwen25VL(Vision):
    num_video_frames = 32
    renames: ClassVar = {
        "visual.": "tower.",
        "model.visual.": "tower.",
        "model.language_model.": "model.",
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        config = convert(raw, _QwenVlConfig)
        text = nested_text_config(raw, settings) if raw.get("text_config") else raw
        # An override that stretches the context need not repeat the axes.
        scaling = {"mrope_section": [16, 24, 24]} | text.get("rope_scaling", {})
        text = _TEXT_DEFAULTS | text | {"rope_scaling": scaling}
        self.text_config = language_model(text, "qwen2")
        self.placeholders = {"image": config.image_token_id, "video": config.video_token_id}
        self.vit = config.vision_config
        self.preprocessor = preprocessor = read_preprocessor(raw, settings)
        self._min_pixels = preprocessor.min_pixels or preprocessor.edges.shortest_edge or 56 * 56
        self._max_pixels = preprocessor.max_pixels or preprocessor.edges.longest_edge or 1003520
        if self._min_pixels > self._max_pixels:
            raise StartupError("the model's image processor has min_pixels above max_pixels")

    @property
    def sight(self) -> object:
        vit = asdict(self.vit) | {"rope_parameters": self.vit.rope_theta}
        return vit, self._min_pixels, self._max_pixels, self.preprocessor.effects

    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[TowerInput]:
        vit, max_pixels = self.vit, self._max_pixels
        if modality == "video":
            max_pixels = min(max_pixels, _MAX_FRAME_TOKENS * vit.token_pixels**2)
        frames = (
            np.asarray(self.preprocessor.resize(frame, self._scaled(frame.size, max_pixels)))
            for frame in clip.frames
        )
        patch_s = vit.temporal_patch_size * (clip.interval_s or _DEFAULT_INTERVAL_S)
        for index in count():
            if not (group := list(islice(frames, vit.temporal_patch_size))):
                return
            rows, columns = (each // vit.token_pixels for each in group[0].shape[:2])
            positions = np.indices((1, rows, columns), np.int32).reshape(3, -1)
            # Time never outruns the tokens, so every position lies within the model's context.
            positions[0] = int(index * min(patch_s * vit.tokens_per_second, rows * columns))
            yield TowerInput(rows * columns, {"pixels": np.stack(group)}, positions)

    def _scaled(self, size: Size, max_pixels: int) -> Size:
        """The nearest size in whole tokens whose area is within bounds."""
        unit, area = self.vit.token_pixels, size[0] * size[1]
        columns, rows = (round(each / unit) for each in size)
        if columns * rows * unit**2 > max_pixels:
            excess = math.sqrt(area / max_pixels)
            columns, rows = (max(1, math.floor(each / excess / unit)) for each in size)
        elif columns * rows * unit**2 < self._min_pixels:
            lack = math.sqrt(self._min_pixels / area)
            columns, rows = (math.ceil(each * lack / unit) for each in size)
        return columns * unit, rows * unit

    def _tower(self, tensors: "Tensors") -> "Tower":
        from sapwood.models.vision.towers.qwen2_5_vl import QwenTower

        return QwenTower(self.vit, self.preprocessor, self._max_pixels, self.text_width, tensors)
