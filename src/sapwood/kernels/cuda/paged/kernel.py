"""The launch of one kind of tile, and what a tile does before and after its keys."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sapwood.kernels.cuda.launch import (
    Launcher,
    await_inputs,
    await_inputs_for_both,
    release_next,
)
from sapwood.kernels.cuda.paged.blocks import (
    attend_clear,
    attend_latent,
    attend_masked,
    prefetch_keys,
)
from sapwood.kernels.cuda.paged.job import LOG2_E, NO_SCORE, WEIGHT_COPIES, AttendJob, JobGeometry
from sapwood.kernels.cuda.paged.records import (
    END,
    FIRST_KEY,
    KIND_INTS,
    LAST_KEY,
    NUM_TILES,
    PART,
    START,
    TILES_AT,
    WHOLE,
    gate_offsets,
    head_offsets,
    keep_layout,
    parts_of,
    records_of,
    rows_of,
    table_of,
    tile_at,
)
from sapwood.kernels.cuda.tiles import TileKind


@dataclass(frozen=True)
class PagedGeometry(JobGeometry):
    is_wide: bool
    stored_size: int  # of a key: with a latent, its rotary part
    page_size: int
    key_stride: int  # of pages, in rows
    value_stride: int
    bulk_copies: bool
    prefetches: bool
    block_rows: int
    block_keys: int
    block_size: int
    block_rotary: int


def attend(launch: Launcher, kind: TileKind, is_wide: bool, num_tiles: int, job: AttendJob) -> None:
    shape, cache = kind.shape, job.cache
    _, _, page_size, stored_size = cache.keys.shape
    block_size = max(16, next_power_of_2(job.out.shape[2]))
    geometry = PagedGeometry(
        **job.geometry(kind.num_kv),
        is_wide=is_wide,
        stored_size=stored_size,
        page_size=page_size,
        key_stride=cache.page_rows[0],
        value_stride=cache.page_rows[1],
        bulk_copies=shape.bulk_copies,
        prefetches=shape.prefetches,
        block_rows=shape.block_rows,
        block_keys=shape.block_keys,
        block_size=block_size,
        block_rotary=max(16, next_power_of_2(stored_size)),
    )
    blocks = [
        TensorDescriptor.from_tensor(_as_rows(x), [shape.block_keys, block_size])
        if shape.bulk_copies
        else None
        for x in cache
    ]
    launch(
        attention_kernel,
        (num_tiles * kind.num_kv,),
        *(job.layout, job.queries, *cache, *blocks, *job.arguments, geometry),
        num_warps=shape.num_warps,
        num_stages=shape.num_stages,
        maxnreg=shape.max_registers,
    )


def _as_rows(x: Tensor) -> Tensor:
    """Keys or values, and what other layers keep between their pages, as [rows, head size]."""
    num_pages, num_kv, page_size, size = x.shape
    num_rows = (num_pages - 1) * x.stride(0) // size + num_kv * page_size
    return x.as_strided((num_rows, size), (size, 1))


@triton.jit(do_not_specialize=["column"])
def attention_kernel(
    layout_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    key_blocks: tl.tensor_descriptor | None,
    value_blocks: tl.tensor_descriptor | None,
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
    """A graph fixes the grid, so programs stride over however many tiles there are.

    Wide tiles are bound by arithmetic and narrow ones by memory, so they run side by side: the
    wide launch goes first and waits for both. Loads bypass L1, which only a wait makes current.
    """
    header_ptr = layout_ptr + KIND_INTS * G.is_wide
    num_tiles = tl.load(header_ptr + NUM_TILES)
    tiles_ptr = layout_ptr + tl.load(header_ptr + TILES_AT)
    num_wide_tiles = tl.load(layout_ptr + KIND_INTS + NUM_TILES)
    if not G.is_wide:
        release_next(DEPENDENT)
        if G.keeps:
            keep_layout(layout_ptr, DEPENDENT)
    # The loop seldom repeats, and whatever was hoisted out of it would crowd the registers.
    for work in tl.range(
        tl.program_id(0), num_tiles * G.num_kv, tl.num_programs(0), disable_licm=True
    ):
        tile = tile_at(layout_ptr, tiles_ptr, work, G)
        cache = keys_ptr, values_ptr, table_of(tile, column), tile[2]
        start, end = tl.load(tile[1] + START), tl.load(tile[1] + END)
        tokens, heads, _ = rows_of(tile, tl.arange(0, G.block_rows), G)
        if not G.is_wide:  # a wide tile has no registers to hold these in meanwhile
            places = _places(tile, G)
        lasts = tl.load(records_of(tile, tokens) + LAST_KEY)
        end = tl.minimum(end, tl.max(lasts) + 1)
        firsts, lowest = lasts, start  # which only a window uses
        if G.windowed:
            firsts = tl.load(records_of(tile, tokens) + FIRST_KEY)
            lowest = tl.min(firsts)
            start = tl.maximum(start, lowest // G.block_keys * G.block_keys)
        peaks = tl.full((G.block_rows,), NO_SCORE, tl.float32)
        totals = tl.zeros((G.block_rows,), tl.float32)
        if sinks_ptr is not None:
            is_whole = tl.load(tile[1] + PART) == WHOLE
            peaks = tl.where(is_whole, tl.load(sinks_ptr + heads) * LOG2_E, peaks)
            totals = tl.where(is_whole, 1.0, totals)
        # Wide tiles would wait behind these requests.
        if G.prefetches and (num_wide_tiles == 0 if G.keeps else True):
            prefetch_keys(cache, tl.maximum(start, lowest), end, G, DEPENDENT)
        if G.is_wide:
            await_inputs_for_both(DEPENDENT)
        elif num_wide_tiles == 0:
            await_inputs(DEPENDENT)

        query_ptrs = queries_ptr + head_offsets(tokens, heads, G)[:, None] * G.key_size
        queries = _load_queries(query_ptrs, values_ptr, G.value_size, G.block_size)
        state = tl.zeros((G.block_rows, G.block_size), tl.float32), peaks, totals
        query = queries, firsts, lasts, lowest, scale, cap
        blocks = key_blocks, value_blocks
        if G.bulk_copies:
            state, start = attend_clear(state, query, cache, blocks, start, end, G)
        if G.latent:
            rotary_ptrs = query_ptrs + G.value_size
            rotary = _load_queries(rotary_ptrs, values_ptr, G.stored_size, G.block_rotary)
            state = attend_latent(state, query, cache, rotary, start, end, G)
        else:
            state = attend_masked(state, query, cache, blocks, start, end, G)
        if G.is_wide:
            places = _places(tile, G)
        _finish(state, places, gates_ptr, out_ptr, parts_ptr, part_weights_ptr, G)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@triton.jit
def _load_queries(
    row_ptrs: tl.tensor, values_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    queries = tl.load(row_ptrs + dims, dims < SIZE, 0.0, cache_modifier=".cg")
    if values_ptr.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # to which one instruction widens two keys
    return queries


@triton.jit
def _places(tile: tl.tuple, G: tl.constexpr) -> tl.tuple:
    """Where a tile's rows go."""
    tokens, heads, is_real = rows_of(tile, tl.arange(0, G.block_rows), G)
    is_whole = tl.load(tile[1] + PART) == WHOLE
    return is_whole, tokens, heads, is_real, parts_of(tile, tokens, heads, G)


