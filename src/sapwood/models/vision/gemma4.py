"""Gemma 4: an image keeps its shape within a budget, and a video's frames follow their times."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
from msgspec import Struct

from sapwood.models.config_files import Count, convert
from sapwood.models.vision.family import Piece, TokenId, TowerInput, Vision
from sapwood.models.vision.gemma3 import gemma_text_config
from sapwood.models.vision.pixels import (
    Positive,
    Preprocessor,
    Size,
    read_own_preprocessor,
    read_video_preprocessor,
)
from sapwood.models.vision.vit import Gemma4Vit, PatchEmbedding
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors, Tower

G = TypeVar("G", bound=Gemma4Vit | PatchEmbedding)

_DEFAULT_INTERVAL_S = 1 / 24  # as transformers assumes
_TOKEN_BUDGETS = 70, 140, 280, 560, 1120  # those that it was trained on


class _Gemma4Config(Struct, kw_only=True):
    image_token_id: TokenId = 258880
    video_token_id: TokenId = 258884
    boi_token_id: TokenId = 255999
    eoi_token_id: TokenId = 258882


class _ImageBudget(Preprocessor, kw_only=True):
    image_mean: tuple[float, float, float] = 0, 0, 0
    image_std: tuple[Positive, Positive, Positive] = 1, 1, 1
    do_normalize: bool = False
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    max_soft_tokens: int = 280

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_soft_tokens not in _TOKEN_BUDGETS:
            raise ValueError(f"`max_soft_tokens` must be one of {_TOKEN_BUDGETS}")

    def grid(self, size: Size) -> Size:
        """In tokens: the largest of about that shape. A thin image still gets one row or column."""
        unit, most = self.patch_size * self.pooling_kernel_size, self.max_soft_tokens
        growth = math.sqrt(most * unit**2 / (size[0] * size[1]))
        columns, rows = (math.floor(growth * each / unit) for each in size)
        if columns and rows:
            return columns, rows
        length = min(max(size) // min(size), most)
        return (length, 1) if columns else (1, length)


class _VideoBudget(_ImageBudget, kw_only=True):
    do_normalize: bool = True
    max_soft_tokens: int = 70  # of each frame
    num_frames: Count = 32


class _PooledGridVision(Vision, Generic[G]):
    language_model: ClassVar[str]

    def __init__(self, raw: dict[str, Any], settings: ModelSettings, vit: G) -> None:
        config = convert(raw, _Gemma4Config)
        self.text_config = text = gemma_text_config(raw, settings, self.language_model)
        if text.get("hidden_size_per_layer_input") != 0 and text.get("pad_token_id", 0) != 0:
            raise StartupError("the model's pad_token_id must be 0, as an image's tokens are")
        self.placeholders = {"image": config.image_token_id, "video": config.video_token_id}
        self._brackets = config.boi_token_id, config.eoi_token_id
        self.vit = vit
        self.images = read_own_preprocessor(raw, settings, _ImageBudget)
        self.videos = read_video_preprocessor(settings, _VideoBudget)
        self.num_video_frames = self.videos.num_frames
        self.max_span_tokens = max(self.images.max_soft_tokens, self.videos.max_soft_tokens)
        for each in self.images, self.videos:
            if (each.patch_size, each.pooling_kernel_size) != (
                vit.patch_size,
                vit.pooling_kernel_size,
            ):
                raise StartupError(
                    "the patch_size and pooling_kernel_size of the model's image and video "
                    "processors must be its vision_config's"
                )
        if self.images.normalization != self.videos.normalization:
            raise StartupError("the model's image and video processors must normalise alike")
        if self.max_span_tokens > vit.max_side:
            raise StartupError(
                f"the model's max_soft_tokens is over its {vit.max_side} learned positions"
            )

    @property
    def sight(self) -> object:
        budgets = ((x.effects, x.max_soft_tokens) for x in (self.images, self.videos))
        return self.vit, *budgets

    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[Piece]:
        budget, (start, end) = self.videos if modality == "video" else self.images, self._brackets
        for index, frame in enumerate(clip.frames):
            if modality == "video":
                time_s = round(index * (clip.interval_s or _DEFAULT_INTERVAL_S), 6)
                minutes, seconds = divmod(int(time_s), 60)
                yield f"{' ' if index else ''}{minutes:02}:{seconds:02} "
            (columns, rows), unit = budget.grid(frame.size), self.vit.token_pixels
            pixels = np.asarray(budget.resize(frame, (columns * unit, rows * unit)))
            yield from (start, TowerInput(rows * columns, {"pixels": pixels}), end)


class Gemma4Vision(_PooledGridVision[Gemma4Vit]):
    language_model = "Gemma4"
    renames: ClassVar = {"model.vision_tower.": "tower.", "model.embed_vision.": "tower."}

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        super().__init__(raw, settings, convert(raw["vision_config"], Gemma4Vit))

    def _tower(self, tensors: "Tensors") -> "Tower":
        from sapwood.models.vision.towers.gemma4 import Gemma4Tower

        return Gemma4Tower(self.vit, self.images, self.max_span_tokens, self.text_width, tensors)


class Gemma4UnifiedVision(_PooledGridVision[PatchEmbedding]):
    language_model = "Gemma4Unified"
    renames: ClassVar = {
        "model.vision_embedder.": "tower.",
        "model.embed_vision.multimodal_embedder.": "tower.",
        "model.embed_vision.": "tower.",
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        super().__init__(raw, settings, convert(raw["vision_config"], PatchEmbedding))

    def _tower(self, tensors: "Tensors") -> "Tower":
        from sapwood.models.vision.towers.gemma4 import PatchTower

        return PatchTower(self.vit, self.images, self.max_span_tokens, self.text_width, tensors)
