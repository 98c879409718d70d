"""Qwen3-VL: an image keeps its shape, and a video is images that each follow their time in text."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct

from sapwood.models.config_files import Count, convert
from sapwood.models.vision.family import TokenId, TowerInput, nested_text_config
from sapwood.models.vision.pixels import Size, read_video_edges
from sapwood.models.vision.qwen import DEFAULT_INTERVAL_S, QwenVision
from sapwood.models.vision.vit import DeepstackVit
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors, Tower


class _Qwen3VlConfig(Struct, kw_only=True):
    vision_config: DeepstackVit
    vision_start_token_id: TokenId = 151652
    vision_end_token_id: TokenId = 151653


class Qwen3VL(QwenVision[DeepstackVit]):
    language_model: ClassVar[str] = "Qwen3VLText"

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        config = convert(raw, _Qwen3VlConfig)
        super().__init__(raw, settings, config.vision_config)
        text = nested_text_config(raw, settings)
        # Only the outer one counts: transformers writes true inside an untied model with experts.
        is_tied = raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
        architectures = [f"{self.language_model}ForCausalLM"]
        self.text_config = text | {"architectures": architectures, "tie_word_embeddings": is_tied}
        self.video_brackets = config.vision_start_token_id, config.vision_end_token_id
        self.num_deep_features = len(self.vit.deepstack_visual_indexes)
        if self.num_deep_features >= convert(text.get("num_hidden_layers", 24), Count):
            raise StartupError(
                "the model's deepstack_visual_indexes must be fewer than its num_hidden_layers"
            )
        edges = read_video_edges(settings)
        self._video_pixels = edges.shortest_edge or 4096, edges.longest_edge or 25165824  # in all

    @property
    def sight(self) -> object:
        return super().sight, self._video_pixels

    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[TowerInput | str]:
        if modality != "video":
            bounds = self._min_pixels, self._max_pixels
            yield from self._grids(clip, lambda size: self._scaled(size, *bounds))
            return
        step, last = self.vit.temporal_patch_size, clip.num_frames - 1
        interval_s = clip.interval_s or DEFAULT_INTERVAL_S
        grids = self._grids(clip, lambda size: self._frame_size(size, clip.num_frames))
        for index, grid in enumerate(grids):
            ends = index * step, min((index + 1) * step - 1, last)
            yield f"<{sum(ends) * interval_s / 2:.1f} seconds><|vision_start|>"
            yield grid
            yield "<|vision_end|>"

    def _frame_size(self, size: Size, num_frames: int) -> Size:
        """The frames share the video's pixels, with any that fill out the last patch."""
        (least, most), step = self._video_pixels, self.vit.temporal_patch_size
        num_padded = math.ceil(num_frames / step) * step
        growth = max(1, self.vit.token_pixels / min(size))
        size = int(size[0] * growth), int(size[1] * growth)
        each = min(self._max_frame_pixels, most // num_frames)
        return self._scaled(size, least / num_padded, each * num_frames / num_padded)

    def _tower(self, tensors: "Tensors") -> "Tower":
        from sapwood.models.vision.towers.qwen3_vl import DeepstackTower

        return DeepstackTower(
            self.vit, self.preprocessor, self._max_pixels, self.text_width, tensors
        )


class Qwen3VLMoe(Qwen3VL):
    language_model = "Qwen3VLMoeText"