@triton.jit
def _finish(
    state: tl.tuple,
    places: tl.tuple,
    gates_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    part_weights_ptr: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Stores a tile's results, or its parts."""
    sums, peaks, totals = state
    is_whole, tokens, heads, is_real, parts = places
    totals = tl.maximum(totals, 1e-30)  # a row may have seen none of this tile's keys
    mixed, dims = sums * (1 / totals)[:, None], tl.arange(0, G.block_size)[None, :]
    inside = is_real[:, None] & (dims < G.value_size)
    if is_whole:
        if gates_ptr is not None:
            gate_ptrs = gates_ptr + (gate_offsets(tokens, heads, G)[:, None] + dims)
            gates = tl.load(gate_ptrs, dims < G.value_size, 0.0, cache_modifier=".cg")
            mixed *= tl.sigmoid(gates.to(tl.float32))
        out_ptrs = out_ptr + head_offsets(tokens, heads, G)[:, None] * G.value_size
        tl.store(out_ptrs + dims, mixed, inside)
    else:
        policy: tl.constexpr = "evict_last" if G.keeps else ""
        part_ptrs = parts_ptr + parts[:, None].to(tl.int64) * G.value_size + dims
        tl.store(part_ptrs, mixed, inside, eviction_policy=policy)
        copies = parts[:, None] * WEIGHT_COPIES + tl.arange(0, WEIGHT_COPIES)[None, :]
        weight_ptrs, log_weights = part_weights_ptr + copies, (peaks + tl.log2(totals))[:, None]
        tl.store(weight_ptrs, log_weights, is_real[:, None], eviction_policy=policy)
