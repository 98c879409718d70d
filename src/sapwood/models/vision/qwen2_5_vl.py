"""Qwen2.5-VL: an image keeps its shape, and its tokens have positions in time, rows and columns."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from sapwood.models.config_files import convert
from sapwood.models.vision.family import TowerInput, language_model, nested_text_config
from sapwood.models.vision.qwen import DEFAULT_INTERVAL_S, QwenVision
from sapwood.models.vision.vit import WindowedVit
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors, Tower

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


class Qwen25VL(QwenVision[WindowedVit]):
    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        super().__init__(raw, settings, convert(raw, _QwenVlConfig).vision_config)
        text = nested_text_config(raw, settings) if raw.get("text_config") else raw
        # An override that stretches the context need not repeat the axes.
        scaling = {"mrope_section": [16, 24, 24]} | text.get("rope_scaling", {})
        text = _TEXT_DEFAULTS | text | {"rope_scaling": scaling}
        self.text_config = language_model(text, "qwen2")

    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[TowerInput]:
        most = self._max_frame_pixels if modality == "video" else self._max_pixels
        new_size = partial(self._scaled, min_pixels=self._min_pixels, max_pixels=most)
        patch_s = self.vit.temporal_patch_size * (clip.interval_s or DEFAULT_INTERVAL_S)
        for index, grid in enumerate(self._grids(clip, new_size)):
            assert grid.positions is not None
            # Time never outruns the tokens, so every position lies within the model's context.
            grid.positions[0] = int(index * min(patch_s * self.vit.tokens_per_second, grid.length))
            yield grid

    def _tower(self, tensors: "Tensors") -> "Tower":
        from sapwood.models.vision.towers.qwen2_5_vl import QwenTower

        return QwenTower(self.vit, self.preprocessor, self._max_pixels, self.text_width, tensors)
