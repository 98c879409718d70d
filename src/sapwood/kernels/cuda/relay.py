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

ROWS = tl.constexpr(64)  # of a consumer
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
    latent: bool = False
    num_consumers: int = 2
    query_buffers: int = 1
    holds: bool = False
    turns: bool = True
    lags: bool = True
    early: bool = False
    by_head: bool = False
    regs: int = 240

    def __post_init__(self) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})

    @staticmethod
    def of(kind: TileKind, *rest: int, **named: int) -> "Geometry":
        shape = kind.shape
        blocks = shape.block_rows, shape.block_keys, shape.num_stages
        named |= {"num_consumers": shape.block_rows // 64, "query_buffers": 1 + (rest[1] <= 128), "turns": shape.block_rows > 64, "lags": rest[1] != 576, "latent": rest[1] == 576} | dict(shape.trial)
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
        num_warps=8 if geometry.num_consumers == 1 else 4,
        maxnreg=128 if geometry.num_consumers == 3 else 168,
    )


@gluon.constexpr_function
def _swizzled(rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


def describe(pages: Tensor) -> TensorDescriptor:
    """A layer's keys or values, for the copy engine."""
    return TensorDescriptor.from_tensor(pages, [1, 1, PAGE.value, SLAB.value], _swizzled(4))


@gluon.constexpr_function
def _product_layout(num_columns: int, num_warps: int) -> gl.NVMMADistributedLayout:
    """Four warps take a consumer's rows. Eight share their columns."""
    across = num_warps // 4
    return gl.NVMMADistributedLayout([3, 0], [4, across], [16, num_columns // across, 16])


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
        own_size: tl.constexpr = G.key_size - G.value_size if G.latent else G.key_size
        queries = _ring(dtype, G.query_buffers, ROWS, G.num_consumers * G.key_size, G)
        keys = _ring(dtype, G.num_buffers, G.block_keys, own_size, G)
        values = _ring(dtype, G.num_buffers, G.block_keys, G.value_size, G)
        fence_async_shared()
        work, rings = (layout_ptr, num_tiles), (queries, keys, values)
        inputs = queries_ptr, key_pages, value_pages, column, gates_ptr
        outputs = scale, cap, sinks_ptr, gates_ptr, out_ptr, parts_ptr, part_weights_ptr
        if G.num_consumers == 1:
            gl.warp_specialize(
                [
                    (_consume, (work, rings, outputs, 0, G)),
                    (_fetch_queries, (work, rings, inputs, G, DEPENDENT)),
                    (_fetch_pages, (work, rings, inputs, G, DEPENDENT)),
                ],
                [2, 1],
                [504 - 2 * G.regs, 504 - 2 * G.regs],
            )
        elif G.num_consumers == 2:
            gl.warp_specialize(
                [
                    (_consume, (work, rings, outputs, 0, G)),
                    (_consume, (work, rings, outputs, 1, G)),
                    (_fetch_queries, (work, rings, inputs, G, DEPENDENT)),
                    (_fetch_pages, (work, rings, inputs, G, DEPENDENT)),
                ],
                [4, 2, 1],
                [G.regs, 504 - 2 * G.regs, 504 - 2 * G.regs],
            )
        else:
            gl.warp_specialize(
                [
                    (_consume, (work, rings, outputs, 0, G)),
                    (_consume, (work, rings, outputs, 1, G)),
                    (_consume, (work, rings, outputs, 2, G)),
                    (_fetch_queries, (work, rings, inputs, G, DEPENDENT)),
                    (_fetch_pages, (work, rings, inputs, G, DEPENDENT)),
                ],
                [4, 4, 2, 1],
                [160, 160, 32, 32],
            )
    elif gl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@gluon.jit
def _fetch_pages(
    work: tl.tuple, rings: tl.tuple, inputs: tl.tuple, G: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    layout_ptr, num_tiles = work
    keys, values = rings[1], rings[2]
    key_pages, value_pages, column = inputs[1], inputs[2], inputs[3]
    num_done = 0  # blocks that have passed through the rings
    for index in range(num_tiles):
        tile_ptr, kv_head = _tile(layout_ptr, index, G)
        start, end, _, _ = _bounds(layout_ptr, tile_ptr, G)
        table_ptr = layout_ptr + gl.load(tile_ptr + 2)
        if column is not None:
            table_ptr += column
        table = table_ptr, 0 if G.latent else kv_head, end
        await_inputs_for_both(DEPENDENT)
        _request(keys, num_done, key_pages, table, start, G)
        last = start
        for first in range(start + G.block_keys, end, G.block_keys):
            if G.lags:
                _request(keys, num_done + 1, key_pages, table, first, G)
            _request(values, num_done, value_pages, table, last, G)
            if not G.lags:
                _request(keys, num_done + 1, key_pages, table, first, G)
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
    work: tl.tuple, rings: tl.tuple, inputs: tl.tuple, G: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """It is a tile ahead, so the other warps find in L1 what it has looked up."""
    layout_ptr, num_tiles = work
    ring, queries_ptr, gates_ptr = rings[0], inputs[0], inputs[4]
    num_slabs: tl.constexpr = G.key_size // SLAB
    of_copy: tl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [2, 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, of_copy))[:, None]
    dims = gl.arange(0, SLAB, gl.SliceLayout(0, of_copy))[None, :]
    for index in range(num_tiles):
        tile_ptr, kv_head = _tile(layout_ptr, index, G)
        for consumer in gl.static_range(G.num_consumers):
            own = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [2], [0])) + consumer * ROWS
            tokens, heads, _ = _rows(layout_ptr, tile_ptr, kv_head, own, G)
            _touch(layout_ptr + HEADER_INTS + tokens * TOKEN_INTS)
            if G.query_buffers == 1:
                starts = queries_ptr + (tokens * G.row_heads + heads).to(gl.int64) * G.key_size
                for slab in gl.static_range(num_slabs):
                    prefetch(starts + slab * SLAB, DEPENDENT)
            if gates_ptr is not None:
                starts = gates_ptr + _gates_at(tokens, heads, G)
                for slab in gl.static_range(num_slabs):
                    prefetch(starts + slab * SLAB, DEPENDENT)
        await_inputs_for_both(DEPENDENT)
        slot = _await_free(ring, index)
        for each in range(G.num_consumers):
            members, own_heads, is_real = _rows(layout_ptr, tile_ptr, kv_head, rows + each * ROWS, G)
            places = (members * G.row_heads + own_heads).to(gl.int64) * G.key_size + dims
            for slab in gl.static_range(num_slabs):
                target = ring[0].index((slot * G.num_consumers + each) * num_slabs + slab)
                _async_load(target, queries_ptr + places + slab * SLAB, is_real, cache_modifier=".cg")
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        _barrier()
        mbarrier.arrive(ring[1].index(slot))


@gluon.jit
def _consume(
    work: tl.tuple, rings: tl.tuple, outputs: tl.tuple, INDEX: tl.constexpr, G: tl.constexpr
) -> None:
    layout_ptr, num_tiles = work
    queries, keys, values = rings
    scale, cap = outputs[0], outputs[1]
    dtype: tl.constexpr = keys[0].dtype
    of_scores: tl.constexpr = _product_layout(G.block_keys, gl.num_warps())
    of_sums: tl.constexpr = _product_layout(G.value_size, gl.num_warps())
    of_weights: tl.constexpr = gl.DotOperandLayout(0, of_sums, 2)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, of_scores)) + INDEX * ROWS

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
        peaks = gl.full((ROWS,), NO_SCORE, gl.float32, gl.SliceLayout(1, of_scores))
        sums = gl.zeros((ROWS, G.value_size), gl.float32, of_sums)

        held = _await_full(queries, index) * G.num_consumers + INDEX
        if G.holds:
            held = _block(queries, held, G.key_size).load(gl.DotOperandLayout(0, of_scores, 2))
            _release(queries, index)
        if G.lags:
            scores = _start_scores(held, rings, _await_full(keys, num_done), G)
            scores = warpgroup_mma_wait(0, deps=[scores])
            _release(keys, num_done)
            _release_last(queries, index, end <= start + G.block_keys, G)
            exps, peaks, decay = _softmax(scores, peaks, scale, cap, seen, start, G)
            totals = gl.sum(exps, 1)
            weights = gl.convert_layout(exps.to(dtype), of_weights)
            for first in range(start + G.block_keys, end, G.block_keys):
                slot = _await_full(keys, num_done + 1)
                if G.early:
                    block = _block(values, _await_full(values, num_done), G.value_size)
                if G.turns:
                    _take_turn(INDEX)
                new = _start_scores(held, rings, slot, G)
                if not G.early:
                    sums *= _by_row(_pinned(decay), of_sums)
                    block = _block(values, _await_full(values, num_done), G.value_size)
                summing = warpgroup_mma(weights, block, sums, is_async=True)
                if G.turns:
                    _pass_turn((INDEX + 1) % G.num_consumers)
                scores = warpgroup_mma_wait(1, deps=[new])
                _release(keys, num_done + 1)
                _release_last(queries, index, end <= first + G.block_keys, G)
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
            if not G.early:
                sums *= _by_row(decay, of_sums)
            sums = _add_values(sums, weights, values, num_done)
            num_done += 1
        else:
            totals = gl.zeros((ROWS,), gl.float32, gl.SliceLayout(1, of_scores))
            for first in range(start, gl.maximum(end, start + 1), G.block_keys):
                slot = _await_full(keys, num_done)
                if G.latent:
                    _await_full(values, num_done)
                if G.turns:
                    _take_turn(INDEX)
                new = _start_scores(held, rings, slot, G)
                if G.turns:
                    _pass_turn((INDEX + 1) % G.num_consumers)
                scores = warpgroup_mma_wait(0, deps=[new])
                _release(keys, num_done)
                _release_last(queries, index, end <= first + G.block_keys, G)
                exps, peaks, decay = _softmax(scores, peaks, scale, cap, seen, first, G)
                totals = totals * decay + gl.sum(exps, 1)
                weights = gl.convert_layout(exps.to(dtype), of_weights)
                sums = _add_values(sums * _by_row(decay, of_sums), weights, values, num_done)
                num_done += 1
        _finish(layout_ptr, index, (sums, peaks, totals), outputs, INDEX, G)
    if G.turns and INDEX == 0:
        _take_turn(0)


