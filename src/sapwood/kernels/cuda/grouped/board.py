"""Gives each tile to the next program that is free, so that all end together.

Tiles are numbered list after list. A loader takes the next number, and posts that tile on a *board*
in shared memory for its consumers: the expert, the block of outputs, the place of its first pair in
the list, and how many pairs it has, which is 0 when there are no more tiles.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sapwood.kernels.cuda.grouped.ring import ROWS_LAYOUT
from sapwood.kernels.cuda.hopper import barrier
from sapwood.kernels.cuda.rings import make_barriers

# More than a loader can be ahead, which is a tile for each stage, and a few.
_NUM_POSTS = tl.constexpr(16)
_IN_EACH_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def first_tile(lists: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """`lists` are the counts, the pairs, the room in one list, and the count of tiles taken.

    With a tile comes how far the *search* has got: an expert, the length of its list, and the
    blocks in the lists before it.
    """
    start = gl.to_tensor(0), gl.load(lists[0]), gl.to_tensor(0)
    return _find_tile(lists, start, gl.program_id(0), T)


@gluon.jit
def next_tile(lists: tl.tuple, search: tl.tuple, T: tl.constexpr) -> tl.tuple:
    num_taken = gl.atomic_add(lists[3], 1, sem="relaxed")
    return _find_tile(lists, search, gl.num_programs(0) + num_taken, T)


@gluon.jit
def _find_tile(lists: tl.tuple, search: tl.tuple, number: tl.tensor, T: tl.constexpr) -> tl.tuple:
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
def make_board() -> tl.tuple:
    posts = gl.allocate_shared_memory(gl.int32, [_NUM_POSTS, 4], _PLAIN)
    return posts, make_barriers(_NUM_POSTS, 1)


@gluon.jit
def post_tile(board: tl.tuple, turn: tl.tensor, tile: tl.tuple) -> None:
    fields = gl.arange(0, 4, _IN_EACH_THREAD)
    post = fields
    for i in gl.static_range(4):
        post = gl.where(fields == i, tile[i], post)
    board[0].index(turn % _NUM_POSTS).store(post)
    barrier()
    mbarrier.arrive(board[1].index(turn % _NUM_POSTS))


@gluon.jit
def await_tile(board: tl.tuple, turn: tl.tensor) -> tl.tuple:
    mbarrier.wait(board[1].index(turn % _NUM_POSTS), turn // _NUM_POSTS & 1)
    post = board[0].index(turn % _NUM_POSTS).load(_IN_EACH_THREAD)
    tile: tl.tuple = ()
    for i in gl.static_range(4):
        tile += (gl.sum(gl.where(gl.arange(0, 4, _IN_EACH_THREAD) == i, post, 0), 0),)
    return tile


@gluon.jit
def pairs_of(lists: tl.tuple, tile: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    """A column of so many of a tile's pairs, with -1 past its end."""
    expert, _, first, size = tile
    places = gl.arange(0, SIZE, gl.SliceLayout(1, ROWS_LAYOUT))
    return gl.load(lists[1] + (expert * lists[2] + first) + places, places < size, -1)[:, None]
