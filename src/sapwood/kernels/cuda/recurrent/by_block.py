"""A rule on the matrix units, a block of tokens at a time, for long chunks.

A block has queries Q, keys K and values V, a row for each token, and starts from the state S.
With d the decay from the block's start through each token,

    R = V - d K S                    in Mamba-2, just V
    results = d Q S + reads R
    S = d[-1] S + K' writes R

`reads` and `writes` are triangular, and do not depend on S. So a mixing kernel makes them for all
blocks at once, and the scan, which must take a chunk's blocks in order, only multiplies.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both
from sapwood.kernels.cuda.recurrent.gates import find_columns
from sapwood.kernels.cuda.recurrent.pending import find_head, find_tile, load_state, store_state
from sapwood.kernels.cuda.recurrent.tables import (
    LONG_CHUNKS,
    NO_STATE,
    SEGMENT_INTS,
    find_runs,
    read_chunk,
    read_run,
    read_segment,
)

# Nothing outlasts this decay, and a larger one would cost the sums after it their digits.
MIN_LOG_DECAY = tl.constexpr(-60.0)


@triton.jit(do_not_specialize=["first_piece", "first_terms"])
def block_scan_kernel(
    layout_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    reads_ptr: tl.tensor,
    writes_ptr: tl.tensor,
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
    BLOCK: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program holds some columns of one head's matrix.

    Every product is transposed. What depends on the state is then always its left side, which the
    matrix units take from registers, and the right side is loaded ahead.
    """
    num_slices: tl.constexpr = (VALUE_SIZE + BLOCK_VALUE - 1) // BLOCK_VALUE
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    width: tl.constexpr = HEADS * VALUE_SIZE
    TILE: tl.constexpr = (KEY_SIZE, VALUE_SIZE, BLOCK_KEY, BLOCK_VALUE)
    matrices = pool_ptr, first_piece, PAGE_STRIDE, IN_PAGE
    pools = matrices, (terms_ptr, first_terms, TERMS_PAGE_STRIDE, TERMS_IN_PAGE)
    dtype: tl.constexpr = mixed_ptr.dtype.element_ty
    num_chunks, chunks_ptr = find_runs(layout_ptr, LONG_CHUNKS)
    for work in tl.range(
        tl.program_id(0), num_chunks * HEADS * num_slices, tl.num_programs(0), disable_licm=True
    ):
        chunk, head = work // (HEADS * num_slices), work // num_slices % HEADS
        first_token, _, source, first_segment, end_segment = read_run(chunks_ptr, chunk)
        position = read_chunk(chunks_ptr, chunk, starts_ptr)[0]
        first_column = work % num_slices * BLOCK_VALUE
        tokens, dims = tl.arange(0, BLOCK), tl.arange(0, BLOCK_KEY)
        rows, is_dim = tokens[:, None], dims < KEY_SIZE
        _, columns, _, is_column = find_tile(first_column, TILE)
        source_ptrs = find_head(layout_ptr, source, pools, head, TILE)
        state = load_state(
            source_ptrs, source >= 0, position, first_column, 0, dtype, TILE, DEPENDENT
        )[0].T
        query_at, key_at, value_at = find_columns(
            head, DELTA, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE
        )
        identity = tl.where(rows == tokens[None, :], 1.0, 0.0).to(dtype)
        await_inputs_for_both(DEPENDENT)

        for segment in tl.range(first_segment, end_segment, SEGMENT_INTS, disable_licm=True):
            start, end, target = read_segment(layout_ptr, segment)
            for token in tl.range(start, end, BLOCK, num_stages=STAGES):
                first, count = tl.cast(token, tl.int64), end - token
                is_row, at = rows < count, first * HEADS + head
                block_ptr, vectors = mixed_ptr + first * channels, rows * channels + dims[None, :]
                queries = tl.load(block_ptr + query_at + vectors, is_row & is_dim, 0.0)
                keys = tl.load(block_ptr + key_at + vectors, is_row & is_dim, 0.0)
                value_ptrs = block_ptr + value_at + (rows * channels + columns)
                values = tl.load(value_ptrs, is_row & is_column, 0.0).T
                squares = rows * (HEADS * BLOCK) + tokens[None, :]
                reads = tl.load(reads_ptr + at * BLOCK + squares, is_row, 0.0)
                writes = tl.load(writes_ptr + at * BLOCK + squares, is_row, 0.0)
                pairs = rows * (HEADS * 2) + tl.arange(0, 2)[None, :]
                query_decays, key_decays = tl.load(decays_ptr + at * 2 + pairs, is_row, 0.0).split()
                last = tl.minimum(count, BLOCK) - 1
                decay = -tl.load(decays_ptr + (at + last * HEADS) * 2 + 1)

                rounded = state.to(dtype)
                y = dot(rounded, queries.T) * query_decays[None, :]
                if DELTA:
                    # Only what a product takes is loaded ahead into shared memory.
                    corrections = dot(rounded, keys.T) * key_decays[None, :]
                    values = dot(values, identity, corrections).to(dtype)
                y = dot(values, reads.T, y)
                out_ptrs = out_ptr + (first * width + head * VALUE_SIZE) + (rows * width + columns)
                tl.store(out_ptrs, y.T, is_row & is_column)
                state = dot(dot(values, writes.T).to(dtype), keys, state * decay)
            if target != NO_STATE:
                target_ptrs = find_head(layout_ptr, target, pools, head, TILE)
                store_state(state.T, target_ptrs, position + end - first_token, first_column, TILE)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor | None = None) -> tl.tensor:
    return tl.dot(left, right, sums, input_precision="ieee")
