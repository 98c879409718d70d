"""A rule one token at a time, for short chunks, whose cost is the traffic of their states."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, release_next
from sapwood.kernels.cuda.recurrent.gates import (
    find_columns,
    load_gates,
    open_gates,
)
from sapwood.kernels.cuda.recurrent.pending import (
    MAX_PENDING,
    advance,
    find_head,
    find_terms,
    find_tile,
    load_state,
    read,
    read_pair,
    store_state,
)
from sapwood.kernels.cuda.recurrent.tables import (
    LONG_CHUNKS,
    NO_STATE,
    SEGMENT_INTS,
    SHORT_CHUNKS,
    find_runs,
    read_chunk,
    read_run,
    read_segment,
)


@triton.jit(do_not_specialize=["first_piece", "first_terms"])
def token_scan_kernel(
    layout_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    log_rates_ptr: tl.tensor,
    step_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor | None,
    min_step: tl.tensor,
    max_step: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    first_piece: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    IN_PAGE: tl.constexpr,
    terms_ptr: tl.tensor,
    first_terms: tl.tensor,
    TERMS_PAGE_STRIDE: tl.constexpr,
    TERMS_IN_PAGE: tl.constexpr,
    starts_ptr: tl.tensor,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program holds some columns of one head's matrix.

    While they fit, it leaves a chunk's tokens pending in the state that they began from, and does
    not write the matrix. Heads take turns to write theirs, so that all steps take equally long.

    It runs beside the scan of any long chunks, which has then waited for both.
    """
    release_next(DEPENDENT)
    num_slices: tl.constexpr = (VALUE_SIZE + BLOCK_VALUE - 1) // BLOCK_VALUE
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    TILE: tl.constexpr = (KEY_SIZE, VALUE_SIZE, BLOCK_KEY, BLOCK_VALUE)
    matrices = pool_ptr, first_piece, PAGE_STRIDE, IN_PAGE
    pools = matrices, (terms_ptr, first_terms, TERMS_PAGE_STRIDE, TERMS_IN_PAGE)
    dtype: tl.constexpr = mixed_ptr.dtype.element_ty
    num_chunks, chunks_ptr = find_runs(layout_ptr, SHORT_CHUNKS)
    is_alone = find_runs(layout_ptr, LONG_CHUNKS)[0] == 0
    for work in tl.range(
        tl.program_id(0), num_chunks * HEADS * num_slices, tl.num_programs(0), disable_licm=True
    ):
        chunk, head = work // (HEADS * num_slices), work // num_slices % HEADS
        first, stop, source, first_segment, end_segment = read_run(chunks_ptr, chunk)
        position, keeper, num_drafted = read_chunk(chunks_ptr, chunk, starts_ptr)
        part = work % num_slices
        first_column = part * BLOCK_VALUE
        rows, columns, is_row, is_column = find_tile(first_column, TILE)
        source_ptrs = find_head(layout_ptr, source, pools, head, TILE)
        kept_ptr = find_head(layout_ptr, keeper, pools, head, TILE)[1]
        steering = tl.load(log_rates_ptr + head), tl.load(step_bias_ptr + head), min_step, max_step
        if skip_ptr is not None:
            skip = tl.load(skip_ptr + head)
        state, num_pending = load_state(
            source_ptrs, source >= 0, position, first_column, part, dtype, TILE, DEPENDENT
        )
        tl.debug_barrier()  # every thread has read what this chunk may overwrite
        is_turn = (position + head) % (MAX_PENDING + 1) == 0
        defers = (keeper == source) & (num_pending + stop - first <= MAX_PENDING) & ~is_turn
        first_pending = tl.where(defers, first - num_pending, stop - num_drafted)
        decays_ptr, keys_ptr, values_ptr = find_terms(kept_ptr, part, dtype, TILE)
        query_at, key_at, value_at = find_columns(
            head, DELTA, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE
        )

        for segment in tl.range(first_segment, end_segment, SEGMENT_INTS, disable_licm=True):
            start, end, target = read_segment(layout_ptr, segment)
            if is_alone:
                await_inputs(DEPENDENT)
            for token in tl.range(start, end, num_stages=STAGES):
                row = tl.cast(token, tl.int64)
                row_ptr, results = mixed_ptr + row * channels, head * VALUE_SIZE + columns
                value = read(row_ptr + value_at + columns, is_column)
                gates = load_gates(gates_ptr + row * GATES_STRIDE + head, DELTA, HEADS)
                dims = tl.arange(0, BLOCK_KEY)
                own_key = tl.load(row_ptr + key_at + dims, dims < KEY_SIZE, cache_modifier=".cg")
                query, key = read_pair(row_ptr + rows, query_at, key_at, is_row)

                log_decay, strength = open_gates(gates, steering, DELTA)
                decay = tl.exp2(log_decay)
                if DELTA:
                    value -= tl.sum(key * (state * decay), 0, keep_dims=True)
                state = advance(state, decay, key, strength * value)
                y = tl.sum(query * state, 0, keep_dims=True)
                y = y * KEY_SIZE**-0.5 if DELTA else y + skip * value
                tl.store(out_ptr + row * (HEADS * VALUE_SIZE) + results, y, is_column)

                slot = token - first_pending
                stays = (slot >= 0) & (keeper != NO_STATE)
                tl.store(decays_ptr + slot, decay, stays)
                tl.store(keys_ptr + slot * KEY_SIZE + dims, own_key, (dims < KEY_SIZE) & stays)
                value_ptrs = values_ptr + slot * VALUE_SIZE + columns
                tl.store(value_ptrs, strength * value, is_column & stays)
            if (target != NO_STATE) & ~(defers & (target == keeper)):
                target_ptrs = find_head(layout_ptr, target, pools, head, TILE)
                store_state(state, target_ptrs, position + end - first, first_column, TILE)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)
