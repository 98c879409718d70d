"""What a program's loaders and consumers agree on."""

from collections.abc import Hashable
from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon

from sapwood.kernels.cuda.products import place_of

STRIP = tl.constexpr(64)
BLOCK = tl.constexpr(128)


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
    block_rows: int
    num_consumers: int
    depth: int  # blocks to a step
    num_stages: int
    registers: int  # of a consumer's thread
    scales_sums: bool  # whether a block's one scale multiplies its sums, rather than its weights


@gluon.constexpr_function
def plane_of(tiling: StripTiling, index: int) -> Plane:
    return tiling.planes[index]


@gluon.jit
def corner_of(piece: tl.tuple, work: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Its tile's first row of inputs, and its first strip."""
    tile, num_row_blocks = piece[0] // T.num_steps, work[0] // T.num_out_blocks
    row_block, out_block = place_of(tile, num_row_blocks, T.num_out_blocks, 2048 // T.block_rows)
    return row_block * T.block_rows, out_block * T.num_consumers


@gluon.jit
def weight_rows(strip: tl.tensor, indices: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Of a strip, and whether they exist. A gated one has as many of each half of the matrix."""
    size: tl.constexpr = STRIP // (1 + T.gated)
    outputs = strip * size + indices % size
    return outputs + indices // size * T.out_width, outputs < T.out_width
