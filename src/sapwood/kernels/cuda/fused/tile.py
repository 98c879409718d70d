"""A tile's queries meet the keys of earlier steps, and leave parts in the mailbox.

Scores are [keys, rows] and sums [size, rows], since the matrix units take as few as 8 columns.
The warps share out first the keys and then the size, so only the scores pass between them.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from sapwood.kernels.cuda.fused.geometry import MAX_TOKENS, PAGE_SIZE, part_offsets
from sapwood.kernels.cuda.fused.heads import (
    load_norm,
    load_pairs,
    load_rotation,
    norm_and_turn,
    query_offsets,
)
from sapwood.kernels.cuda.hopper import async_load, barrier
from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.paged.blocks import capped
from sapwood.kernels.cuda.paged.job import NO_SCORE
from sapwood.kernels.cuda.paged.records import (
    END,
    FIRST_KEY,
    FIRST_PART,
    FRESH,
    LAST_KEY,
    PART,
    PART_ZERO,
    START,
    records_of,
    rows_of,
    table_of,
)


@gluon.jit
def attend_tile(
    tile: tl.tuple,
    operands: tl.tuple,
    column: tl.tensor | None,
    rotation_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    eps: tl.tensor,
    cap: tl.tensor | None,
    G: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One page is on the chip at a time, which leaves room for the weights of later kernels."""
    qkv_ptr, cache, mailbox_ptr, scale = operands
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    product: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    left: tl.constexpr = gl.DotOperandLayout(0, product, 2)
    right: tl.constexpr = gl.DotOperandLayout(1, product, 2)
    by_line: tl.constexpr = gl.BlockedLayout([1, 8], [256 // G.size, G.size // 8], [4, 1], [1, 0])
    swizzled: tl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])

    firsts, ends = _old_keys(tile, gl.arange(0, G.block_rows, gl.SliceLayout(0, product)), G)
    lowest, end = gl.min(firsts), gl.minimum(gl.load(tile[1] + END), gl.max(ends))
    start = gl.maximum(gl.load(tile[1] + START), lowest // PAGE_SIZE * PAGE_SIZE)
    buffers = (
        gl.allocate_shared_memory(dtype, [PAGE_SIZE, G.size], swizzled),
        gl.allocate_shared_memory(dtype, [PAGE_SIZE, G.size], swizzled),
    )
    source = cache, table_of(tile, column), tile[2], lowest, end
    if G.num_kv_parts == 0:  # an earlier layer of this very step wrote some of them
        await_inputs(DEPENDENT)
    _fetch(buffers, source, _page_at(source, start, G), start, G, by_line)
    rows = gl.arange(0, G.block_rows, gl.SliceLayout(1, by_line))[:, None]
    dims = gl.arange(0, G.size, gl.SliceLayout(0, by_line))[None, :]
    tokens, heads, _ = rows_of(tile, rows, G)
    query_ptrs, norm = (
        qkv_ptr + query_offsets(tokens, heads, G),
        load_norm(norm_ptr, heads, dims, G),
    )
    places = _places(tile, gl.arange(0, G.block_rows, gl.SliceLayout(0, product)), G)
    await_inputs(DEPENDENT)

    pairs, rotation = load_pairs(query_ptrs, dims, G), load_rotation(rotation_ptr, tokens, dims, G)
    queries = gl.convert_layout(norm_and_turn(pairs, norm, eps, rotation, G).permute(1, 0), right)
    offsets = gl.arange(0, PAGE_SIZE, gl.SliceLayout(1, product))[:, None]
    zeros = gl.full([PAGE_SIZE, G.block_rows], 0, gl.float32, product)
    sums = gl.full([G.size, G.block_rows], 0, gl.float32, product)
    peaks = gl.full([G.block_rows], NO_SCORE, gl.float32, gl.SliceLayout(0, right))
    totals = gl.full([G.block_rows], 0, gl.float32, gl.SliceLayout(0, right))
    for first in range(start, end, PAGE_SIZE):
        next_page = _page_at(source, first + PAGE_SIZE, G)
        async_copy.wait_group(0)
        barrier()
        scores = mma_v2(buffers[0].load(left), queries, zeros)
        values = buffers[1].permute((1, 0)).load(left)
        is_seen = (offsets >= (firsts - first)[None, :]) & (offsets < (ends - first)[None, :])
        scores = gl.where(is_seen, capped(scores, cap) * scale, -float("inf"))
        scores = gl.convert_layout(scores, right)
        _fetch(buffers, source, next_page, first + PAGE_SIZE, G, by_line)
        new_peaks = gl.maximum(peaks, gl.max(scores, 0))
        weights, decay = gl.exp2(scores - new_peaks[None, :]), gl.exp2(peaks - new_peaks)
        sums *= gl.convert_layout(decay, gl.SliceLayout(0, product))[None, :]
        sums = mma_v2(values, weights.to(dtype), sums)
        peaks, totals = new_peaks, totals * decay + gl.sum(weights, 0)
    _post(mailbox_ptr, places, sums, peaks, totals, G, product)


@gluon.jit
def _old_keys(tile: tl.tuple, rows: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The first and the end of those that each row reads from the cache."""
    records = records_of(tile, rows_of(tile, rows, G)[0])
    ends = gl.load(records + LAST_KEY) + 1
    if G.num_kv_parts > 0:
        fresh = gl.load(records + FRESH)
        for token in gl.static_range(MAX_TOKENS):
            ends -= fresh >> token & 1
    return gl.load(records + FIRST_KEY), ends


@gluon.jit
def _page_at(source: tl.tuple, first: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return gl.load(source[1] + first // PAGE_SIZE * G.table_width, first < source[4], 0)


@gluon.jit
def _fetch(
    buffers: tl.tuple,
    source: tl.tuple,
    page: tl.tensor,
    first: tl.tensor,
    G: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Keys that no row sees become zeros: a page holds whatever its last owner left."""
    cache, _, kv_head, lowest, end = source
    if first < end:
        keys = gl.arange(0, PAGE_SIZE, gl.SliceLayout(1, LAYOUT))[:, None]
        places = keys * G.size + gl.arange(0, G.size, gl.SliceLayout(0, LAYOUT))[None, :]
        block = (page.to(gl.int64) * G.page_rows + kv_head * PAGE_SIZE) * G.size
        is_seen = (keys >= lowest - first) & (keys < end - first)
        for half in gl.static_range(2):
            pointers = cache[half] + block + places
            async_load(buffers[half], pointers, is_seen, cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _places(tile: tl.tuple, rows: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Each row's part in the mailbox, and whether it is real. A WHOLE tile gives a part too."""
    tokens, heads, is_real = rows_of(tile, rows, G)
    records = records_of(tile, tokens)
    parts = gl.load(records + PART_ZERO) - gl.load(records + FIRST_PART) + gl.load(tile[1] + PART)
    return part_offsets(tokens, heads, gl.maximum(parts, 0), G), is_real


@gluon.jit
def _post(
    mailbox_ptr: tl.tensor,
    places: tl.tuple,
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    G: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    pointers, is_real = mailbox_ptr + places[0], places[1]
    totals = gl.maximum(totals, 1e-30)  # a row may have seen none of this tile's keys
    log_weights = gl.convert_layout(peaks + gl.log2(totals), gl.SliceLayout(0, LAYOUT))
    mixed = sums * gl.convert_layout(1 / totals, gl.SliceLayout(0, LAYOUT))[None, :]
    dims = gl.arange(0, G.size, gl.SliceLayout(1, LAYOUT))[:, None]
    gl.store(pointers[None, :] + dims, mixed.to(gl.int32, bitcast=True), is_real[None, :])
    gl.store(pointers + G.size, log_weights.to(gl.int32, bitcast=True), is_real)
