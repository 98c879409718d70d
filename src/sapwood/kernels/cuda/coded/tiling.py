"""Which thread of the vector kernel holds what.

A *step* takes a *strip* of 16 rows, in a *chunk* of their columns. Each warp has one *unit* of
those, which is two blocks. Tensors are [units, blocks, rows, j, r], and a thread has one j of two
rows that are 8 apart, as the matrix units want them.
"""

from dataclasses import dataclass

import triton.language as tl
from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.planar.matrix import BLOCK, PlanarLayout

STRIP = gl.constexpr(16)
UNIT = gl.constexpr(2 * BLOCK)


@dataclass(frozen=True)
class VectorTiling:
    """All that the kernel is compiled for."""

    sections: tuple[PlanarLayout, ...]
    halves: int  # of the weights: 2 if they are gated, and steps then take them in turn
    activation: str | None
    num_units: int  # of a chunk, and so of warps
    room_bytes: int  # in shared memory, for steps that are on their way
    programs: tuple[int, ...]  # of each section, for one row of inputs
    num_turns: int  # of a program, each with a strip of every half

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
    def num_chunks(self) -> int:
        return -(-self.num_blocks // (2 * self.num_units))

    @property
    def num_strips(self) -> int:
        return self.num_turns * self.halves

    @property
    def num_steps(self) -> int:
        return self.num_chunks * self.num_strips

    @property
    def held_turns(self) -> int:
        return int(next_power_of_2(self.num_turns))

    def stage_bytes(self, section: PlanarLayout) -> int:
        unit_words = sum(2 * each.num_words // each.num_blocks for each in section.planes)
        return int(4 * STRIP.value * self.num_units * unit_words)


@gluon.constexpr_function
def count_stages(tiling: VectorTiling, section: PlanarLayout) -> int:
    """The steps that are on their way at once."""
    return min(tiling.num_steps, max(2, tiling.room_bytes // tiling.stage_bytes(section)))


@gluon.constexpr_function
def words_layout(tiling: VectorTiling) -> gl.BlockedLayout:
    warps = [tiling.num_units, 1, 1, 1, 1]
    return gl.BlockedLayout([1] * 5, [1, 1, 8, 4, 1], warps, [4, 3, 2, 1, 0])


@gluon.constexpr_function
def lanes_layout(
    tiling: VectorTiling, num_entries: int, num_words: int
) -> gl.DistributedLinearLayout:
    """The same, as a stage has them: [entries, rows x words], with so many entries to a unit."""
    size = num_words // 4
    own = [[0, x] for x in (1, 2) if x < size] + [[0, 8 * num_words]] + [[1, 0]] * (num_entries - 1)
    lanes = [[0, x] for x in (size, 2 * size, num_words, 2 * num_words, 4 * num_words)]
    warps = [[num_entries << bit, 0] for bit in range(tiling.num_units.bit_length() - 1)]
    shape = [num_entries * tiling.num_units, STRIP.value * num_words]
    return gl.DistributedLinearLayout(own, lanes, warps, [], shape)


@gluon.constexpr_function
def copied_layout(tiling: VectorTiling, num_words: int) -> gl.BlockedLayout:
    """Of a stage as it is filled, 16 bytes by each thread."""
    along_words = min(32, STRIP.value * num_words // 4)
    threads = [32 // along_words, along_words]
    return gl.BlockedLayout([1, 4], threads, [tiling.num_units, 1], [1, 0])


@gluon.constexpr_function
def inputs_layout(tiling: VectorTiling) -> gl.BlockedLayout:
    """Of [units, lanes, a lane's own]."""
    return gl.BlockedLayout([1, 1, 1], [1, 32, 1], [tiling.num_units, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def kept_layout(tiling: VectorTiling) -> gl.BlockedLayout:
    """Of sums: [units, rows, strips]."""
    return gl.BlockedLayout([1, 1, 1], [1, 8, 4], [tiling.num_units, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def ends_layout(tiling: VectorTiling, num_parts: int) -> gl.BlockedLayout:
    """Of [parts, rows, turns, halves], where a thread has all that an output needs."""
    warps = [1, 1, tiling.num_units, 1]
    return gl.BlockedLayout([num_parts, 1, 1, tiling.halves], [1, 16, 2, 1], warps, [3, 0, 1, 2])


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
