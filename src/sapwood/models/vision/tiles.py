"""How every LLaVA cuts an image into its tower's squares, and lays out their features.

One span is a canvas of one or more tiles. Their features form a grid, which is cropped, resized
and read by rows.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL.Image import Image

from sapwood.models.vision.family import Tower, TowerInput, Vision
from sapwood.models.vision.pixels import Preprocessor, Size, centred
from sapwood.models.vision.vit import Activation, Vit
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors


class Newlines(IntEnum):
    NONE = 0
    AT_END = 1
    EACH_ROW = 2


class Reading(NamedTuple):
    """How a span's grid of features is read."""

    top: int  # rows dropped at the top, and as many at the bottom
    left: int
    height: int  # to which the rest is resized
    width: int
    newlines: int

    @property
    def length(self) -> int:
        return self.height * self.width + (0, 1, self.height)[self.newlines]


@dataclass(frozen=True, kw_only=True)
class LlavaRecipe:
    """All that the LLaVAs differ in, however their configs spell it."""

    vit: Vit
    preprocessor: Preprocessor
    depths: list[int]  # the tower's states after so many layers are joined, side by side
    drops_first: bool  # of a tile's features: CLIP's class token
    pool_stride: int = 1  # of an average over patches, before the projector
    projector_act: Activation = "gelu"
    projector_bias: bool = True

    pads: bool = False  # an image to a square, where it is not cut into tiles
    canvases: list[Size] | None = None  # the sizes that an image may be cut at
    stitches: bool = False  # tiles into one grid
    unpads: bool = False  # that grid; a learnt newline then ends each row, and each lone tile
    max_tiles: int | None = None  # a larger grid is shrunk to about their area

    def __post_init__(self) -> None:
        tile = self.vit.image_size
        self.preprocessor.check_fits(tile)
        if self.canvases is not None and (
            not self.canvases
            or any(width % tile or height % tile for width, height in self.canvases)
        ):
            raise StartupError(f"the model's image_grid_pinpoints must be multiples of {tile}")
        if not self.is_grid and (self.stitches or self.pool_stride > 1):
            raise StartupError(
                "the model's tiles are not grids of features: a class token must be dropped, and "
                "no patch; check its vision_feature_select_strategy or mm_vision_select_feature"
            )

    @property
    def is_grid(self) -> bool:
        """Whether a tile has one feature for each patch, and no other."""
        return self.drops_first == self.vit.has_class_token

    @property
    def side(self) -> int:
        """Of a tile, in features."""
        return self.vit.side // self.pool_stride


class Tiled(Vision):
    recipe: LlavaRecipe

    @property
    def sight(self) -> object:
        preprocessor = self.recipe.preprocessor
        return vars(self.recipe) | {"preprocessor": (preprocessor.edges, preprocessor.effects)}

    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[TowerInput]:
        recipe, preprocessor = self.recipe, self.recipe.preprocessor
        if modality == "video":
            yield from self._video(clip)
        elif modality == "image" and recipe.canvases:
            yield from self._any_resolution(next(clip.frames), recipe.canvases)
        else:
            image = next(clip.frames)
            pads = recipe.pads or modality == "multi-images"
            yield self._tile(preprocessor.pad_to_square(image) if pads else image, recipe.unpads)

    def _video(self, clip: Clip) -> Iterator[TowerInput]:
        for frame in clip.frames:
            square = self.recipe.preprocessor.pad_to_square(frame)
            yield self._tile(square, self.recipe.unpads, halved=True)

    def _tile(self, image: Image, has_newline: bool, *, halved: bool = False) -> TowerInput:
        recipe = self.recipe
        image = recipe.preprocessor.fit(image, recipe.vit.image_size)
        if recipe.is_grid:
            height = width = math.ceil(recipe.side / 2) if halved else recipe.side
        else:
            height, width = 1, recipe.side**2 + recipe.vit.has_class_token - recipe.drops_first
        newlines = Newlines.AT_END if has_newline else Newlines.NONE
        return _features(image, Reading(0, 0, height, width, newlines))

    def _any_resolution(self, image: Image, canvases: list[Size]) -> Iterator[TowerInput]:
        """The whole image as one tile, and then in as much detail as the best canvas holds."""
        recipe, tile = self.recipe, self.recipe.vit.image_size
        yield self._tile(recipe.preprocessor.resize(image, (tile, tile)), False)

        width, height = size = min(canvases, key=lambda canvas: _loss(image.size, canvas))
        scale_x, scale_y = width / image.width, height / image.height
        if scale_x < scale_y:
            fitted = width, min(math.ceil(image.height * scale_x), height)
        else:
            fitted = min(math.ceil(image.width * scale_y), width), height
        canvas = centred(recipe.preprocessor.resize(image, fitted), size)
        if recipe.stitches:
            rows, columns = height // tile * recipe.side, width // tile * recipe.side
            yield _features(canvas, self._reading(image.size, rows, columns))
            return
        for top in range(0, height, tile):
            for left in range(0, width, tile):
                yield self._tile(canvas.crop((left, top, left + tile, top + tile)), False)

    def _reading(self, image: Size, rows: int, columns: int) -> Reading:
        if not self.recipe.unpads:
            return Reading(0, 0, rows, columns, Newlines.NONE)
        width, height = image
        top = max(0, rows - height * columns // width) // 2
        left = max(0, columns - width * rows // height) // 2
        rows, columns = rows - 2 * top, columns - 2 * left
        if max_tiles := self.recipe.max_tiles:
            excess = math.sqrt(rows * columns / (max_tiles * self.recipe.side**2))
            if excess > 1.1:
                rows, columns = max(1, int(rows // excess)), max(1, int(columns // excess))
        return Reading(top, left, rows, columns, Newlines.EACH_ROW)

    def _tower(self, tensors: "Tensors") -> Tower:
        from sapwood.models.vision.towers.llava import LlavaTower

        return LlavaTower(self.recipe, self.text_width, tensors)


def max_tiles_of(aspect_ratio: str) -> int | None:
    """The K of `anyres_max_K`."""
    match = re.fullmatch(r"anyres_max_([1-9]\d*)", aspect_ratio)
    return int(match[1]) if match else None


def _features(canvas: Image, reading: Reading) -> TowerInput:
    inputs = {"pixels": np.asarray(canvas), "reading": np.array(reading, np.int32)}
    return TowerInput(reading.length, inputs)


def _loss(image: Size, canvas: Size) -> tuple[int, int]:
    """The best canvas keeps most of the image's pixels, and then wastes least."""
    scale = min(canvas[0] / image[0], canvas[1] / image[1])
    kept = min(int(image[0] * scale) * int(image[1] * scale), image[0] * image[1])
    return -kept, canvas[0] * canvas[1]
