"""What a LLaVA's tiling and its tower both go by."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from sapwood.models.vision.pixels import Preprocessor, Size
from sapwood.models.vision.vit import Activation, Vit
from sapwood.protocol.errors import StartupError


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
