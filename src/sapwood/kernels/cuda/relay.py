"""Attention's wide tiles on sm_90, in Gluon, where each warp can be given a job of its own.

A program stays on its processor, and takes tile after tile. One warp fetches queries and one keys
and values, into rings of shared memory, and both run ahead into the next tile. Each *consumer* is
four warps, which attend for some of the tile's rows. Its values lag a block behind its keys, and the
consumers take turns at the matrix units, so that those have work during every softmax:

    matrix units   | A: scores i, values i - 1 | B: scores i, values i - 1 | A: scores i + 1 ...
    consumer A                  | softmax i                |
    consumer B                                             | softmax i                |

Tiles and results are those of `paged.attention_kernel`.
"""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.launch import Launcher, await_inputs, await_inputs_for_both, prefetch
from sapwood.kernels.cuda.paged import (
    FIRST_KEY,
    HEADER_INTS,
    LAST_KEY,
    LOG2_E,
    NO_SCORE,
    PART_ZERO,
    TILE_INTS,
    TOKEN_INTS,
    WEIGHT_COPIES,
    WHOLE,
    Parts,
    capped,
)
from sapwood.kernels.cuda.tiles import TileKind
from sapwood.kernels.interface import LayerCache

# Triton renamed these after 3.6.
_bulk_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_view = getattr(gl.shared_memory_descriptor, "reinterpret", None)
_view = _view or gl.shared_memory_descriptor._reinterpret

PAGE = tl.constexpr(64)  # keys
SLAB = tl.constexpr(64)  # columns. Shared memory holds a matrix as one such strip after another.


@dataclass(frozen=True)
class Geometry:
    """All that the kernel is compiled for."""

    num_programs: int
    num_kv: int
    block_rows: int
    block_keys: int
    num_buffers: int
    group: int
    key_size: int
    value_size: int
    row_heads: int  # from one token's queries, or results, to the next one's
    table_width: int = 1
    windowed: bool = False
    gates_token_stride: int = 0
    gates_head_stride: int = 0
    num_consumers: int = 2
    splits: int = 1
    holds: bool = False
    turns: bool = True
    lags: bool = True
    early: bool = False
    out_width: int = 4
    regs: int = 240

    def __post_init__(self) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})

    @staticmethod
    def of(kind: TileKind, *rest: int, **named: int) -> "Geometry":
        shape = kind.shape
        blocks = shape.block_rows, shape.block_keys, shape.num_stages
        named |= {"splits": 1 + (rest[2] == 512)} | dict(shape.trial)
        return Geometry(kind.num_programs, kind.num_kv, *blocks, *rest, **named)


def attend(
    launch: Launcher,
    geometry: Geometry,
    layout: Tensor,
    queries: Tensor,
    cache: LayerCache,
    out: Tensor,
    parts: Parts,
    scale: float,
    cap: float | None = None,
    column: int | None = None,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> None:
    launch(
        wide_attention_kernel,
        (int(geometry.num_programs),),
        *(layout, queries, *map(describe, cache), out, *parts),
        *(scale, cap, column, sinks, gates, geometry),
        maxnreg=168 if geometry.num_consumers == 2 else 128,
    )


@gluon.constexpr_function
def _swizzled(rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


def describe(pages: Tensor) -> TensorDescriptor:
    """A layer's keys or values, for the copy engine."""
    return TensorDescriptor.from_tensor(pages, [1, 1, PAGE.value, SLAB.value], _swizzled(4))


@gluon.constexpr_function
def _product_layout(num_columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, num_columns, 16])


@gluon.constexpr_function
def _in_each_warp(num_warps: int) -> gl.SliceLayout:
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [num_warps, 1], [1, 0]))


@gluon.constexpr_function
def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


