"""Gives each tile to the next program that is free, so that all end together.

A loader takes the next number, and posts that tile on a *board* in shared memory for its consumers.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sapwood.kernels.cuda.grouped.tiles import later_tile
from sapwood.kernels.cuda.hopper import barrier
from sapwood.kernels.cuda.rings import make_barriers

# More than a loader can be ahead, which is a tile for each stage, and a few.
_NUM_POSTS = tl.constexpr(16)
_IN_EACH_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def next_tile(lists: tl.tuple, search: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """The last of `lists` counts the tiles that have been taken."""
    num_taken = gl.atomic_add(lists[3], 1, sem="relaxed")
    return later_tile(lists, search, gl.num_programs(0) + num_taken, T)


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
