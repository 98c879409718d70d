"""What a program's loader and its consumers agree on."""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.products import place_of

BLOCK = tl.constexpr(64)  # columns
STRIP = tl.constexpr(64)  # rows of inputs
RUN = tl.constexpr(32)  # rows of weights
_BAND = tl.constexpr(8)  # row blocks that are worked on together


@dataclass(frozen=True)
class HeadPlaces:
    """Where a product's outputs go, if they are queries, keys and values."""

    num_query: int
    num_kv: int
    page_size: int
    page_rows: int


@dataclass(frozen=True)
class TallTiling:
    """All that a kernel is compiled for."""

    num_consumers: int
    part_rows: int
    num_parts: int
    depth: int  # blocks to a stage
    num_stages: int
    in_width: int
    out_width: int
    activation: str | None  # of the gates
    heads: HeadPlaces | None  # or else it is gated

    @property
    def halves(self) -> int:
        return 1 if self.heads else 2

    @property
    def num_steps(self) -> int:
        """Of a tile."""
        return -(-self.in_width // (self.depth * int(BLOCK.value)))

    @property
    def block_rows(self) -> int:
        return self.num_consumers * int(STRIP.value)

    @property
    def block_out(self) -> int:
        return self.num_parts // self.halves * self.part_rows

    @property
    def num_out_blocks(self) -> int:
        return -(-self.out_width // self.block_out)


@gluon.jit
def count_tiles(num_rows: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return (num_rows + T.block_rows - 1) // T.block_rows * T.num_out_blocks


@gluon.jit
def corner_of(tile: tl.tensor, num_rows: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Its first row and output. Padding is slow, so the last block of rows moves back to fit."""
    num_row_blocks = (num_rows + T.block_rows - 1) // T.block_rows
    place = place_of(tile, num_row_blocks, T.num_out_blocks, _BAND)
    first_row = gl.maximum(0, gl.minimum(place[0] * T.block_rows, num_rows - T.block_rows))
    return first_row, place[1] * T.block_out


@gluon.jit
def first_weight_row(first_output: tl.tensor, PART: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return first_output + PART // T.halves * T.part_rows + PART % T.halves * T.out_width


@gluon.jit
def emptied(stage: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """That stage's barrier, at which each warp of consumers arrives.

    These lie in a spare buffer after the weights, which are the largest allocation and so the
    first. Gluon's own would have no address, and waits for them no bound.
    """
    num_rows: tl.constexpr = T.num_stages * T.depth * T.num_parts * T.part_rows
    return ptx.shared_base() + 2 * num_rows * BLOCK + 8 * stage
