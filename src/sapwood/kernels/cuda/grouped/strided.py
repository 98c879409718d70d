"""Shares tiles out in a fixed order, in which each group of warps finds them for itself.

Tiles are numbered list after list, and a program takes those that are a grid apart.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.grouped.ring import ROWS_LAYOUT


@gluon.jit
def first_tile(lists: tl.tuple, number: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """`lists` are the counts, the pairs, and the room in one list.

    A tile is its number, its expert, the length of that list, and the blocks in earlier lists.
    Past the last tile, the expert is `num_experts`.
    """
    return later_tile(lists, (number, gl.to_tensor(0), gl.load(lists[0]), gl.to_tensor(0)), 0, T)


@gluon.jit
def later_tile(lists: tl.tuple, tile: tl.tuple, distance: tl.tensor, T: tl.constexpr) -> tl.tuple:
    number, expert, count, before = tile
    row_block = (number + distance) // T.num_out_blocks
    while (expert < T.num_experts) & ((row_block - before) * T.block_rows >= count):
        before += (count + T.block_rows - 1) // T.block_rows
        expert += 1
        count = gl.load(lists[0] + expert, expert < T.num_experts, 0)
    return number + distance, expert, count, before


@gluon.jit
def block_of(lists: tl.tuple, tile: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Where a tile's pairs are listed, and how many it has."""
    number, expert, count, before = tile
    first = (number // T.num_out_blocks - before) * T.block_rows
    return lists[1] + expert * lists[2] + first, gl.minimum(count - first, T.block_rows)


@gluon.jit
def pairs_of(block: tl.tuple, FIRST: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """A column of so many of a block's pairs, with -1 past its end."""
    places = FIRST + gl.arange(0, SIZE, gl.SliceLayout(1, ROWS_LAYOUT))
    return gl.load(block[0] + places, places < block[1], -1)[:, None]
