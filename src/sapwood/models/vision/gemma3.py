"""Gemma 3: an image is squeezed into one square, and may be followed by crops of itself."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from msgspec import Struct, structs
from PIL.Image import Image, Resampling

from sapwood.models.config_files import Count, convert
from sapwood.models.vision.family import Piece, TokenId, TowerInput, Vision, nested_text_config
from sapwood.models.vision.pixels import Positive, Preprocessor, read_own_preprocessor
from sapwood.models.vision.vit import read_vit
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors, Tower


class _Gemma3Config(Struct, kw_only=True):
    vision_config: dict[str, Any]
    mm_tokens_per_image: Count = 256
    boi_token_index: TokenId = 255999
    eoi_token_index: TokenId = 256000


class _Gemma3Preprocessor(Preprocessor, kw_only=True):
    image_mean: tuple[float, float, float] = 0.5, 0.5, 0.5
    image_std: tuple[Positive, Positive, Positive] = 0.5, 0.5, 0.5
    resample: Resampling = Resampling.BILINEAR
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Count = 256
    pan_and_scan_max_num_crops: Count = 4
    pan_and_scan_min_ratio_to_activate: Positive = 1.2

    def crops(self, image: Image) -> list[Image]:
        """Nearly square ones, side by side along its longer edge."""
        (short, long), least = sorted(image.size), self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = max(2, min(math.floor(long / short + 0.5), long // least))
        count = min(count, self.pan_and_scan_max_num_crops)
        if min(step := math.ceil(long / count), short) < least:
            return []
        ends = [(start, min(start + step, long)) for start in range(0, long, step)]
        if image.width >= image.height:
            return [image.crop((left, 0, right, short)) for left, right in ends]
        return [image.crop((0, top, short, bottom)) for top, bottom in ends]


def gemma_text_config(raw: dict[str, Any], settings: ModelSettings, family: str) -> dict[str, Any]:
    """Of these two keys the outer ones count: only there does a config list the end of a turn."""
    outer = {
        key: raw[key] for key in ("eos_token_id", "tie_word_embeddings") if raw.get(key) is not None
    }
    architectures = {"architectures": [f"{family}ForCausalLM"]}
    return {"hidden_size": 2304} | nested_text_config(raw, settings) | outer | architectures


class Gemma3Vision(Vision):
    joins_white_space = True
    renames: ClassVar = {
        f"{start}{old}": new
        for start in ("", "model.")
        for old, new in [
            ("vision_tower.vision_model.", "tower.vit."),
            ("vision_tower.", "tower.vit."),
            ("multi_modal_projector.", "tower.projector."),
        ]
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        config = convert(raw, _Gemma3Config)
        self.text_config = gemma_text_config(raw, settings, "Gemma3") | {
            "bidirectional_spans": True
        }
        self.placeholders = {"image": config.boi_token_index}
        self._brackets = config.boi_token_index, config.eoi_token_index
        self.max_span_tokens = config.mm_tokens_per_image
        self.vit = vit = read_vit(config.vision_config, "siglip")
        side = math.isqrt(config.mm_tokens_per_image)
        if vit.has_class_token or side**2 != config.mm_tokens_per_image or vit.side % side:
            raise StartupError(
                "the model's mm_tokens_per_image must be a square whose side divides the rows of "
                "patches of a SigLIP tower"
            )
        self._pooled_side = vit.side // side
        self.preprocessor = read_own_preprocessor(raw, settings, _Gemma3Preprocessor)
        edges = self.preprocessor.edges
        if {edges.width, edges.height, edges.shortest_edge} - {None, vit.image_size}:
            raise StartupError(
                f"the size in the model's image processor must be its tower's {vit.image_size}"
            )

    @property
    def sight(self) -> object:
        return self.vit, self.max_span_tokens, structs.replace(self.preprocessor, size=None)

    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[Piece]:
        """A video's frames are images without crops."""
        for frame in clip.frames:
            crops = [] if modality == "video" else self.preprocessor.crops(frame)
            yield "Here is the original image \n\n" if crops else "\n\n"
            yield from self._bracketed(frame)
            for index, crop in enumerate(crops):
                between = "" if index else "and here are some crops to help you see better "
                yield f"\n\n {between}\n\n"
                yield from self._bracketed(crop)
            yield "\n\n"

    def _bracketed(self, image: Image) -> list[Piece]:
        square = self.preprocessor.resize(image, (self.vit.image_size,) * 2)
        start, end = self._brackets
        return [start, TowerInput(self.max_span_tokens, {"pixels": np.asarray(square)}), end]

    def _tower(self, tensors: "Tensors") -> "Tower":
        from sapwood.models.vision.towers.gemma3 import Gemma3Tower

        return Gemma3Tower(self.vit, self.preprocessor, self._pooled_side, self.text_width, tensors)
