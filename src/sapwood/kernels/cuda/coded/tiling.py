"""Which thread of the vector kernel holds what.

Tensors are [rows, blocks, j, r]. A thread has one j of one block, or of a few, and at each *step* a
run of neighbouring rows. Warps that a row leaves over take further runs.
"""

from dataclasses import dataclass

import triton.language as tl
from triton import cdiv, next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.planar.matrix import BLOCK, PlanarLayout

MAX_STEPS = 32  # each of a warp's threads keeps the sums of one


@dataclass(frozen=True)
class VectorTiling:
    """All that the kernel is compiled for."""

    sections: tuple[PlanarLayout, ...]
    halves: int  # of the weights: 2 if they are gated, and steps then take them in turn
    activation: str | None
    run_rows: int
    num_warps: int
    room_bytes: int  # in shared memory, for steps that are on their way
    num_turns: int = 1  # of a program, each with a step of every half

    @property
    def out_width(self) -> int:
        return sum(each.num_rows for each in self.sections) // self.halves

    @property
    def in_width(self) -> int:
        return self.sections[0].in_width

    @property
    def num_blocks(self) -> int:
        return -(-self.in_width // BLOCK)

    @property
    def held_blocks(self) -> int:
        return max(8, next_power_of_2(self.num_blocks))

    @property
    def row_warps(self) -> int:
        """That share a row."""
        return min(self.num_warps, self.held_blocks // 8)

    @property
    def step_rows(self) -> int:
        return self.num_warps // self.row_warps * self.run_rows

    @property
    def num_steps(self) -> int:
        return self.num_turns * self.halves

    @property
    def held_turns(self) -> int:
        return int(next_power_of_2(self.num_turns))

    @property
    def num_programs(self) -> int:
        """For one row of inputs."""
        rows = self.num_steps * self.step_rows
        return sum(cdiv(each.num_rows, rows) for each in self.sections)

    def stage_bytes(self, section: PlanarLayout) -> int:
        block_bytes = 4 * sum(each.num_words for each in section.planes)
        return self.step_rows * self.held_blocks * block_bytes


@gluon.constexpr_function
def count_stages(tiling: VectorTiling, section: PlanarLayout) -> int:
    """The steps that are on their way at once."""
    return min(tiling.num_steps, max(1, tiling.room_bytes // tiling.stage_bytes(section)))


@gluon.constexpr_function
def words_layout(tiling: VectorTiling, size: int, along_rows: bool = False) -> gl.BlockedLayout:
    """Where a thread has so many words of a block. Its loads go along those, or along its rows."""
    warps = [tiling.num_warps // tiling.row_warps, tiling.row_warps, 1, 1]
    order = [0, 3, 2, 1] if along_rows else [3, 2, 0, 1]
    return gl.BlockedLayout([tiling.run_rows, 1, 1, size], [1, 8, 4, 1], warps, order)


@gluon.constexpr_function
def stage_layout(along_rows: bool) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, [0, 3, 2, 1] if along_rows else [3, 2, 1, 0])


@gluon.constexpr_function
def pairs_layout(tiling: VectorTiling) -> gl.BlockedLayout:
    """Of the inputs, two to a word: [1, blocks, j, r, v, u], where n is 2 u + v."""
    warps = [tiling.num_warps // tiling.row_warps, tiling.row_warps, 1, 1, 1, 1]
    return gl.BlockedLayout([1, 1, 1, 4, 2, 2], [1, 8, 4, 1, 1, 1], warps, [5, 4, 3, 2, 0, 1])


@gluon.constexpr_function
def kept_layout(tiling: VectorTiling) -> gl.BlockedLayout:
    """Of sums: [rows, a row's warps, steps]."""
    warps = [tiling.num_warps // tiling.row_warps, tiling.row_warps, 1]
    return gl.BlockedLayout([tiling.run_rows, 1, 1], [1, 1, 32], warps, [2, 0, 1])


@gluon.constexpr_function
def ends_layout(tiling: VectorTiling, num_parts: int) -> gl.BlockedLayout:
    """Of [rows, parts, turns, halves], where a thread has all that an output needs."""
    rows = min(32, tiling.step_rows)
    threads, warps = [rows, 1, 32 // rows, 1], [1, 1, tiling.num_warps, 1]
    return gl.BlockedLayout([1, num_parts, 1, tiling.halves], threads, warps, [3, 1, 0, 2])


@gluon.constexpr_function
def along(layout: gl.BlockedLayout, rank: int, axis: int) -> gl.SliceLayout:
    for other in reversed(range(rank)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def indices(
    SIZE: tl.constexpr, AXIS: tl.constexpr, RANK: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Along one axis of so many."""
    own = gl.arange(0, SIZE, along(LAYOUT, RANK, AXIS))
    for other in gl.static_range(RANK):
        if other != AXIS:
            own = gl.expand_dims(own, other)
    return own
