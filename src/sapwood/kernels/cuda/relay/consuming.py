"""The warps that attend: four for each consumer, or eight for one that is alone."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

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
)
from sapwood.kernels.cuda.relay.geometry import PAGE, ROWS, bounds_of, num_missing, tile_of
from sapwood.kernels.cuda.relay.rings import (
    await_full,
    columns_of,
    pass_turn,
    release,
    release_too,
    take_turn,
)


@gluon.constexpr_function
def _product_layout(num_columns: int, num_warps: int) -> gl.NVMMADistributedLayout:
    """Four warps take a consumer's rows. Eight share their columns too."""
    across = num_warps // 4
    return gl.NVMMADistributedLayout([3, 0], [4, across], [16, num_columns // across, 16])


@gluon.jit
def consume(
    work: tl.tuple, rings: tl.tuple, outputs: tl.tuple, INDEX: tl.constexpr, G: tl.constexpr
) -> None:
    of_rows: tl.constexpr = gl.SliceLayout(1, _product_layout(G.block_keys, gl.num_warps()))
    of_sums: tl.constexpr = _product_layout(G.value_size, gl.num_warps())
    rows = gl.arange(0, ROWS, of_rows) + INDEX * ROWS
    if G.num_consumers == INDEX + 1:
        pass_turn(INDEX, G)
    num_done = 0  # blocks that have passed through the rings
    for index in range(work[0]):
        tile = tile_of(work, index, G)
        records = records_of(tile, rows_of(tile, rows, G)[0])
        lasts = gl.load(records + LAST_KEY)
        firsts = gl.load(records + FIRST_KEY) if G.windowed else lasts
        seen = bounds_of(tile, G), firsts, lasts, outputs[0], outputs[1]
        # For each row: the weighted sum of values, the highest score and the total weight.
        state = (
            gl.zeros((ROWS, G.value_size), gl.float32, of_sums),
            gl.full((ROWS,), NO_SCORE, gl.float32, of_rows),
            gl.zeros((ROWS,), gl.float32, of_rows),
        )
        own = await_full(rings[0], index) * G.num_consumers + INDEX
        if G.lags:
            state, num_done = _attend_lagging(state, seen, rings, index, own, num_done, INDEX, G)
        else:
            state, num_done = _attend(state, seen, rings, index, own, num_done, INDEX, G)
        _finish(tile, state, outputs, INDEX, G)
    if INDEX == 0:
        take_turn(INDEX, G)


@gluon.jit
def _attend(
    state: tl.tuple,
    seen: tl.tuple,
    rings: tl.tuple,
    index: tl.tensor,
    own: tl.tensor,
    num_done: tl.tensor,
    INDEX: tl.constexpr,
    G: tl.constexpr,
) -> tl.tuple:
    """A block at a time, which takes the fewest registers and buffers."""
    sums, peaks, totals = state
    queries, keys, values = rings
    start, end = seen[0][:2]
    for first in range(start, gl.maximum(end, start + 1), G.block_keys):
        slot = await_full(keys, num_done)
        if G.latent:
            await_full(values, num_done)
        take_turn(INDEX, G)
        scoring = _start_scores(rings, own, slot, G)
        pass_turn(INDEX, G)
        scores = warpgroup_mma_wait(0, deps=[scoring])
        release(keys, num_done)
        release_too(queries, index, end <= first + G.block_keys)
        exps, peaks, totals, decay = _softmax(scores, peaks, totals, seen, first, G)
        sums = _add_values(sums, decay, _as_weights(exps, sums, values), values, num_done)
        num_done += 1
    return (sums, peaks, totals), num_done


@gluon.jit
def _attend_lagging(
    state: tl.tuple,
    seen: tl.tuple,
    rings: tl.tuple,
    index: tl.tensor,
    own: tl.tensor,
    num_done: tl.tensor,
    INDEX: tl.constexpr,
    G: tl.constexpr,
) -> tl.tuple:
    """Each block's softmax runs beside the previous block's values.

    matrix units   | scores of block i | values of block i - 1 |
    this consumer  | decay the sums    | softmax of block i    |
    """
    sums, peaks, totals = state
    queries, keys, values = rings
    start, end = seen[0][:2]
    scores = warpgroup_mma_wait(0, deps=[_start_scores(rings, own, await_full(keys, num_done), G)])
    release(keys, num_done)
    release_too(queries, index, end <= start + G.block_keys)
    exps, peaks, totals, decay = _softmax(scores, peaks, totals, seen, start, G)
    weights = _as_weights(exps, sums, values)
    for first in range(start + G.block_keys, end, G.block_keys):
        slot = await_full(keys, num_done + 1)
        take_turn(INDEX, G)
        scoring = _start_scores(rings, own, slot, G)
        sums *= _by_row(_pinned(decay), sums)
        block = columns_of(values, await_full(values, num_done), G.value_size)
        summing = warpgroup_mma(weights, block, sums, is_async=True)
        pass_turn(INDEX, G)
        scores = warpgroup_mma_wait(1, deps=[scoring])
        release(keys, num_done + 1)
        release_too(queries, index, end <= first + G.block_keys)
        exps, peaks, totals, decay = _softmax(scores, peaks, totals, seen, first, G)
        # This is long true, but it branches, and so keeps the next wait below the softmax.
        await_full(values, num_done)
        sums, weights, exps = warpgroup_mma_wait(0, deps=[summing, weights, exps])
        release(values, num_done)
        weights = _as_weights(exps, sums, values)
        num_done += 1
    return (_add_values(sums, decay, weights, values, num_done), peaks, totals), num_done + 1


@gluon.jit
def _start_scores(rings: tl.tuple, own: tl.tensor, slot: tl.tensor, G: tl.constexpr) -> tl.tensor:
    queries, keys, values = rings
    depth: tl.constexpr = G.key_size & -G.key_size  # a block's sides are powers of two
    count: tl.constexpr = G.key_size // depth
    num_latent: tl.constexpr = G.value_size // depth if G.latent else 0
    of_scores: tl.constexpr = _product_layout(G.block_keys, gl.num_warps())
    scores = gl.zeros((ROWS, G.block_keys), gl.float32, of_scores)
    own = _pinned(own)  # or the address of each 16 columns would be held in registers
    for i in gl.static_range(count):
        left = columns_of(queries, own * count + i, depth)
        if i < num_latent:
            right = columns_of(values, slot * num_latent + i, depth)
        else:
            right = columns_of(keys, slot * (count - num_latent) + i - num_latent, depth)
        scores = warpgroup_mma(left, right.permute((1, 0)), scores, use_acc=i > 0, is_async=True)
    return scores


@gluon.jit
def _softmax(
    scores: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    seen: tl.tuple,
    first: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    """A block's weights, the new peaks and totals, and the decay of what was summed before."""
    bounds, firsts, lasts, scale, cap = seen
    _, end, clear, clear_end = bounds
    scores = capped(scores, cap)
    if (clear > first) | (clear_end < first + G.block_keys):
        columns = gl.arange(0, G.block_keys, gl.SliceLayout(0, scores.type.layout))[None, :]
        lowest = columns & -PAGE
        shifts = num_missing(lowest + first, end)
        if G.windowed:
            lowest = gl.maximum(lowest, (firsts - first)[:, None])
        visible = (columns >= lowest + shifts) & (columns <= (lasts - first)[:, None] + shifts)
        scores = gl.where(visible, scores, -float("inf"))
    new_peaks = gl.maximum(peaks, gl.max(scores, 1) * scale)
    exps, decay = gl.exp2(scores * scale - new_peaks[:, None]), gl.exp2(peaks - new_peaks)
    return exps, new_peaks, totals * decay + gl.sum(exps, 1), decay


@gluon.jit
def _as_weights(exps: tl.tensor, sums: tl.tensor, values: tl.tuple) -> tl.tensor:
    return gl.convert_layout(exps.to(values[0].dtype), gl.DotOperandLayout(0, sums.type.layout, 2))


@gluon.jit
def _add_values(
    sums: tl.tensor, decay: tl.tensor, weights: tl.tensor, values: tl.tuple, number: tl.tensor
) -> tl.tensor:
    sums *= _by_row(decay, sums)
    block = columns_of(values, await_full(values, number), sums.shape[1])
    summing = warpgroup_mma(weights, block, sums, is_async=True)
    sums = warpgroup_mma_wait(0, deps=[summing, weights])[0]
    release(values, number)
    return sums


@gluon.jit
def _finish(
    tile: tl.tuple, state: tl.tuple, outputs: tl.tuple, INDEX: tl.constexpr, G: tl.constexpr
) -> None:
    """Stores a consumer's results, or its parts."""
    sums, peaks, totals = state
    sinks_ptr, gates_ptr, out_ptr, parts_ptr, part_weights_ptr = outputs[2:]
    of_sums: tl.constexpr = sums.type.layout
    part, rows = gl.load(tile[1] + PART), gl.arange(0, ROWS, peaks.type.layout) + INDEX * ROWS
    if sinks_ptr is not None:
        sinks = gl.load(sinks_ptr + tile[2] * G.group + rows % G.group) * LOG2_E
        totals += gl.where(part == WHOLE, gl.exp2(sinks - peaks), 0.0)
    totals = gl.maximum(totals, 1e-30)  # a row may have seen none of this tile's keys
    sums *= _by_row(1 / totals, sums)
    if part == WHOLE:
        _store_results(tile, sums.to(out_ptr.dtype.element_ty), gates_ptr, out_ptr, INDEX, G)
    else:
        tokens, heads, is_real = rows_of(tile, rows, G)
        parts = parts_of(tile, tokens, heads, G)
        dims = gl.arange(0, G.value_size, gl.SliceLayout(0, of_sums))[None, :]
        places = _by_row(parts, sums).to(gl.int64) * G.value_size
        policy: tl.constexpr = "evict_last" if G.keeps else ""
        gl.store(parts_ptr + places + dims, sums, _by_row(is_real, sums), eviction_policy=policy)
        log_weights, weight_ptrs = peaks + gl.log2(totals), part_weights_ptr + parts * WEIGHT_COPIES
        for i in gl.static_range(WEIGHT_COPIES):
            gl.store(weight_ptrs + i, log_weights, is_real, eviction_policy=policy)


@gluon.jit
def _store_results(
    tile: tl.tuple,
    mixed: tl.tensor,
    gates_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    INDEX: tl.constexpr,
    G: tl.constexpr,
) -> None:
    # Whole lines are stored sooner, but latents leave no shared memory to form them in.
    by_line: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    of_lines: tl.constexpr = mixed.type.layout if G.latent else by_line
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, of_lines))[:, None] + INDEX * ROWS
    dims = gl.arange(0, G.value_size, gl.SliceLayout(0, of_lines))[None, :]
    tokens, heads, is_real = rows_of(tile, rows, G)
    if gates_ptr is not None:
        gates = gl.load(gates_ptr + gate_offsets(tokens, heads, G) + dims, cache_modifier=".cg")
    mixed = gl.convert_layout(mixed, of_lines)
    if gates_ptr is not None:
        roots = gl.rsqrt(1 + gl.exp2(gates.to(gl.float32) * -LOG2_E))  # which takes no division
        mixed = (mixed * (roots * roots)).to(mixed.dtype)
    places = head_offsets(tokens, heads, G) * G.value_size
    gl.store(out_ptr + places + dims, mixed, is_real)


@gluon.jit
def _by_row(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def _pinned(x: tl.tensor) -> tl.tensor:
    """The same 32 bits, but nothing that depends on them is computed any earlier than here."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)
