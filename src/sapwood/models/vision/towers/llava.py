"""Every LLaVA's tower: an encoder, a projector, and the reading of a grid that `tiles` plans."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.models.vision.llava_recipe import LlavaRecipe, Newlines, Reading
from sapwood.models.vision.towers.layers import ACTIVATIONS, Pixels, Tensors, squares, stitched
from sapwood.models.vision.towers.vit import VitEncoder
from sapwood.protocol.request import Span

_TILES_AT_ONCE = 8


class LlavaTower:
    def __init__(self, recipe: LlavaRecipe, width: int, tensors: Tensors) -> None:
        vit, has_bias = recipe.vit, recipe.projector_bias
        self.recipe = recipe
        self.encoder = VitEncoder(vit, recipe.depths, tensors)
        self.pixels = Pixels(recipe.preprocessor, self.encoder.places.weight)
        inputs = vit.hidden_size * len(recipe.depths)
        self.up = tensors.dense(inputs, width, "projector.linear_1", has_bias=has_bias)
        self.activation = ACTIVATIONS[recipe.projector_act]
        self.down = tensors.dense(width, width, "projector.linear_2", has_bias=has_bias)
        self.newline = tensors.stack(["newline"], width) if recipe.unpads else None

        tile_area = vit.image_size**2
        max_tiles = max((x * y // tile_area for x, y in recipe.canvases or ()), default=1)
        self.working_values = min(max_tiles, _TILES_AT_ONCE) * self.encoder.values_per_tile
        self.working_values += max_tiles * (4 * (vit.side**2 + 1) * width + 12 * tile_area)

    def encode(self, span: Span) -> Tensor:
        reading = Reading(*span.inputs["reading"].numpy().tolist())
        tiles = squares(self.pixels(span), self.recipe.vit.image_size)
        x = torch.cat([self._project(some) for some in tiles.flatten(0, 1).split(_TILES_AT_ONCE)])
        if self.recipe.is_grid:
            side = self.recipe.side
            x = stitched(x.view(*tiles.shape[:2], side, side, -1))
        return self._read(x, reading)

    def _project(self, tiles: Tensor) -> Tensor:
        recipe = self.recipe
        x = self.encoder(tiles)[:, int(recipe.drops_first) :]
        if recipe.pool_stride > 1:
            grids = x.unflatten(1, (recipe.vit.side, recipe.vit.side))
            x = squares(grids, recipe.pool_stride).mean((3, 4)).flatten(1, 2)
        return self.down(self.activation(self.up(x)))

    def _read(self, grid: Tensor, reading: Reading) -> Tensor:
        """[rows, columns, hidden] -> [reading.length, hidden]"""
        top, left, height, width, newlines = reading
        grid = grid[top : grid.shape[0] - top, left : grid.shape[1] - left]
        if grid.shape[:2] != (height, width):
            planes = F.interpolate(grid.movedim(2, 0)[None], (height, width), mode="bilinear")
            grid = planes[0].movedim(0, 2)
        if self.newline is not None and newlines != Newlines.NONE:
            lines = grid if newlines == Newlines.EACH_ROW else grid.flatten(0, 1)[None]
            grid = torch.cat([lines, self.newline.expand(len(lines), 1, -1)], dim=1)
        return grid.flatten(0, 1)
