"""LLaVA as its authors save it: a language model's flat config, which names a separate tower."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from msgspec import Struct

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import Count, convert, read_json
from sapwood.models.vision.family import TokenId, TowerInput, language_model, renamed
from sapwood.models.vision.llava_recipe import LlavaRecipe
from sapwood.models.vision.pixels import PREPROCESSOR_FILES, Size, read_preprocessor
from sapwood.models.vision.tiles import Tiled, max_tiles_of
from sapwood.models.vision.vit import read_vit
from sapwood.protocol.clip import Clip
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from torch import Tensor

_VIT = "tower.vit."


class _OriginalLlavaConfig(Struct, kw_only=True):
    mm_vision_tower: str
    mm_vision_select_layer: int = -2
    mm_vision_select_feature: Literal["patch", "cls_patch"] = "patch"
    mm_projector_type: Literal["mlp2x_gelu"] = "mlp2x_gelu"
    mm_patch_merge_type: Literal["flat", "spatial", "spatial_unpad"] = "flat"
    mm_use_im_start_end: bool = False
    mm_resampler_type: Literal["spatial_pool"] | None = None
    image_aspect_ratio: str | None = None
    image_grid_pinpoints: list[tuple[Count, Count]] | str | None = None  # widths and heights
    image_token_index: TokenId | None = None

    def __post_init__(self) -> None:
        if self.mm_use_im_start_end:
            raise ValueError("`mm_use_im_start_end` is not supported")


class _VideoConfig(Struct, kw_only=True):
    num_frames: Count = 16
    mm_spatial_pool_stride: Count = 2
    mm_spatial_pool_mode: Literal["average"] = "average"


class LlavaLlama(Tiled):
    model_type: ClassVar = "llama"
    default_image_token: ClassVar = 32000
    image_text = "<image>"
    renames: ClassVar = {
        "model.vision_tower.vision_tower.vision_model.": _VIT,
        "model.vision_tower.vision_tower.": _VIT,
        "model.mm_projector.0.": "tower.projector.linear_1.",
        "model.mm_projector.2.": "tower.projector.linear_2.",
        "model.vision_resampler.mm_projector.0.": "tower.projector.linear_1.",
        "model.vision_resampler.mm_projector.2.": "tower.projector.linear_2.",
        "model.image_newline": "tower.newline",
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        config = convert(raw, _OriginalLlavaConfig)
        self.text_config = language_model(raw, self.model_type)
        self.placeholders = {"image": config.image_token_index or self.default_image_token}
        self.tower_checkpoint, folder = _find_tower(settings, config.mm_vision_tower)
        tower = read_json(folder / "config.json")
        # A whole CLIP or SigLIP model has a text half too.
        own = convert(tower.get("vision_config", tower), dict[str, Any])
        vit = read_vit(own, str(tower.get("model_type")))

        aspect = config.image_aspect_ratio or "square"
        cuts = aspect == "anyres" or max_tiles_of(aspect) is not None
        if not cuts and aspect not in ("square", "pad"):
            raise StartupError(
                f"the model's image_aspect_ratio {aspect!r} is not supported; "
                "Sapwood has square, pad, anyres and anyres_max_K"
            )
        self.recipe = LlavaRecipe(
            vit=vit,
            preprocessor=read_preprocessor(raw, settings, folder),
            depths=[vit.depth(config.mm_vision_select_layer)],
            drops_first=config.mm_vision_select_feature == "patch" and vit.has_class_token,
            pads=aspect == "pad",
            canvases=_canvases(config.image_grid_pinpoints, vit.image_size) if cuts else None,
            stitches=cuts and config.mm_patch_merge_type != "flat",
            unpads=config.mm_patch_merge_type == "spatial_unpad",
            max_tiles=max_tiles_of(aspect),
        )

    def _complete(
        self, tensors: dict[str, "Tensor"], wanted: Mapping[str, int]
    ) -> dict[str, "Tensor"]:
        missing = {name for name in wanted if name.startswith(_VIT)} - tensors.keys()
        if not (missing and self.tower_checkpoint):
            return tensors
        stored = renamed(_open_tower(self.tower_checkpoint), {"vision_model.": _VIT, "": _VIT})
        return tensors | {name: stored[name] for name in missing & stored.keys()}


class LlavaMistral(LlavaLlama):
    model_type: ClassVar = "mistral"


class LlavaQwen(LlavaLlama):
    model_type: ClassVar = "qwen2"
    default_image_token: ClassVar = 151646
    num_video_frames = 32


class LlavaVid(LlavaLlama):
    """A video is always `num_frames` frames, pooled, with no newlines."""

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        super().__init__(raw, settings)
        config = convert(raw, _VideoConfig)
        self.num_video_frames = config.num_frames
        stride = config.mm_spatial_pool_stride
        self.recipe = replace(self.recipe, pool_stride=stride, canvases=None, unpads=False)

    def _video(self, clip: Clip) -> Iterator[TowerInput]:
        count = self.num_video_frames if clip.num_frames > 1 else 1
        chosen = np.linspace(0, clip.num_frames - 1, min(count, clip.num_frames)).astype(int)
        uses = np.bincount(chosen)
        uses[-1] += count - len(chosen)
        for frame, num_uses in zip(clip.frames, uses, strict=False):
            if num_uses:
                yield from [self._tile(frame, False)] * num_uses


def _canvases(pinpoints: list[Size] | str | None, tile: int) -> list[Size]:
    if isinstance(pinpoints, list):
        return pinpoints
    if not (corners := re.findall(r"\(([1-9]\d?)x([1-9]\d?)\)", pinpoints or "")):
        raise StartupError(
            "the model's image_grid_pinpoints must be a list of sizes, or like (1x1),...,(6x6)"
        )
    columns, rows = (
        range(int(first), int(last) + 1)
        for first, last in zip(corners[0], corners[-1], strict=True)
    )
    return [(tile * x, tile * y) for x in columns for y in rows]


def _find_tower(settings: ModelSettings, name: str) -> tuple[Checkpoint, Path]:
    """With the folder of its configs. It may lie inside the model's own."""
    inside = Checkpoint.of(settings).path / name
    try:
        tower = Checkpoint.of(settings, str(inside) if inside.is_dir() else name).pinned()
        return tower, tower.fetch(["config.json", *PREPROCESSOR_FILES])
    except StartupError as error:
        hint = "set mm_vision_tower with --json-model-override-args"
        raise StartupError(f"cannot find the model's vision tower ({error}); {hint}") from error


def _open_tower(tower: Checkpoint) -> dict[str, "Tensor"]:
    """`--load-format pt` allows a pickled tower, and does not demand one."""
    try:
        return replace(tower, load_format="safetensors").tensors()
    except StartupError:
        if tower.load_format != "pt":
            raise
    return tower.tensors()