@gluon.jit
def _release_last(ring: tl.tuple, number: tl.tensor, is_last: tl.tensor, G: tl.constexpr) -> None:
    """Just after a `_release`, whose barrier it shares."""
    if not G.holds:
        mbarrier.arrive(ring[2].index(_place(ring, number)[0]), pred=is_last)


@gluon.jit
def _add_values(sums: tl.tensor, weights: tl.tensor, ring: tl.tuple, number: tl.tensor) -> tl.tensor:
    block = _block(ring, _await_full(ring, number), sums.shape[1])
    summing = warpgroup_mma(weights, block, sums, is_async=True)
    sums = warpgroup_mma_wait(0, deps=[summing, weights])[0]
    _release(ring, number)
    return sums


@gluon.jit
def _start_scores(held: tl.tensor, rings: tl.tuple, slot: tl.tensor, G: tl.constexpr) -> tl.tensor:
    queries, keys, values = rings
    depth: tl.constexpr = G.key_size & -G.key_size  # a block's sides are powers of two
    count: tl.constexpr = G.key_size // depth
    num_latent: tl.constexpr = G.value_size // depth if G.latent else 0
    scores = gl.zeros((ROWS, G.block_keys), gl.float32, _product_layout(G.block_keys, gl.num_warps()))
    if not G.holds:
        held = _pinned(held)  # or each step's address would be held in registers
    for i in gl.static_range(count):
        left = held if G.holds else _block(queries, held * count + i, depth)
        if i < num_latent:
            right = _block(values, slot * num_latent + i, depth)
        else:
            right = _block(keys, slot * (count - num_latent) + i - num_latent, depth)
        scores = warpgroup_mma(left, right.permute((1, 0)), scores, use_acc=i > 0, is_async=True)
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
    outputs: tl.tuple,
    INDEX: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Stores a consumer's results, or its parts."""
    sums, peaks, totals = state
    sinks_ptr, gates_ptr, out_ptr, parts_ptr, part_weights_ptr = outputs[2:]
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    of_sums: tl.constexpr = sums.type.layout
    # A swap between neighbouring threads lets four of them fill a sector of 32 bytes.
    of_out: tl.constexpr = gl.DotOperandLayout(0, of_sums, 4) if G.num_consumers > 1 else of_sums
    tile_ptr, kv_head = _tile(layout_ptr, _pinned(index), G)
    part = gl.load(tile_ptr + 5)
    rows = gl.arange(0, ROWS, peaks.type.layout) + INDEX * ROWS
    tokens, heads, is_real = _rows(layout_ptr, tile_ptr, kv_head, rows, G)
    if sinks_ptr is not None:
        totals += gl.where(part == WHOLE, gl.exp2(gl.load(sinks_ptr + heads) * LOG2_E - peaks), 0.0)
    totals = gl.maximum(totals, 1e-30)  # a row may have seen none of this tile's keys
    sums *= _by_row(1 / totals, of_sums)
    if part == WHOLE:
        mixed = gl.convert_layout(sums.to(dtype), of_out)
        dims = gl.arange(0, G.value_size, gl.SliceLayout(0, of_out))[None, :]
        if gates_ptr is not None:
            gate_ptrs = gates_ptr + _by_row(_gates_at(tokens, heads, G), of_out) + dims
            gates = gl.load(gate_ptrs, cache_modifier=".cg").to(gl.float32)
            roots = gl.rsqrt(1 + gl.exp2(gates * -LOG2_E))  # of the sigmoid, without a division
            mixed = (mixed * (roots * roots)).to(dtype)
        places = _by_row(tokens * G.row_heads + heads, of_out).to(gl.int64) * G.value_size
        gl.store(out_ptr + places + dims, mixed, _by_row(is_real, of_out))
    else:
        parts = gl.load(layout_ptr + HEADER_INTS + tokens * TOKEN_INTS + PART_ZERO) + part
        parts = parts * (G.num_kv * G.group) + heads
        columns = gl.arange(0, G.value_size, gl.SliceLayout(0, of_sums))[None, :]
        part_ptrs = parts_ptr + _by_row(parts, of_sums).to(gl.int64) * G.value_size + columns
        gl.store(part_ptrs, sums, _by_row(is_real, of_sums))
        log_weights = peaks + gl.log2(totals)
        for i in gl.static_range(WEIGHT_COPIES):
            gl.store(part_weights_ptr + parts * WEIGHT_COPIES + i, log_weights, is_real)


@gluon.jit
def _gates_at(tokens: tl.tensor, heads: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tokens.to(gl.int64) * G.gates_token_stride + heads * G.gates_head_stride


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
    tile, kv_head = dealt // G.num_kv, dealt % G.num_kv
    if G.by_head:
        num_programs = gl.load(layout_ptr + 4)
        if (index // G.num_kv + 1) * num_programs <= gl.load(layout_ptr + 2):
            tile, kv_head = dealt + (index // G.num_kv - index) * num_programs, index % G.num_kv
    return layout_ptr + gl.load(layout_ptr + 3) + tile * TILE_INTS, kv_head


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
    G: tl.constexpr,
) -> tl.tuple:
    """Buffers that blocks take in turn, and barriers that flip as each is filled and is freed."""
    buffers = gl.allocate_shared_memory(dtype, [NUM_BUFFERS * SIZE // SLAB, NUM_ROWS, SLAB], _swizzled(2))
    full = gl.allocate_shared_memory(gl.int64, [NUM_BUFFERS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [NUM_BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(NUM_BUFFERS):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=G.num_consumers)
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
