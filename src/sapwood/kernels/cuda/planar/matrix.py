"""How a card holds a matrix whose weights are widened in registers.

Columns come in *blocks* of 128. A *plane* has a few int32 words for each block of each row, and
lies block after block, so that a tile of it is one piece of memory. Of the four threads j that give
the matrix units a row, each holds columns 32 r + 8 n + 2 j + h. So a plane has for each block:

    16 words   4 j + r     which `widen` gets as [rows, j, r]
    8 words    2 j + u     as two of [rows, j, 1]
    4 words    j           [rows, j, 1]
    1 word                 [rows, 1, 1]

A plane with half as many *entries* as there are blocks has one for each two of them.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

BLOCK = 128


@dataclass(frozen=True)
class PlaneShape:
    num_words: int  # of an entry's row
    num_blocks: int  # that share an entry
    entry_stride: int  # in words
    member_stride: int


@dataclass(frozen=True)
class PlanarLayout:
    """What a kernel is compiled for."""

    coding: Hashable
    planes: tuple[PlaneShape, ...]
    num_rows: int
    in_width: int


class PlanarMatrix(NamedTuple):
    # Elementwise: (words, r, block, CODING, DTYPE) -> for each n, [rows, j, r, h] of DTYPE.
    widen: Any
    coding: Hashable
    planes: tuple[Tensor, ...]  # [entries, rows or more, words], and for a stack its members first
    factors: Tensor | None  # float32, of each row's sums
    num_rows: int
    in_width: int

    @property
    def num_blocks(self) -> int:
        return -(-self.in_width // BLOCK)

    @property
    def plane_shapes(self) -> tuple[PlaneShape, ...]:
        return tuple(
            PlaneShape(x.shape[-1], self.num_blocks // x.shape[-3], x.stride(-3), x.stride(0))
            for x in self.planes
        )

    @property
    def layout(self) -> PlanarLayout:
        return PlanarLayout(self.coding, self.plane_shapes, self.num_rows, self.in_width)