@gluon.jit(do_not_specialize=["column"])
def wide_attention_kernel(
    layout_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    key_pages: tma.tensor_descriptor,
    value_pages: tma.tensor_descriptor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    part_weights_ptr: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    column: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    gates_ptr: tl.tensor | None,
    G: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    num_tiles = _num_tiles(layout_ptr, G)
    if num_tiles > 0:
        dtype: tl.constexpr = key_pages.dtype
        num_sets: tl.constexpr = G.num_consumers // G.splits
        queries = _ring(dtype, num_sets, G.block_rows // num_sets, G.key_size, G.splits)
        keys = _ring(dtype, G.num_buffers, G.block_keys, G.key_size, G.num_consumers)
        values = _ring(dtype, G.num_buffers, G.block_keys, G.value_size, G.num_consumers)
        fence_async_shared()
        work = layout_ptr, num_tiles
        rings = queries, keys, values
        results = out_ptr, parts_ptr, part_weights_ptr
        if G.num_consumers == 2:
            gl.warp_specialize(
                [
                    (_consume, (work, rings, results, scale, cap, sinks_ptr, gates_ptr, 0, G)),
                    (_consume, (work, rings, results, scale, cap, sinks_ptr, gates_ptr, 1, G)),
                    (_fetch_pages, (work, keys, values, key_pages, value_pages, column, G, DEPENDENT)),
                    (_fetch_queries, (work, queries, queries_ptr, gates_ptr, G, DEPENDENT)),
                ],
                [4, 1, 1],
                [G.regs, 504 - 2 * G.regs, 504 - 2 * G.regs],
            )
        else:
            gl.warp_specialize(
                [
                    (_consume, (work, rings, results, scale, cap, sinks_ptr, gates_ptr, 0, G)),
                    (_consume, (work, rings, results, scale, cap, sinks_ptr, gates_ptr, 1, G)),
                    (_consume, (work, rings, results, scale, cap, sinks_ptr, gates_ptr, 2, G)),
                    (_fetch_pages, (work, keys, values, key_pages, value_pages, column, G, DEPENDENT)),
                    (_fetch_queries, (work, queries, queries_ptr, gates_ptr, G, DEPENDENT)),
                ],
                [4, 4, 1, 1],
                [160, 160, 32, 32],
            )
    elif gl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@gluon.jit
def _fetch_pages(
    work: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    key_pages: tma.tensor_descriptor,
    value_pages: tma.tensor_descriptor,
    column: tl.tensor | None,
    G: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    layout_ptr, num_tiles = work
    num_done = 0  # blocks that have passed through the rings
    for index in range(num_tiles):
        tile_ptr, kv_head = _tile(layout_ptr, index, G)
        start, end, _, _ = _bounds(layout_ptr, tile_ptr, G)
        table_ptr = layout_ptr + gl.load(tile_ptr + 2)
        if column is not None:
            table_ptr += column
        table = table_ptr, kv_head, end
        await_inputs_for_both(DEPENDENT)
        _request(keys, num_done, key_pages, table, start, G)
        last = start
        for first in range(start + G.block_keys, end, G.block_keys):
            _request(keys, num_done + 1, key_pages, table, first, G)
            _request(values, num_done, value_pages, table, last, G)
            last, num_done = first, num_done + 1
        _request(values, num_done, value_pages, table, last, G)
        num_done += 1


@gluon.jit
def _request(
    ring: tl.tuple,
    number: tl.tensor,
    pages: tma.tensor_descriptor,
    table: tl.tuple,
    first: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Past `end` a page holds whatever its last owner left, and 0 x NaN is NaN. So such a page is
    read from that many rows before its start, where the copy engine gives zeros.
    """
    table_ptr, kv_head, end = table
    num_pages: tl.constexpr = G.block_keys // PAGE
    num_slabs: tl.constexpr = ring[0].shape[0] // G.num_buffers
    ids = ()
    for i in gl.static_range(num_pages):
        position = first + i * PAGE
        ids += (gl.load(table_ptr + (position >> 6) * G.table_width, position < end, 0),)
    slot = _await_free(ring, number)
    boxes = _view(
        ring[0], pages.dtype, [G.num_buffers * num_slabs * num_pages, 1, 1, PAGE, SLAB], pages.layout
    )
    full = ring[1].index(slot)
    mbarrier.expect(full, 2 * G.block_keys * num_slabs * SLAB)
    for i in gl.static_range(num_pages):
        row = -_num_missing(first + i * PAGE, end)
        for slab in gl.static_range(num_slabs):
            box = boxes.index((slot * num_slabs + slab) * num_pages + i)
            _bulk_load(pages, [ids[i], kv_head, row, slab * SLAB], full, box)


@gluon.jit
def _num_missing(page_start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return gl.minimum(gl.maximum(page_start + PAGE - end, 0), PAGE)


@gluon.jit
def _fetch_queries(
    work: tl.tuple,
    ring: tl.tuple,
    queries_ptr: tl.tensor,
    gates_ptr: tl.tensor | None,
    G: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """It is a tile ahead, so it also brings into the caches what the other warps will look up."""
    layout_ptr, num_tiles = work
    num_sets: tl.constexpr = ring[1].shape[0]
    num_runs: tl.constexpr = ring[0].shape[1] // 8
    num_slabs: tl.constexpr = G.key_size // SLAB
    of_run: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0])
    runs = _view(ring[0], ring[0].dtype, [num_sets * num_slabs * num_runs, 8, SLAB], _swizzled(2))
    for index in range(num_tiles):
        tile_ptr, kv_head = _tile(layout_ptr, index, G)
        for first in range(0, G.block_rows, 32):
            lanes = first + gl.arange(0, 32, _in_each_warp(1))
            tokens, heads, _ = _rows(layout_ptr, tile_ptr, kv_head, lanes, G)
            _touch(layout_ptr + HEADER_INTS + tokens * TOKEN_INTS)
            places = (tokens * G.row_heads + heads).to(gl.int64) * G.key_size
            gates_at = tokens.to(gl.int64) * G.gates_token_stride + heads * G.gates_head_stride
            for slab in gl.static_range(num_slabs):
                prefetch(queries_ptr + places + slab * SLAB, DEPENDENT)
                if gates_ptr is not None:
                    prefetch(gates_ptr + gates_at + slab * SLAB, DEPENDENT)
        _touch(layout_ptr + gl.load(tile_ptr + 2) + (gl.load(tile_ptr + 3) >> 6) * G.table_width)
        await_inputs_for_both(DEPENDENT)
        for slot in range(num_sets):
            _await_free(ring, index * num_sets + slot)
            for run in range(num_runs):
                rows = (slot * num_runs + run) * 8 + gl.arange(0, 8, gl.SliceLayout(1, of_run))
                members, own_heads, _real = _rows(layout_ptr, tile_ptr, kv_head, rows, G)
                starts = (members * G.row_heads + own_heads).to(gl.int64) * G.key_size
                dims = gl.arange(0, SLAB, gl.SliceLayout(0, of_run))
                for slab in gl.static_range(num_slabs):
                    _async_load(
                        runs.index((slot * num_slabs + slab) * num_runs + run),
                        queries_ptr + starts[:, None] + dims[None, :] + slab * SLAB,
                        cache_modifier=".cg",
                    )
            async_copy.commit_group()
            async_copy.wait_group(0)
            fence_async_shared()
            _barrier()
            mbarrier.arrive(ring[1].index(slot))


@gluon.jit
def _consume(
    work: tl.tuple,
    rings: tl.tuple,
    results: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    gates_ptr: tl.tensor | None,
    INDEX: tl.constexpr,
    G: tl.constexpr,
) -> None:
    layout_ptr, num_tiles = work
    queries, keys, values = rings
    dtype: tl.constexpr = keys[0].dtype
    num_sets: tl.constexpr = queries[1].shape[0]
    num_rows: tl.constexpr = queries[0].shape[1]
    width: tl.constexpr = G.value_size // G.splits
    of_scores: tl.constexpr = _product_layout(G.block_keys)
    of_sums: tl.constexpr = _product_layout(width)
    of_weights: tl.constexpr = gl.DotOperandLayout(0, of_sums, 2)
    rows = gl.arange(0, num_rows, gl.SliceLayout(1, of_scores)) + INDEX // G.splits * num_rows

    if G.turns and INDEX == G.num_consumers - 1:
        _pass_turn(0)
    num_done = 0
    for index in range(num_tiles):
        tile_ptr, kv_head = _tile(layout_ptr, index, G)
        start, end, clear, clear_end = _bounds(layout_ptr, tile_ptr, G)
        tokens = _rows(layout_ptr, tile_ptr, kv_head, rows, G)[0]
        token_ptrs = layout_ptr + HEADER_INTS + TOKEN_INTS * tokens
        lasts = gl.load(token_ptrs + LAST_KEY)
        firsts = gl.load(token_ptrs + FIRST_KEY) if G.windowed else lasts
        seen = firsts, lasts, clear, clear_end, end
        peaks = gl.full((num_rows,), NO_SCORE, gl.float32, gl.SliceLayout(1, of_scores))
        sums = gl.zeros((num_rows, width), gl.float32, of_sums)

        own = index * num_sets + INDEX // G.splits
        _await_full(queries, own)
        held = 0
        if G.holds:
            held = _block(queries, INDEX // G.splits, G.key_size).load(gl.DotOperandLayout(0, of_scores, 2))
            _release(queries, own)
        if G.lags:
            scores = _start_scores(held, queries, keys, _await_full(keys, num_done), INDEX, G)
            scores = warpgroup_mma_wait(0, deps=[scores])
            _release(keys, num_done)
            exps, peaks, decay = _softmax(scores, peaks, scale, cap, seen, start, G)
            totals = gl.sum(exps, 1)
            weights = gl.convert_layout(exps.to(dtype), of_weights)
            for first in range(start + G.block_keys, end, G.block_keys):
                slot = _await_full(keys, num_done + 1)
                if G.early:
                    share = _block(values, _await_full(values, num_done) * G.splits + INDEX % G.splits, width)
                if G.turns:
                    _take_turn(INDEX)
                new = _start_scores(held, queries, keys, slot, INDEX, G)
                if not G.early:
                    sums *= _by_row(_pinned(decay), of_sums)
                    share = _block(values, _await_full(values, num_done) * G.splits + INDEX % G.splits, width)
                summing = warpgroup_mma(weights, share, sums, is_async=True)
                if G.turns:
                    _pass_turn((INDEX + 1) % G.num_consumers)
                scores = warpgroup_mma_wait(1, deps=[new])
                _release(keys, num_done + 1)
                exps, peaks, decay = _softmax(scores, peaks, scale, cap, seen, first, G)
                totals = totals * decay + gl.sum(exps, 1)
                # This is long true, but it branches, and so keeps the next wait below the softmax.
                _await_full(values, num_done)
                sums, weights, exps = warpgroup_mma_wait(0, deps=[summing, weights, exps])
                _release(values, num_done)
                weights = gl.convert_layout(exps.to(dtype), of_weights)
                if G.early:
                    sums *= _by_row(decay, of_sums)
                num_done += 1
            if not G.holds:
                _release(queries, own)
            if not G.early:
                sums *= _by_row(decay, of_sums)
            share = _block(values, _await_full(values, num_done) * G.splits + INDEX % G.splits, width)
            summing = warpgroup_mma(weights, share, sums, is_async=True)
            sums, weights = warpgroup_mma_wait(0, deps=[summing, weights])
            _release(values, num_done)
            num_done += 1
        else:
            totals = gl.zeros((num_rows,), gl.float32, gl.SliceLayout(1, of_scores))
            for first in range(start, gl.maximum(end, start + 1), G.block_keys):
                slot = _await_full(keys, num_done)
                if G.turns:
                    _take_turn(INDEX)
                new = _start_scores(held, queries, keys, slot, INDEX, G)
                if G.turns:
                    _pass_turn((INDEX + 1) % G.num_consumers)
                scores = warpgroup_mma_wait(0, deps=[new])
                _release(keys, num_done)
                exps, peaks, decay = _softmax(scores, peaks, scale, cap, seen, first, G)
                totals = totals * decay + gl.sum(exps, 1)
                weights = gl.convert_layout(exps.to(dtype), of_weights)
                sums *= _by_row(decay, of_sums)
                share = _block(values, _await_full(values, num_done) * G.splits + INDEX % G.splits, width)
                summing = warpgroup_mma(weights, share, sums, is_async=True)
                sums, weights = warpgroup_mma_wait(0, deps=[summing, weights])
                _release(values, num_done)
                num_done += 1
            if not G.holds:
                _release(queries, own)
        _finish(layout_ptr, index, (sums, peaks, totals), results, sinks_ptr, gates_ptr, INDEX, G)
    if G.turns and INDEX == 0:
        _take_turn(0)


@gluon.jit
def _start_scores(
    held: tl.tuple, queries: tl.tuple, keys: tl.tuple, slot: tl.tensor, INDEX: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    shape: tl.constexpr = queries[0].shape[1], G.block_keys
    scores = gl.zeros(shape, gl.float32, _product_layout(G.block_keys))
    # If the compiler knew this for a constant, it would hold each slab's address in registers.
    own = _pinned(slot) // G.num_buffers + INDEX // G.splits
    depth: tl.constexpr = G.key_size & -G.key_size  # a block's sides are powers of two
    for i in gl.static_range(G.key_size // depth):
        left = held if G.holds else _block(queries, own * (G.key_size // depth) + i, depth)
        right = _block(keys, slot * (G.key_size // depth) + i, depth).permute((1, 0))
        scores = warpgroup_mma(left, right, scores, use_acc=i > 0, is_async=True)
    return scores


@gluon.jit
def _softmax(
    scores: tl.tensor,
    peaks: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    seen: tl.tuple,
    first: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    """A block's weights, the new peaks, and the decay of what was summed under the old ones."""
    firsts, lasts, clear, clear_end, end = seen
    scores = capped(scores, cap)
    if (first < clear) | (first + G.block_keys > clear_end):
        columns = gl.arange(0, G.block_keys, gl.SliceLayout(0, scores.type.layout))[None, :]
        pages = columns & -PAGE
        shifts = _num_missing(first + pages, end)  # see `_request`
        lowest = pages
        if G.windowed:
            lowest = gl.maximum(pages, (firsts - first)[:, None])
        visible = (columns >= lowest + shifts) & (columns <= (lasts - first)[:, None] + shifts)
        scores = gl.where(visible, scores, -float("inf"))
    new_peaks = gl.maximum(peaks, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - new_peaks[:, None]), new_peaks, gl.exp2(peaks - new_peaks)


@gluon.jit
def _finish(
    layout_ptr: tl.tensor,
    index: tl.tensor,
    state: tl.tuple,
    results: tl.tuple,
    sinks_ptr: tl.tensor | None,
    gates_ptr: tl.tensor | None,
    INDEX: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Stores a consumer's results, or its parts."""
    sums, peaks, totals = state
    out_ptr, parts_ptr, part_weights_ptr = results
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    num_rows: tl.constexpr = sums.shape[0]
    width: tl.constexpr = sums.shape[1]
    of_sums: tl.constexpr = sums.type.layout
    of_out: tl.constexpr = gl.DotOperandLayout(0, of_sums, G.out_width)
    tile_ptr, kv_head = _tile(layout_ptr, _pinned(index), G)
    part = gl.load(tile_ptr + 5)
    rows = gl.arange(0, num_rows, peaks.type.layout) + INDEX // G.splits * num_rows
    tokens, heads, is_real = _rows(layout_ptr, tile_ptr, kv_head, rows, G)
    if sinks_ptr is not None:
        totals += gl.where(part == WHOLE, gl.exp2(gl.load(sinks_ptr + heads) * LOG2_E - peaks), 0.0)
    totals = gl.maximum(totals, 1e-30)  # a row may have seen none of this tile's keys
    sums *= _by_row(1 / totals, of_sums)
    if part == WHOLE:
        mixed = gl.convert_layout(sums.to(dtype), of_out)
        dims = gl.arange(0, width, gl.SliceLayout(0, of_out))[None, :] + INDEX % G.splits * width
        if gates_ptr is not None:
            gates_at = _by_row(tokens, of_out).to(gl.int64) * G.gates_token_stride
            gates_at += _by_row(heads, of_out) * G.gates_head_stride
            gates = gl.load(gates_ptr + gates_at + dims, cache_modifier=".cg")
            mixed = (mixed * tl.sigmoid(gates.to(gl.float32))).to(dtype)
        places = _by_row(tokens * G.row_heads + heads, of_out).to(gl.int64) * G.value_size
        gl.store(out_ptr + places + dims, mixed, _by_row(is_real, of_out))
    else:
        parts = gl.load(layout_ptr + HEADER_INTS + tokens * TOKEN_INTS + PART_ZERO) + part
        parts = parts * (G.num_kv * G.group) + heads
        columns = gl.arange(0, width, gl.SliceLayout(0, of_sums)) + INDEX % G.splits * width
        part_ptrs = parts_ptr + _by_row(parts, of_sums).to(gl.int64) * G.value_size + columns[None, :]
        gl.store(part_ptrs, sums, _by_row(is_real, of_sums))
        if INDEX % G.splits == 0:
            log_weights = peaks + gl.log2(totals)
            for i in gl.static_range(WEIGHT_COPIES):
                gl.store(part_weights_ptr + parts * WEIGHT_COPIES + i, log_weights, is_real)


@gluon.jit
def _num_tiles(layout_ptr: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Of this program, counting one for each KV head."""
    num_all, num_programs = gl.load(layout_ptr + 2) * G.num_kv, gl.load(layout_ptr + 4)
    num_rounds = num_all // num_programs
    has_more = _dealt(num_rounds, num_programs) < num_all
    return gl.where(gl.program_id(0) < num_programs, num_rounds + has_more.to(gl.int32), 0)


@gluon.jit
def _dealt(index: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Tiles are sorted by length, and dealt to and fro."""
    seat = gl.where(index % 2 == 0, gl.program_id(0), num_programs - 1 - gl.program_id(0))
    return index * num_programs + seat


@gluon.jit
def _tile(layout_ptr: tl.tensor, index: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """This program's tile of that number, and its KV head."""
    dealt = _dealt(index, gl.load(layout_ptr + 4))
    return layout_ptr + gl.load(layout_ptr + 3) + dealt // G.num_kv * TILE_INTS, dealt % G.num_kv


@gluon.jit
def _bounds(layout_ptr: tl.tensor, tile_ptr: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The range of keys that any row sees, and the range that all do."""
    members = gl.arange(0, _power_of_2(G.block_rows // G.group), _in_each_warp(gl.num_warps()))
    members = gl.minimum(members, gl.load(tile_ptr + 1) - 1)
    tokens = gl.load(layout_ptr + gl.load(tile_ptr) + members)
    token_ptrs = layout_ptr + HEADER_INTS + TOKEN_INTS * tokens
    lasts = gl.load(token_ptrs + LAST_KEY)
    start, end = gl.load(tile_ptr + 3), gl.minimum(gl.load(tile_ptr + 4), gl.max(lasts, 0) + 1)
    clear = 0
    if G.windowed:
        firsts = gl.load(token_ptrs + FIRST_KEY)
        start, clear = gl.maximum(start, gl.min(firsts, 0) & -PAGE), gl.max(firsts, 0)
    return start, end, clear, gl.minimum(end, gl.min(lasts, 0) + 1)


@gluon.jit
def _rows(
    layout_ptr: tl.tensor, tile_ptr: tl.tensor, kv_head: tl.tensor, rows: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """Each row's token and query head, and whether it is real: the rest repeat the last token."""
    members, num_members = rows // G.group, gl.load(tile_ptr + 1)
    tokens = gl.load(layout_ptr + gl.load(tile_ptr) + gl.minimum(members, num_members - 1))
    return tokens, kv_head * G.group + rows % G.group, members < num_members


@gluon.jit
def _by_row(x: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def _ring(
    dtype: tl.constexpr,
    NUM_BUFFERS: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    NUM_READERS: tl.constexpr,
) -> tl.tuple:
    """Buffers that blocks take in turn, and barriers that flip as each is filled and is freed."""
    buffers = gl.allocate_shared_memory(dtype, [NUM_BUFFERS * SIZE // SLAB, NUM_ROWS, SLAB], _swizzled(2))
    full = gl.allocate_shared_memory(gl.int64, [NUM_BUFFERS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [NUM_BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(NUM_BUFFERS):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=NUM_READERS)
    return buffers, full, free


@gluon.jit
def _block(ring: tl.tuple, index: tl.tensor, WIDTH: tl.constexpr) -> gl.shared_memory_descriptor:
    """One of its runs of so many columns."""
    shape: tl.constexpr = ring[0].shape[0] * SLAB // WIDTH, ring[0].shape[1], WIDTH
    return _view(ring[0], ring[0].dtype, shape, _swizzled(2)).index(index)


@gluon.jit
def _place(ring: tl.tuple, number: tl.tensor) -> tl.tuple:
    """Block `number`'s buffer, and the parity of its lap."""
    number = gl.to_tensor(number).to(gl.uint32)
    return (number % ring[1].shape[0]).to(gl.int32), (number // ring[1].shape[0] & 1).to(gl.int32)


@gluon.jit
def _await_free(ring: tl.tuple, number: tl.tensor) -> tl.tensor:
    slot, lap = _place(ring, number)
    mbarrier.wait(ring[2].index(slot), lap ^ 1)
    return slot


@gluon.jit
def _await_full(ring: tl.tuple, number: tl.tensor) -> tl.tensor:
    slot, lap = _place(ring, number)
    mbarrier.wait(ring[1].index(slot), lap)
    return slot


@gluon.jit
def _release(ring: tl.tuple, number: tl.tensor) -> None:
    _barrier()  # one thread arrives for all
    mbarrier.arrive(ring[2].index(_place(ring, number)[0]))


@gluon.jit
def _take_turn(CONSUMER: tl.constexpr) -> None:
    """On a hardware barrier above those that Triton uses, which two consumers' threads fill."""
    gl.inline_asm_elementwise(
        "bar.sync $1, 256; // $0", "=r,n", [gl.to_tensor(8 + CONSUMER)], gl.int32, False, 1
    )


@gluon.jit
def _pass_turn(CONSUMER: tl.constexpr) -> None:
    gl.inline_asm_elementwise(
        "bar.arrive $1, 256; // $0", "=r,n", [gl.to_tensor(8 + CONSUMER)], gl.int32, False, 1
    )


@gluon.jit
def _touch(pointers: tl.tensor) -> None:
    """Starts moving their lines into L1."""
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def _pinned(x: tl.tensor) -> tl.tensor:
    """The same 32 bits, but nothing that depends on them is computed any earlier than here."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)
