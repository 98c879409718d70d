"""The warps that attend.

Scores are [keys, rows] and sums [size, rows], since the matrix units want 64 on the left.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.hopper import barrier
from sapwood.kernels.cuda.paged.blocks import capped
from sapwood.kernels.cuda.paged.job import LOG2_E, NO_SCORE, WEIGHT_COPIES
from sapwood.kernels.cuda.paged.records import (
    FIRST_KEY,
    LAST_KEY,
    PART,
    WHOLE,
    gate_offsets,
    head_offsets,
    parts_of,
    records_of,
    rows_of,
    tile_at,
)
from sapwood.kernels.cuda.queued.geometry import (
    EMPTIED,
    HALF_BYTES,
    ROWS,
    SIZE,
    await_notice,
    queries_in,
    rows_read,
    stage_of,
    weights_in,
)
from sapwood.kernels.cuda.relay.geometry import PAGE
from sapwood.kernels.cuda.rings import sums_layout

_CLEAR = tl.constexpr(
    "{ .reg .pred p; setp.ge.s32 p, $2, $3; @p st.shared.v4.u32 [$1], {0, 0, 0, 0}; }"
)


@gluon.jit
def consume(
    memory: gl.shared_memory_descriptor, work: tl.tuple, outputs: tl.tuple, G: tl.constexpr
) -> None:
    num_tiles, layout_ptr, tiles_ptr = work
    product: tl.constexpr = sums_layout(ROWS)
    by_line: tl.constexpr = gl.BlockedLayout([8, 1], [4, 8], [2, 2], [0, 1])
    rows = gl.arange(0, ROWS, gl.SliceLayout(0, product))
    tiles_done, pages_done = gl.to_tensor(0), gl.to_tensor(0)
    number, start, end, _ = await_notice(tiles_done, G)
    while number < num_tiles:
        tile = tile_at(layout_ptr, tiles_ptr, number, G)
        records = records_of(tile, rows_of(tile, rows, G)[0])
        lasts = gl.load(records + LAST_KEY)
        firsts = gl.load(records + FIRST_KEY) if G.windowed else lasts
        places = _places(tile, gl.arange(0, ROWS, gl.SliceLayout(0, by_line)), G)
        stage, sign, lap = stage_of(tiles_done, False, G)
        ptx.wait(sign, lap)
        fence_async_shared()
        query = stage, firsts, lasts, end, outputs[0], outputs[1]
        # For each row: the weighted sum of values, a score near the highest, and sums of weights.
        state = (
            gl.zeros((SIZE, ROWS), gl.float32, product),
            gl.full((ROWS,), NO_SCORE, gl.float32, gl.SliceLayout(0, product)),
            gl.zeros((PAGE, ROWS), gl.float32, product),
        )
        for first in range(start, gl.maximum(end, start + 1), PAGE):
            state = _attend_page(state, query, memory, pages_done, first, G)
            pages_done += 1
        ptx.arrive(sign + EMPTIED, ptx.is_elected())
        _finish(tile, state, places, outputs, G)
        tiles_done += 1
        number, start, end, _ = await_notice(tiles_done, G)


@gluon.jit
def _attend_page(
    state: tl.tuple,
    query: tl.tuple,
    memory: gl.shared_memory_descriptor,
    pages_done: tl.tensor,
    first: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    sums, peaks, totals = state
    tile_stage, firsts, lasts, end, scale, cap = query
    stage, sign, lap = stage_of(pages_done, True, G)
    stage = ptx.from_first_thread(stage)
    queries = queries_in(memory, ptx.from_first_thread(tile_stage), G)
    num_rows, num_zeros = rows_read(first, end)
    keys = gl.arange(0, PAGE, gl.SliceLayout(1, sums.type.layout))[:, None] + (first - num_zeros)
    lowest = gl.maximum(firsts, first)[None, :] if G.windowed else first
    ptx.wait(sign, lap)
    if num_rows < PAGE:
        _clear_values(stage, num_rows)
    scores = warpgroup_mma(memory.index(2 * stage), queries.permute((1, 0)), totals, use_acc=False)
    is_seen = (keys >= lowest) & (keys <= lasts[None, :]) & (keys < end)
    scores = gl.where(is_seen, capped(scores, cap) * scale, -float("inf"))
    if _is_any_high(scores - peaks[None, :]):
        new_peaks = gl.maximum(peaks, gl.max(scores, 0))
        decay = gl.exp2(peaks - new_peaks)[None, :]
        sums, peaks, totals = sums * decay, new_peaks, totals * decay
    exps = gl.exp2(scores - peaks[None, :])
    weights = weights_in(memory, G)
    weights.store(exps.to(memory.dtype).permute(1, 0))
    fence_async_shared()
    barrier()
    values = memory.index(2 * stage + 1)
    sums = warpgroup_mma(values.permute((1, 0)), weights.permute((1, 0)), sums)
    ptx.arrive(sign + EMPTIED, ptx.is_elected())
    return sums, peaks, totals + exps


@gluon.jit
def _clear_values(stage: tl.tensor, first_row: tl.tensor) -> None:
    """From that row on, a stage holds an earlier page. Eight threads take a row of a slab."""
    thread = ptx.do("mov.u32 $0, %tid.x;")
    own = ptx.shared_base() + (2 * stage + 1) * HALF_BYTES + 16 * thread
    for row in gl.static_range(0, 2 * PAGE, 16):
        ptx.run(_CLEAR, ",r,r,r", (own + row * 128, gl.to_tensor(row % PAGE), first_row))


@gluon.jit
def _is_any_high(log_weights: tl.tensor) -> tl.tensor:
    """Whether a weight would pass 256. A vote is far quicker than a maximum over four warps."""
    ptx.do("setp.ne.u32 is_high, 0, 0;")
    ptx.run("setp.gt.or.f32 is_high, $1, 8.0, is_high;", ",f", (log_weights,))
    return ptx.do("bar.red.or.pred is_high, 8, 128, is_high; selp.u32 $0, 1, 0, is_high;") != 0


@gluon.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """One instruction, where `gl.log2` takes 25."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def _places(tile: tl.tuple, rows: tl.tensor, G: tl.constexpr) -> tl.tuple:
    tokens, heads, is_real = rows_of(tile, rows, G)
    return tokens, heads, is_real, parts_of(tile, tokens, heads, G)


