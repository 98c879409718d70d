"""The warp that takes tiles from the queue, looks them up, and fetches their queries."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.hopper import async_load
from sapwood.kernels.cuda.paged.records import END, head_offsets, rows_of, table_of, tile_at
from sapwood.kernels.cuda.queued.geometry import (
    EMPTIED,
    NOTICE,
    NOTICED,
    ROWS,
    SIZE,
    page_at,
    queries_in,
    stage_of,
    wants_tile,
)
from sapwood.kernels.cuda.relay.geometry import bounds_of

_COUNT = tl.constexpr(
    "{ .reg .pred p; .reg .b32 lane; mov.u32 lane, %laneid; setp.eq.u32 p, lane, 0;"
    "@p atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; }"
)


@gluon.jit
def take_tiles(
    memory: gl.shared_memory_descriptor,
    work: tl.tuple,
    num_wide_programs: tl.tensor,
    inputs: tl.tuple,
    G: tl.constexpr,
) -> None:
    """A program that starts at once has the tile of its own number, and a late one takes its first.

    Every tile is followed by one more taking, so the count wraps to 0 for the next launch.
    """
    num_tiles, layout_ptr, tiles_ptr = work
    queries_ptr, count_ptr, column = inputs
    of_copy: tl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [1, 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, of_copy))[:, None]
    dims = gl.arange(0, SIZE, gl.SliceLayout(0, of_copy))[None, :]
    num_early = gl.num_programs(0) - num_wide_programs
    count = count_ptr, num_tiles + gl.where(num_early < num_tiles, num_wide_programs, 0) - 1
    number, num_taken = gl.program_id(0), gl.to_tensor(0)
    if number >= num_early:
        number = num_early + _count(count)
    while number < num_tiles:
        tile = tile_at(layout_ptr, tiles_ptr, number, G)
        tokens, heads, is_real = rows_of(tile, rows, G)
        start, end = bounds_of(tile, G)[:2]
        page = page_at(table_of(tile, column), start, gl.load(tile[1] + END), G)
        stage, sign = _post(num_taken, (number, start, end, page), G)
        if (num_taken | num_wide_programs) == 0:
            gdc_wait()
        pointers = queries_ptr + head_offsets(tokens, heads, G) * SIZE + dims
        async_load(queries_in(memory, stage, G), pointers, is_real, cache_modifier=".cg")
        ptx.run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", ",r", (sign,))
        ptx.wait(wants_tile(G), num_taken & 1)
        number = num_early + _count(count)
        num_taken += 1
    _post(num_taken, (number, number, number, number), G)


@gluon.jit
def _count(count: tl.tuple) -> tl.tensor:
    """Given where it is, and its highest value."""
    return ptx.from_first_thread(ptx.run(_COUNT, ",l,r", count))


@gluon.jit
def _post(num_taken: tl.tensor, notice: tl.tuple, G: tl.constexpr) -> tl.tuple:
    """Once there is room. Returns the stage and its sign."""
    number, start, end, page = notice
    stage, sign, lap = stage_of(num_taken, False, G)
    ptx.wait(sign + EMPTIED, lap ^ 1)
    ptx.run(
        "st.shared.v4.u32 [$5], {$1, $2, $3, $4};",
        ",r,r,r,r,r",
        (number, start, end, page, sign + NOTICE),
    )
    ptx.arrive(sign + NOTICED, ptx.is_elected())
    return stage, sign
