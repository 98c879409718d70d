"""A rule one token at a time, for short chunks, whose cost is reading and writing their states."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, release_next
from sapwood.kernels.cuda.recurrent.gates import (
    find_columns,
    load_gates,
    open_gates,
)
from sapwood.kernels.cuda.recurrent.tables import (
    LONG_CHUNKS,
    NO_STATE,
    SEGMENT_INTS,
    SHORT_CHUNKS,
    find_piece,
    find_runs,
    read_run,
    read_segment,
)


@triton.jit(do_not_specialize=["first_piece"])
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

    It runs beside the scan of any long chunks, which has then waited for both.
    """
    release_next(DEPENDENT)
    num_slices: tl.constexpr = (VALUE_SIZE + BLOCK_VALUE - 1) // BLOCK_VALUE
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    size: tl.constexpr = KEY_SIZE * VALUE_SIZE
    num_chunks, chunks_ptr = find_runs(layout_ptr, SHORT_CHUNKS)
    is_alone = find_runs(layout_ptr, LONG_CHUNKS)[0] == 0
    for work in tl.range(
        tl.program_id(0), num_chunks * HEADS * num_slices, tl.num_programs(0), disable_licm=True
    ):
        chunk, head = work // (HEADS * num_slices), work // num_slices % HEADS
        _, _, source, first_segment, end_segment = read_run(chunks_ptr, chunk)
        rows = tl.arange(0, BLOCK_KEY)[:, None]
        columns = work % num_slices * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
        is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
        if VALUE_SIZE % BLOCK_VALUE == 0:  # which the compiler cannot tell
            is_column = tl.full(columns.shape, True, tl.int1)
        places, piece = rows * VALUE_SIZE + columns, first_piece + head
        source_ptr = pool_ptr + find_piece(layout_ptr, source, piece, PAGE_STRIDE, IN_PAGE, size)
        is_held = is_row & is_column & (source != NO_STATE)
        state = tl.load(source_ptr + places, is_held, 0.0, cache_modifier=".cg")
        steering = tl.load(log_rates_ptr + head), tl.load(step_bias_ptr + head), min_step, max_step
        if skip_ptr is not None:
            skip = tl.load(skip_ptr + head)
        query_at, key_at, value_at = find_columns(
            head, DELTA, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE
        )

        for segment in range(first_segment, end_segment, SEGMENT_INTS):
            start, end, target = read_segment(layout_ptr, segment)
            target_at = find_piece(layout_ptr, target, piece, PAGE_STRIDE, IN_PAGE, size)
            if is_alone:
                await_inputs(DEPENDENT)
            for token in tl.range(start, end, num_stages=STAGES):
                row = tl.cast(token, tl.int64)
                row_ptr, results = mixed_ptr + row * channels, head * VALUE_SIZE + columns
                value = _read(row_ptr + value_at + columns, is_column)
                gates = load_gates(gates_ptr + row * GATES_STRIDE + head, DELTA, HEADS)
                # As a pair they are loaded once and shared, and otherwise again by each thread.
                # Sharing waits for the load, so it comes last.
                pairs = rows + tl.where(tl.arange(0, 2) == 0, query_at, key_at)[None, :]
                query, key = _read(row_ptr + pairs, is_row)[:, None, :].split()

                log_decay, strength = open_gates(gates, steering, DELTA)
                state *= tl.exp2(log_decay)
                if DELTA:
                    value -= tl.sum(key * state, 0, keep_dims=True)
                state += key * (strength * value)
                y = tl.sum(query * state, 0, keep_dims=True)
                y = y * KEY_SIZE**-0.5 if DELTA else y + skip * value
                tl.store(out_ptr + row * (HEADS * VALUE_SIZE) + results, y, is_column)
            if target != NO_STATE:
                tl.store(pool_ptr + target_at + places, state, is_row & is_column)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0, cache_modifier=".cg").to(tl.float32)
