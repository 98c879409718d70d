"""Finds a tile by its number. Tiles are numbered list after list.

A tile is its expert, its block of outputs, the place of its first pair in the list, and how many
pairs it has, which is 0 past the last tile. `lists` start with the counts, the pairs, and the room
in one list.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.grouped.ring import ROWS_LAYOUT


@gluon.jit
def first_tile(lists: tl.tuple, number: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """With it comes a *search*: an expert, the length of its list, and the blocks before that."""
    start = gl.to_tensor(0), gl.load(lists[0]), gl.to_tensor(0)
    return later_tile(lists, start, number, T)


@gluon.jit
def later_tile(lists: tl.tuple, search: tl.tuple, number: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Takes the search on from where it got."""
    expert, count, num_blocks = search
    row_block = number // T.num_out_blocks
    while (expert < T.num_experts) & ((row_block - num_blocks) * T.block_rows >= count):
        num_blocks += (count + T.block_rows - 1) // T.block_rows
        expert += 1
        count = gl.load(lists[0] + expert, expert < T.num_experts, 0)
    first = (row_block - num_blocks) * T.block_rows
    size = gl.maximum(0, gl.minimum(count - first, T.block_rows))
    tile = expert, number % T.num_out_blocks, first, size
    return tile, (expert, count, num_blocks)


@gluon.jit
def pairs_of(lists: tl.tuple, tile: tl.tuple, FIRST: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """A column of so many of a tile's pairs, with -1 past its end."""
    expert, _, first, size = tile
    places = FIRST + gl.arange(0, SIZE, gl.SliceLayout(1, ROWS_LAYOUT))
    return gl.load(lists[1] + (expert * lists[2] + first) + places, places < size, -1)[:, None]
