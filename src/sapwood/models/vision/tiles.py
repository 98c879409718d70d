"""How every LLaVA cuts an image into its tower's squares, and lays out their features.

One span is a canvas of one or more tiles. Their features form a grid, which is cropped, resized
and read by rows.
"""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from sapwood.models.vision.family import TowerInput, Vision
from sapwood.models.vision.llava_recipe import LlavaRecipe, Newlines, Reading
from sapwood.models.vision.pixels import Size, centred
from sapwood.protocol.clip import Clip, Modality

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors, Tower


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

    def _tower(self, tensors: "Tensors") -> "Tower":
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
