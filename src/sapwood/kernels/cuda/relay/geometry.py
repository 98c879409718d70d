"""What the kernel is compiled for, and how each of its warps reads the layout of `tiles`."""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.paged.job import JobGeometry
from sapwood.kernels.cuda.paged.records import (
    END,
    FIRST_KEY,
    KIND_INTS,
    LAST_KEY,
    NUM_PROGRAMS,
    NUM_TILES,
    START,
    TILES_AT,
    records_of,
    rows_of,
    tile_at,
)

ROWS = tl.constexpr(64)  # of a consumer
PAGE = tl.constexpr(64)  # keys
SLAB = tl.constexpr(64)  # columns. Shared memory holds a matrix as one such strip after another.


@dataclass(frozen=True)
class RelayGeometry(JobGeometry):
    num_consumers: int
    block_rows: int
    block_keys: int
    num_buffers: int  # for keys, and as many for values
    query_buffers: int
    lags: bool  # whether values are a block behind keys


@gluon.jit
def share_of_work(layout_ptr: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """This program's number of tiles, counting one for each KV head, and where to find them."""
    num_all = gl.load(layout_ptr + KIND_INTS + NUM_TILES) * G.num_kv
    tiles_ptr = layout_ptr + gl.load(layout_ptr + KIND_INTS + TILES_AT)
    num_programs = gl.load(layout_ptr + NUM_PROGRAMS)
    num_rounds = num_all // num_programs
    num_tiles = num_rounds + (_dealt(num_rounds, num_programs) < num_all).to(gl.int32)
    return (
        gl.where(gl.program_id(0) < num_programs, num_tiles, 0),
        layout_ptr,
        tiles_ptr,
        num_programs,
    )


@gluon.jit
def _dealt(index: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Tiles are sorted by length, and dealt to and fro."""
    seat = gl.where(index % 2 == 0, gl.program_id(0), num_programs - 1 - gl.program_id(0))
    return index * num_programs + seat


@gluon.jit
def tile_of(work: tl.tuple, index: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """This program's tile of that number."""
    _, layout_ptr, tiles_ptr, num_programs = work
    return tile_at(layout_ptr, tiles_ptr, _dealt(index, num_programs), G)


@gluon.jit
def bounds_of(tile: tl.tuple, G: tl.constexpr) -> tl.tuple:
    """The range of keys that any row sees, which may be empty, and the range that all do."""
    tile_ptr = tile[1]
    count: tl.constexpr = _power_of_2(G.block_rows // G.group)
    members = gl.arange(0, count, _in_each_warp(gl.num_warps()))
    records = records_of(tile, rows_of(tile, members * G.group, G)[0])
    lasts = gl.load(records + LAST_KEY)
    start = gl.load(tile_ptr + START)
    end = gl.minimum(gl.load(tile_ptr + END), gl.max(lasts, 0) + 1)
    clear = 0
    if G.windowed:
        firsts = gl.load(records + FIRST_KEY)
        start, clear = gl.maximum(start, gl.min(firsts, 0) & -PAGE), gl.max(firsts, 0)
    return start, end, clear, gl.minimum(end, gl.min(lasts, 0) + 1)


@gluon.jit
def num_missing(page_start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Past `end` a page holds whatever its last owner left, and 0 x NaN is NaN. So it is read from
    this many rows before its start, where the copy engine gives zeros.
    """
    return gl.minimum(gl.maximum(page_start + PAGE - end, 0), PAGE)


@gluon.constexpr_function
def _in_each_warp(num_warps: int) -> gl.SliceLayout:
    """So that a reduction needs no barrier."""
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [num_warps, 1], [1, 0]))


@gluon.constexpr_function
def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()
