"""What a program's loaders and consumers agree on."""

from collections.abc import Hashable
from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.products import place_of
from sapwood.kernels.cuda.shapes import strips as shapes

NUM_CONSUMERS = tl.constexpr(shapes.NUM_CONSUMERS)
STRIP = tl.constexpr(64)
BLOCK = tl.constexpr(128)
HALF = tl.constexpr(64)  # of a block: as many inputs as a row of shared memory holds


@dataclass(frozen=True)
class Plane:
    """One tensor of a matrix, as int32 words. A row of a block has `width` of them.

    The four threads that share a row get the same words, or a quarter each, dealt `span` at a time.
    """

    width: int
    span: int  # 0 if they are not dealt
    length: int  # of a whole row
    row_stride: int
    block_stride: int  # from one `width` of words to the next
    word_stride: int = 1
    repeat: int = 1  # how many times in a row each word is read


@dataclass(frozen=True)
class StripTiling:
    """All that a kernel is compiled for."""

    coding: Hashable
    planes: tuple[Plane, ...]
    out_width: int
    out_stride: int
    gated: bool
    activation: str | None
    num_out_blocks: int
    num_steps: int  # of a tile
    heights: tuple[int, ...]  # that its tiles may have, in rising order
    depth: int  # blocks to a step
    num_stages: int  # of inputs, each for one step
    num_slots: int  # of weights, each for one *turn*: a consumer's part of a step
    num_turns: int  # in the rings of barriers: enough for both, and whole steps
    steps_in_flight: int  # of weights
    frees_early: bool  # whether a slot is freed before its turn at the matrix units, or after
    scales_sums: bool  # whether a block's one scale multiplies its sums, rather than its weights

    @property
    def block_rows(self) -> int:
        """That a stage has room for."""
        return self.heights[-1]

    @property
    def is_tall(self) -> bool:
        return len(self.heights) > 1


@gluon.constexpr_function
def plane_of(tiling: StripTiling, index: int) -> Plane:
    return tiling.planes[index]


@gluon.jit
def place_of_tile(piece: tl.tuple, work: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Its block of rows, and its first strip."""
    tile, num_row_blocks = piece[0] // T.num_steps, work[0] // T.num_out_blocks
    row_block, out_block = place_of(tile, num_row_blocks, T.num_out_blocks, 2048 // T.block_rows)
    return row_block, out_block * NUM_CONSUMERS


@gluon.jit
def height_of(rows: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """`rows` is how many the inputs have, and how many a tile has."""
    return rows[1] if T.is_tall else gl.to_tensor(T.block_rows)


@gluon.jit
def first_row_of(row_block: tl.tensor, rows: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """The copy engine pads slowly, so the last block moves back over the one before it."""
    height = height_of(rows, T)
    return tl.maximum(0, tl.minimum(row_block * height, rows[0] - height))


@gluon.jit
def weight_rows(strip: tl.tensor, indices: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Of a strip, and whether they exist. A gated one has as many of each half of the matrix."""
    size: tl.constexpr = STRIP // (1 + T.gated)
    outputs = strip * size + indices % size
    return outputs + indices // size * T.out_width, outputs < T.out_width
