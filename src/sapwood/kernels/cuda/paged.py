"""Attention over pages, for the tiles that `tiles.lay_out` packs, and the merge of their parts.

Scores are kept in base 2. One source serves decoding, prompts and shared prefixes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.kernels.cuda import tiles
from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both, prefetch

HEADER_INTS = tl.constexpr(tiles.HEADER_INTS)
TOKEN_INTS = tl.constexpr(tiles.TOKEN_INTS)
LAST_KEY, FIRST_KEY = tl.constexpr(tiles.LAST_KEY), tl.constexpr(tiles.FIRST_KEY)
FIRST_PART, NUM_PARTS = tl.constexpr(tiles.FIRST_PART), tl.constexpr(tiles.NUM_PARTS)
PART_ZERO = tl.constexpr(tiles.PART_ZERO)
TILE_INTS = tl.constexpr(tiles.TILE_INTS)
WHOLE = tl.constexpr(tiles.WHOLE)
# A part's log weight fills 16 bytes, so that a thread loads it just as it loads four values.
# Otherwise Triton lays the two out differently, and passes every weight through shared memory.
WEIGHT_COPIES = tl.constexpr(4)
# Stands for a maximum of no scores: unlike -inf, it can be subtracted from -inf.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


class AttendOptions(NamedTuple):
    """What `Attend` is told beside its queries and cache, and the kind of its step."""

    scale: float
    soft_cap: float | None = None
    column: int = 0
    sinks: Tensor | None = None
    gates: Tensor | None = None
    table_width: int = 1
    windowed: bool = False

    @property
    def arguments(self) -> tuple[object, ...]:
        """As the kernels take them."""
        cap = None if self.soft_cap is None else self.soft_cap / self.scale
        column = self.column if self.table_width > 1 else None
        return self.scale * LOG2_E.value, cap, column, self.sinks, self.gates

    @property
    def gate_strides(self) -> tuple[int, int]:
        """Of tokens and of heads."""
        return (0, 0) if self.gates is None else (self.gates.stride(0), self.gates.stride(1))


class Parts(NamedTuple):
    mixed: Tensor  # float32 [parts, heads, value size]
    log_weights: Tensor

    @staticmethod
    def new(like: Tensor, num_parts: int, num_heads: int, size: int) -> "Parts":
        mixed = like.new_empty(num_parts or 1, num_heads, size, dtype=torch.float32)
        return Parts(mixed, mixed.new_empty(len(mixed), num_heads, WEIGHT_COPIES.value))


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
    GATES_TOKEN_STRIDE: tl.constexpr,
    GATES_HEAD_STRIDE: tl.constexpr,
    WIDE: tl.constexpr,
    WINDOWED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PREFETCH_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A graph fixes the grid, so programs stride over however many tiles there are.

    Wide tiles are bound by arithmetic and narrow ones by memory, so they run side by side: the
    wide launch goes first and waits for both. Loads bypass L1, which only a wait makes current.
    `key_blocks` and `value_blocks` describe the cache to the copy engine, where that is used.
    `cap` is the soft cap of scores before they are scaled. The strides of pages are in rows.
    Sinks and gates are applied by whoever writes a result: a WHOLE tile, or else the merge.

    With ROTARY, a key is its value, the latent, and that many numbers more. The cache then has
    one head, and NUM_KV counts the groups of query heads that each read it.
    """
    num_tiles = tl.load(layout_ptr + 2 * WIDE)
    num_wide_tiles = tl.load(layout_ptr + 2)
    tiles_ptr = layout_ptr + tl.load(layout_ptr + 2 * WIDE + 1)
    # The loop seldom repeats, and whatever was hoisted out of it would crowd the registers.
    for work in tl.range(
        tl.program_id(0), num_tiles * NUM_KV, tl.num_programs(0), disable_licm=True
    ):
        tile_ptr, kv_head = tiles_ptr + work // NUM_KV * TILE_INTS, work % NUM_KV
        table_ptr = layout_ptr + tl.load(tile_ptr + 2)
        if column is not None:
            table_ptr += column
        start, end = tl.load(tile_ptr + 3), tl.load(tile_ptr + 4)
        tokens, heads, _ = _rows(layout_ptr, tile_ptr, kv_head, GROUP, BLOCK_ROWS)
        token_ptrs = layout_ptr + HEADER_INTS + tokens * TOKEN_INTS
        lasts = tl.load(token_ptrs + LAST_KEY)
        end = tl.minimum(end, tl.max(lasts) + 1)
        firsts, lowest = lasts, start  # which only a window uses
        if WINDOWED:
            firsts = tl.load(token_ptrs + FIRST_KEY)
            lowest = tl.min(firsts)
            start = tl.maximum(start, lowest // BLOCK_KEYS * BLOCK_KEYS)
        peaks = tl.full((BLOCK_ROWS,), NO_SCORE, tl.float32)
        totals = tl.zeros((BLOCK_ROWS,), tl.float32)
        if sinks_ptr is not None:
            is_whole = tl.load(tile_ptr + 5) == WHOLE
            peaks = tl.where(is_whole, tl.load(sinks_ptr + heads) * LOG2_E, peaks)
            totals = tl.where(is_whole, 1.0, totals)
        if PREFETCH_KEYS > 0 and tl.maximum(start, lowest) < end:
            wanted = tl.minimum(tl.maximum(start, lowest) + tl.arange(0, PREFETCH_KEYS), end - 1)
            rows = _cache_row(table_ptr, wanted, kv_head, VALUE_STRIDE, PAGE_SIZE, TABLE_WIDTH)
            _prefetch_rows(keys_ptr, rows, SIZE, BLOCK_SIZE, DEPENDENT)
            _prefetch_rows(values_ptr, rows, SIZE, BLOCK_SIZE, DEPENDENT)
        if WIDE:
            await_inputs_for_both(DEPENDENT)
        elif num_wide_tiles == 0:
            await_inputs(DEPENDENT)

        dims = tl.arange(0, BLOCK_SIZE)[None, :]
        places = (tokens * (NUM_KV * GROUP) + heads)[:, None].to(tl.int64) * (SIZE + ROTARY)
        queries = tl.load(queries_ptr + (places + dims), dims < SIZE, 0.0, cache_modifier=".cg")
        if values_ptr.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
            queries = queries.to(tl.float16)  # to which one instruction widens two keys
        # For each row: the weighted sum of values, the highest score and the total weight.
        state = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32), peaks, totals
        query = queries, firsts, lasts, lowest, scale
        cache = keys_ptr, values_ptr, table_ptr, kv_head
        if key_blocks is not None and value_blocks is not None:
            # | behind some rows' window | seen by every row | ahead of some rows |
            clear_end = tl.minimum(end, tl.min(lasts) + 1) // BLOCK_KEYS * BLOCK_KEYS
            clear = tl.max(firsts) if WINDOWED else start
            for first in range(start, clear_end, BLOCK_KEYS):
                row = _cache_row(table_ptr, first, kv_head, VALUE_STRIDE, PAGE_SIZE, TABLE_WIDTH)
                keys = key_blocks.load([row, 0]).to(queries.dtype)
                scores = capped(tl.dot(queries, keys.T), cap)
                if WINDOWED and first < clear:
                    scores = _masked(scores, firsts - first, lasts - first, WINDOWED)
                values = value_blocks.load([row, 0]).to(queries.dtype)
                state = _accumulate(state, scores, scale, values)
            start = tl.maximum(start, clear_end)
        if ROTARY:
            ends = tl.arange(0, BLOCK_ROTARY)[None, :]
            rotary = tl.load(
                queries_ptr + places + SIZE + ends, ends < ROTARY, 0.0, cache_modifier=".cg"
            )
            state = _attend_latent(
                state,
                query,
                rotary.to(queries.dtype),
                cap,
                cache,
                start,
                end,
                WINDOWED,
                TABLE_WIDTH,
                SIZE,
                ROTARY,
                PAGE_SIZE,
                KEY_STRIDE,
                VALUE_STRIDE,
                BLOCK_KEYS,
            )
        else:
            state = _attend_masked(
                state,
                query,
                cap,
                cache,
                key_blocks,
                value_blocks,
                start,
                end,
                WINDOWED,
                TABLE_WIDTH,
                VALUE_STRIDE,
                SIZE,
                PAGE_SIZE,
                BLOCK_KEYS,
            )

        sums, peaks, totals = state
        totals = tl.maximum(totals, 1e-30)  # a row may have seen none of this tile's keys
        mixed = sums * (1 / totals)[:, None]
        tokens, heads, is_real = _rows(layout_ptr, tile_ptr, kv_head, GROUP, BLOCK_ROWS)
        token_ptrs = layout_ptr + HEADER_INTS + tokens * TOKEN_INTS
        if tl.load(tile_ptr + 5) == WHOLE:
            out_rows = (tokens * (NUM_KV * GROUP) + heads)[:, None].to(tl.int64)
            if gates_ptr is not None:
                gates_at = tokens.to(tl.int64) * GATES_TOKEN_STRIDE + heads * GATES_HEAD_STRIDE
                mixed *= _opening(gates_ptr + (gates_at[:, None] + dims), dims < SIZE)
            tl.store(out_ptr + out_rows * SIZE + dims, mixed, is_real[:, None] & (dims < SIZE))
        else:
            parts = tl.load(token_ptrs + PART_ZERO) + tl.load(tile_ptr + 5)
            parts = parts * (NUM_KV * GROUP) + heads
            part_ptrs = parts_ptr + parts[:, None].to(tl.int64) * SIZE + dims
            tl.store(part_ptrs, mixed, is_real[:, None] & (dims < SIZE))
            copies = parts[:, None] * WEIGHT_COPIES + tl.arange(0, WEIGHT_COPIES)[None, :]
            tl.store(
                part_weights_ptr + copies, (peaks + tl.log2(totals))[:, None], is_real[:, None]
            )
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@triton.jit
def _rows(
    layout_ptr: tl.tensor,
    tile_ptr: tl.tensor,
    kv_head: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    """Each row's token and query head, and whether it is real: the rest repeat the last token.

    Reading them again after the keys is cheaper than holding them in registers meanwhile.
    """
    rows, num_members = tl.arange(0, BLOCK_ROWS), tl.load(tile_ptr + 1)
    members = tl.minimum(rows // GROUP, num_members - 1)
    tokens = tl.load(layout_ptr + tl.load(tile_ptr) + members)
    return tokens, kv_head * GROUP + rows % GROUP, rows // GROUP < num_members


@triton.jit
def _cache_row(
    table_ptr: tl.tensor,
    position: tl.tensor,
    kv_head: tl.tensor,
    STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
) -> tl.tensor:
    """In a layer's cache seen as rows of one key or value, STRIDE of them for each page."""
    page = tl.load(table_ptr + position // PAGE_SIZE * TABLE_WIDTH)
    return page * STRIDE + kv_head * PAGE_SIZE + position % PAGE_SIZE


@triton.jit
def _prefetch_rows(
    pointer: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    line: tl.constexpr = 1024 // pointer.dtype.element_ty.primitive_bitwidth  # in numbers
    dims = tl.minimum(tl.arange(0, (BLOCK_SIZE + line - 1) // line) * line, SIZE - 1)
    prefetch(pointer + rows[:, None].to(tl.int64) * SIZE + dims[None, :], DEPENDENT)


@triton.jit
def _attend_masked(
    state: tl.tuple,
    query: tl.tuple,
    cap: tl.tensor | None,
    cache: tl.tuple,
    key_blocks: tl.tensor_descriptor | None,
    value_blocks: tl.tensor_descriptor | None,
    start: tl.tensor,
    end: tl.tensor,
    WINDOWED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    queries, firsts, lasts, lowest, scale = query
    keys_ptr, values_ptr, table_ptr, kv_head = cache
    offsets, dims = tl.arange(0, BLOCK_KEYS), tl.arange(0, queries.shape[1])[None, :]
    clear = tl.max(firsts) if WINDOWED else start  # every row sees the keys between these two
    clear_end = tl.min(lasts) + 1
    for first in range(start, end, BLOCK_KEYS):
        row = _cache_row(table_ptr, first, kv_head, VALUE_STRIDE, PAGE_SIZE, TABLE_WIDTH)
        # Past `end` a page holds whatever its last owner left, and 0 x NaN is NaN.
        written = offsets[:, None] < end - first
        if key_blocks is None or value_blocks is None:
            block, places = row.to(tl.int64) * SIZE, offsets[:, None] * SIZE + dims
            inside = written & (dims < SIZE)
            if WINDOWED:  # of a short window, whole blocks would be half as much again to read
                inside &= offsets[:, None] >= lowest - first
            keys = tl.load(keys_ptr + block + places, inside, 0.0, cache_modifier=".cg")
            values = tl.load(values_ptr + block + places, inside, 0.0, cache_modifier=".cg")
        else:
            keys = key_blocks.load([row, 0])
            values = tl.where(written, value_blocks.load([row, 0]).to(queries.dtype), 0.0)
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)
        scores = capped(tl.dot(queries, keys.T, input_precision="ieee"), cap)
        # Seeing one product feed another, Triton shares the first among warps by its rows alone,
        # and the largest heads have too few for that. A branch hides the second from it.
        if SIZE <= 256 or (first < clear) | (first + BLOCK_KEYS > clear_end):
            scores = _masked(scores, firsts - first, lasts - first, WINDOWED)
        state = _accumulate(state, scores, scale, values)
    return state


@triton.jit
def _attend_latent(
    state: tl.tuple,
    query: tl.tuple,
    rotary_queries: tl.tensor,
    cap: tl.tensor | None,
    cache: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    WINDOWED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Each block of latents is loaded once, and serves both products."""
    queries, firsts, lasts, _, scale = query
    keys_ptr, values_ptr, table_ptr = cache[0], cache[1], cache[2]
    offsets, dims = tl.arange(0, BLOCK_KEYS)[:, None], tl.arange(0, queries.shape[1])[None, :]
    rotary_dims = tl.arange(0, rotary_queries.shape[1])[None, :]
    # The matrix units want 64 rows on the left, so with fewer queries the latents go there.
    swapped: tl.constexpr = queries.shape[0] < 64 and BLOCK_KEYS >= 64
    for first in range(start, end, BLOCK_KEYS):
        row = _cache_row(table_ptr, first, 0, VALUE_STRIDE, PAGE_SIZE, TABLE_WIDTH).to(tl.int64)
        key_row = _cache_row(table_ptr, first, 0, KEY_STRIDE, PAGE_SIZE, TABLE_WIDTH).to(tl.int64)
        written = offsets < end - first
        latent_ptrs = values_ptr + row * SIZE + (offsets * SIZE + dims)
        key_ptrs = keys_ptr + key_row * ROTARY + (offsets * ROTARY + rotary_dims)
        latents = tl.load(latent_ptrs, written & (dims < SIZE), 0.0, cache_modifier=".cg")
        keys = tl.load(key_ptrs, written & (rotary_dims < ROTARY), 0.0, cache_modifier=".cg")
        keys, latents = keys.to(queries.dtype), latents.to(queries.dtype)
        if swapped:
            scores = tl.dot(latents, queries.T, tl.dot(keys, rotary_queries.T)).T
        else:
            scores = tl.dot(rotary_queries, keys.T, input_precision="ieee")
            scores = tl.dot(queries, latents.T, scores, input_precision="ieee")
        scores = _masked(capped(scores, cap), firsts - first, lasts - first, WINDOWED)
        state = _accumulate(state, scores, scale, latents, swapped)
    return state


@triton.jit
def capped(scores: tl.tensor, cap: tl.tensor | None) -> tl.tensor:
    if cap is not None:  # tanh(z) is 2 sigmoid(2 z) - 1
        scores = 2 * cap * tl.sigmoid(scores * (2 / cap)) - cap
    return scores


@triton.jit
def _masked(
    scores: tl.tensor, firsts: tl.tensor, lasts: tl.tensor, WINDOWED: tl.constexpr
) -> tl.tensor:
    """The first and the last key that each row sees are counted from the block's first."""
    offsets = tl.arange(0, scores.shape[1])[None, :]
    visible = offsets <= lasts[:, None]
    if WINDOWED:
        visible &= offsets >= firsts[:, None]
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _accumulate(
    state: tl.tuple,
    scores: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
    SWAPPED: tl.constexpr = False,
) -> tl.tuple:
    """One step of the online softmax."""
    sums, peaks, totals = state
    new_peaks = tl.maximum(peaks, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peaks[:, None])
    decay = tl.exp2(peaks - new_peaks)
    if SWAPPED:
        sums = tl.dot(values.T, weights.to(values.dtype).T, sums.T * decay[None, :]).T
    else:
        sums *= decay[:, None]
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
    return sums, new_peaks, totals * decay + tl.sum(weights, 1)


@triton.jit
def _opening(gate_ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.load(gate_ptrs, mask, 0.0, cache_modifier=".cg").to(tl.float32))


@triton.jit
def merge_kernel(
    layout_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    part_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor | None,
    gates_ptr: tl.tensor | None,
    GATES_TOKEN_STRIDE: tl.constexpr,
    GATES_HEAD_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Joins some heads of one token by log-sum-exp. Padding has no parts, and is left as it is."""
    token = tl.program_id(0)
    token_ptr = layout_ptr + HEADER_INTS + token * TOKEN_INTS
    first_part = tl.load(token_ptr + FIRST_PART).to(tl.int64)
    num_parts = tl.load(token_ptr + NUM_PARTS)
    if (num_parts > 1) | (token == 0):
        await_inputs(DEPENDENT)
    if num_parts > 1:
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        dims = tl.program_id(2) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
        inside = (heads < NUM_HEADS) & (dims < SIZE)
        sums = tl.zeros((BLOCK_HEADS, BLOCK_SIZE), tl.float32)
        peaks = tl.full((BLOCK_HEADS, BLOCK_SIZE), NO_SCORE, tl.float32)
        totals = tl.zeros((BLOCK_HEADS, BLOCK_SIZE), tl.float32)
        if sinks_ptr is not None:
            peaks = tl.load(sinks_ptr + heads + 0 * dims, inside, 0.0) * LOG2_E
            totals += 1.0
        if gates_ptr is not None:
            gates_at = token.to(tl.int64) * GATES_TOKEN_STRIDE + heads * GATES_HEAD_STRIDE
            gates = tl.load(gates_ptr + (gates_at + dims), inside, 0.0)
        # Every value has the shape of the sums, so no thread ever waits for another.
        for first in range(0, num_parts, BLOCK_PARTS):
            log_weights: tl.tuple = ()
            mixed: tl.tuple = ()
            new_peaks = peaks
            for i in tl.static_range(BLOCK_PARTS):
                rows = (first_part + first + i) * NUM_HEADS + heads
                is_part = inside & (first + i < num_parts)
                weight_ptrs = part_weights_ptr + rows * WEIGHT_COPIES + dims % WEIGHT_COPIES
                log_weights += (tl.load(weight_ptrs, is_part, -float("inf")),)
                mixed += (tl.load(parts_ptr + rows * SIZE + dims, is_part, 0.0),)
                new_peaks = tl.maximum(new_peaks, log_weights[i])
            decay = tl.exp2(peaks - new_peaks)
            sums, totals, peaks = sums * decay, totals * decay, new_peaks
            for i in tl.static_range(BLOCK_PARTS):
                weights = tl.exp2(log_weights[i] - peaks)
                sums, totals = sums + weights * mixed[i], totals + weights
        if gates_ptr is not None:
            sums *= tl.sigmoid(gates.to(tl.float32))
        places = token.to(tl.int64) * OUT_STRIDE + heads * SIZE + dims
        tl.store(out_ptr + places, sums / tl.maximum(totals, 1e-30), inside)


@triton.jit(do_not_specialize=["shifts_ptr", "num_tokens"])
def shift_kernel(
    layout_ptr: tl.tensor, shifts_ptr: tl.tensor, num_tokens: tl.tensor, WINDOW: tl.constexpr
) -> None:
    """A window moves only once it is full. A token that sees ahead of itself is never shifted."""
    tokens = tl.program_id(0) * 128 + tl.arange(0, 128)
    token_ptrs, inside = layout_ptr + HEADER_INTS + tokens * TOKEN_INTS, tokens < num_tokens
    shifts = tl.load(shifts_ptr + tokens, inside, 0)
    inside &= shifts > 0
    lasts = tl.load(token_ptrs + LAST_KEY, inside) + shifts
    tl.store(token_ptrs + LAST_KEY, lasts, inside)
    if WINDOW is not None:
        firsts = tl.maximum(tl.load(token_ptrs + FIRST_KEY, inside), lasts - (WINDOW - 1))
        tl.store(token_ptrs + FIRST_KEY, firsts, inside)
