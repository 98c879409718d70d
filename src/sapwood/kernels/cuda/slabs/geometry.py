"""What a program's loaders and consumers agree on."""

import math
from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda import ptx

BLOCK = tl.constexpr(64)  # columns
ROW_BYTES = tl.constexpr(128)  # of a block
STRIP = tl.constexpr(64)  # rows of inputs that one instruction multiplies
BARRIER_BYTES = tl.constexpr(1024)  # with which shared memory starts. The first is the pair's.


@dataclass(frozen=True)
class SlabRing:
    """Stages in shared memory. Each has a barrier for being filled, and then one for emptied."""

    start: int
    barriers: int
    num_rows: int
    depth: int  # blocks to a stage
    num_stages: int

    @property
    def block_bytes(self) -> int:
        return self.num_rows * int(ROW_BYTES.value)

    @property
    def end(self) -> int:
        return self.start + self.num_stages * self.depth * self.block_bytes


@dataclass(frozen=True)
class SlabTiling:
    """All that a kernel is compiled for."""

    inputs: SlabRing
    weights: SlabRing
    element: str  # as PTX names it
    halves: int  # 2 if gated
    activation: str | None
    neighbours: int  # outputs that a thread stores in one piece
    num_row_blocks: int
    num_splits: int  # 2 for pairs
    num_groups: int
    num_warps: int
    registers: int  # of a consumer's thread, or 0 for as many as it starts with

    @property
    def num_strips(self) -> int:
        """Of each group."""
        return math.ceil(self.inputs.num_rows / int(STRIP.value) / self.num_groups)

    @property
    def num_outputs(self) -> int:
        """Of a slab."""
        return self.weights.num_rows // self.halves

    @property
    def input_box(self) -> int:
        """Rows that one copy takes."""
        return math.gcd(self.inputs.num_rows, 256)

    @property
    def weight_box(self) -> int:
        """The same, of each half. So *runs* of this many gates and what they gate alternate."""
        return 4 * max(2, self.neighbours)


@gluon.jit
def stage_of(count: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """Where the block after so many others lies, its first barrier, and that one's phase."""
    place = count % (R.num_stages * R.depth)
    barrier = ptx.shared_base() + R.barriers + place // R.depth * 16
    phase = count // (R.num_stages * R.depth) & 1
    return ptx.shared_base() + R.start + place * R.block_bytes, barrier, phase


@gluon.jit
def own_tiles(T: tl.constexpr) -> tl.tuple:
    """The first, the stride, and which half of their columns."""
    splits: tl.constexpr = T.num_splits
    return gl.program_id(0) // splits, gl.num_programs(0) // splits, gl.program_id(0) % splits


@gluon.jit
def corner_of(tile: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Its first row and output. Neighbours share a slab, so that it is read from memory once."""
    return tile % T.num_row_blocks * T.inputs.num_rows, tile // T.num_row_blocks * T.num_outputs
