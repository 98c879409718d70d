"""What the kernel is compiled for, and where its warps meet in shared memory.

That is one buffer: the stages of pages, those of tiles' queries, a page's weights, and the *signs*.
A stage's sign is a barrier for being filled and one for being emptied. A tile's also holds its
*notice*, with a barrier of its own: its number, the first and the end of its keys, and its first
page.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.paged.job import JobGeometry
from sapwood.kernels.cuda.relay.geometry import PAGE
from sapwood.kernels.cuda.relay.rings import swizzled, view

ROWS = tl.constexpr(16)  # of a tile
SIZE = tl.constexpr(128)  # of a head
HALF_BYTES = tl.constexpr(2 * PAGE.value * SIZE.value)  # a page's keys, or its values
BOX_ROWS = tl.constexpr(16)  # of a page, that one copy takes
TILE_STAGES = tl.constexpr(3)
EMPTIED, NOTICED, NOTICE, _SIGN_BYTES = map(tl.constexpr, (8, 16, 32, 48))


@dataclass(frozen=True)
class QueuedGeometry(JobGeometry):
    block_rows: int
    num_stages: int  # of pages


@gluon.jit
def queries_in(
    memory: gl.shared_memory_descriptor, stage: tl.tensor, G: tl.constexpr
) -> gl.shared_memory_descriptor:
    return _after_pages(memory, stage, SIZE, G)


@gluon.jit
def weights_in(memory: gl.shared_memory_descriptor, G: tl.constexpr) -> gl.shared_memory_descriptor:
    return _after_pages(memory, TILE_STAGES * SIZE // PAGE, PAGE, G)


@gluon.jit
def _after_pages(
    memory: gl.shared_memory_descriptor, index: tl.tensor, WIDTH: tl.constexpr, G: tl.constexpr
) -> gl.shared_memory_descriptor:
    per_half: tl.constexpr = HALF_BYTES // (2 * ROWS * WIDTH)
    matrices = view(memory, memory.dtype, [memory.shape[0] * per_half, ROWS, WIDTH], swizzled(2))
    return matrices.index(2 * G.num_stages * per_half + index)


@gluon.jit
def sign_at(index: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Those of tiles, those of pages, and then the one of `wants_tile`."""
    first: tl.constexpr = 2 * G.num_stages * HALF_BYTES + 2 * ROWS * (TILE_STAGES * SIZE + PAGE)
    return ptx.shared_base() + first + index * _SIGN_BYTES


@gluon.jit
def wants_tile(G: tl.constexpr) -> tl.tensor:
    """The barrier that flips whenever few of a tile's pages are left to fetch."""
    return sign_at(TILE_STAGES + G.num_stages, G)


@gluon.jit
def stage_of(count: tl.tensor, IS_PAGE: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """Where the page or tile after so many others goes, its sign, and the parity of its lap."""
    num_stages: tl.constexpr = G.num_stages if IS_PAGE else TILE_STAGES
    count = count.to(gl.uint32)
    stage = (count % num_stages).to(gl.int32)
    return stage, sign_at(stage + TILE_STAGES * IS_PAGE, G), count // num_stages & 1


@gluon.jit
def await_notice(count: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Of the tile after so many others. A number beyond the queue's says that none is left."""
    _, sign, lap = stage_of(count, False, G)
    ptx.wait(sign + NOTICED, lap)
    text: tl.constexpr = "ld.volatile.shared.v4.u32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(text, "=r,=r,=r,=r,r", [sign + NOTICE], _ints(4), False, 1)


@gluon.constexpr_function
def _ints(count: int) -> tuple[tl.dtype, ...]:
    return (gl.int32,) * count


@gluon.jit
def page_at(table_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return gl.load(table_ptr + first // PAGE * G.table_width, first < end, 0)


@gluon.jit
def rows_read(first: tl.tensor, end: tl.tensor) -> tl.tuple:
    """How many rows of a stage a page fills, and how many of them are zeros before its keys.

    Past `end` a page holds whatever its last owner left, and 0 x NaN is NaN. The copy engine gives
    zeros for rows before a page's start, and is asked for less than a box of them.
    """
    num_keys = gl.minimum(gl.maximum(end - first, 0), PAGE)
    num_zeros = -num_keys & (BOX_ROWS - 1)
    return num_keys + num_zeros, num_zeros