@gluon.jit
def _finish(
    tile: tl.tuple, state: tl.tuple, places: tl.tuple, outputs: tl.tuple, G: tl.constexpr
) -> None:
    """Stores a tile's results, or its parts."""
    sums, peaks, totals = state
    tokens, heads, is_real, parts = places
    sinks_ptr, gates_ptr, out_ptr, parts_ptr, part_weights_ptr = outputs[2:]
    by_line: tl.constexpr = tokens.type.layout.parent
    is_whole, totals = gl.load(tile[1] + PART) == WHOLE, gl.sum(totals, 0)
    rows = gl.arange(0, ROWS, peaks.type.layout)
    if sinks_ptr is not None:
        sinks = gl.load(sinks_ptr + tile[2] * G.group + rows % G.group) * LOG2_E
        totals += gl.where(is_whole, gl.exp2(sinks - peaks), 0.0)
    totals = gl.maximum(totals, 1e-30)  # a row may have seen none of this tile's keys
    mixed = gl.convert_layout((sums * (1 / totals)[None, :]).to(out_ptr.dtype.element_ty), by_line)
    dims = gl.arange(0, SIZE, gl.SliceLayout(1, by_line))[:, None]
    if is_whole:
        if gates_ptr is not None:
            gate_ptrs = gates_ptr + gate_offsets(tokens, heads, G)[None, :] + dims
            gates = gl.load(gate_ptrs, cache_modifier=".cg").to(gl.float32)
            mixed = (mixed / (1 + gl.exp2(gates * -LOG2_E))).to(mixed.dtype)
        out_ptrs = out_ptr + head_offsets(tokens, heads, G)[None, :] * SIZE
        gl.store(out_ptrs + dims, mixed, is_real[None, :])
    else:
        part_ptrs = parts_ptr + parts[None, :].to(gl.int64) * SIZE + dims
        gl.store(part_ptrs, mixed, is_real[None, :], eviction_policy="evict_last")
        _, _, has_weight, weighted = _places(tile, rows, G)
        copies = gl.arange(0, WEIGHT_COPIES, gl.SliceLayout(1, sums.type.layout))[:, None]
        weight_ptrs = part_weights_ptr + weighted[None, :] * WEIGHT_COPIES + copies
        log_weights = (peaks + _log2(totals))[None, :]
        gl.store(weight_ptrs, log_weights, has_weight[None, :], eviction_policy="evict_last")
