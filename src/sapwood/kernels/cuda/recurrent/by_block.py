"""A rule on the matrix units, a block of tokens at a time, for long chunks.

A block has queries Q, keys K and values V, a row for each token, and starts from the state S.
With d the decay from the block's start through each token,

    R = V - d K S                    in Mamba-2, just V
    results = d Q S + reads R
    S = d[-1] S + K' writes R

`reads` and `writes` are triangular, and do not depend on S. So one kernel makes them for all
blocks at once, and the scan, which must take a chunk's blocks in order, only multiplies.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both
from sapwood.kernels.cuda.recurrent.gates import find_columns, load_gates, open_gates
from sapwood.kernels.cuda.recurrent.pending import find_head, find_tile, load_state, store_state
from sapwood.kernels.cuda.recurrent.tables import (
    BLOCKS,
    LONG_CHUNKS,
    NO_STATE,
    SEGMENT_INTS,
    find_runs,
    read_chunk,
    read_run,
    read_segment,
)

# Nothing outlasts this decay, and a larger one would cost the sums after it their digits.
_MIN_LOG_DECAY = tl.constexpr(-60.0)


@triton.jit
def block_mixing_kernel(
    layout_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    log_rates_ptr: tl.tensor,
    step_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor | None,
    min_step: tl.tensor,
    max_step: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    decays_ptr: tl.tensor,
    reads_ptr: tl.tensor,
    writes_ptr: tl.tensor,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For heads that share their keys, writes (d, -d), `reads` and `writes`: [tokens, heads, ...].

    The first d and `reads` make results, so they include the queries' scale.
    """
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    num_groups: tl.constexpr = HEADS // BLOCK_HEADS
    scale: tl.constexpr = KEY_SIZE**-0.5 if DELTA else 1.0
    is_wide: tl.constexpr = mixed_ptr.dtype.element_ty == tl.float32
    num_blocks, blocks_ptr = find_runs(layout_ptr, BLOCKS)
    for work in tl.range(
        tl.program_id(0), num_blocks * num_groups, tl.num_programs(0), disable_licm=True
    ):
        start, stop, _, _, _ = read_run(blocks_ptr, work // num_groups)
        first_head, first, count = work % num_groups * BLOCK_HEADS, start.to(tl.int64), stop - start
        tokens, dims = tl.arange(0, BLOCK), tl.arange(0, BLOCK_KEY)[None, :]
        rows, columns = tokens[:, None], tokens[None, :]
        query_at, key_at, _ = find_columns(
            first_head, DELTA, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE
        )
        pointers = mixed_ptr + first * channels + (rows * channels + dims)
        await_inputs(DEPENDENT)
        keys = tl.load(pointers + key_at, (rows < count) & (dims < KEY_SIZE), 0.0)
        queries = tl.load(pointers + query_at, (rows < count) & (dims < KEY_SIZE), 0.0)
        scores = _dot(queries, keys.T)
        if DELTA:
            overlaps = _dot(keys, keys.T)

        for head in tl.range(first_head, first_head + BLOCK_HEADS, disable_licm=True):
            head_ptr = gates_ptr + first * GATES_STRIDE + head
            steering = (
                tl.load(log_rates_ptr + head),
                tl.load(step_bias_ptr + head),
                min_step,
                max_step,
            )
            own_ptrs = head_ptr + tl.minimum(tokens, count - 1) * GATES_STRIDE
            neighbour_ptrs = head_ptr + tl.minimum(tokens ^ 1, count - 1) * GATES_STRIDE
            log_decays, strengths = open_gates(load_gates(own_ptrs, DELTA, HEADS), steering, DELTA)
            neighbours = open_gates(load_gates(neighbour_ptrs, DELTA, HEADS), steering, DELTA)[1]
            log_decays = tl.maximum(log_decays, _MIN_LOG_DECAY, tl.PropagateNan.ALL)
            log_decays = tl.where(tokens < count, log_decays, 0.0)
            log_decays = log_decays.to(tl.float64 if is_wide else tl.float32)
            sums = tl.cumsum(log_decays, 0)
            # From each column's token to each row's, and from each token to the block's end.
            gaps = (sums[:, None] - sums[None, :]).to(tl.float32)
            between = tl.exp2(tl.where(rows >= columns, gaps, -float("inf")))
            remaining = tl.exp2((tl.min(sums, 0) - sums).to(tl.float32))

            at = first * HEADS + head
            pair, decays = tl.arange(0, 2)[None, :], tl.exp2(sums.to(tl.float32))[:, None]
            decays *= tl.where(pair == 0, scale, -1.0)
            tl.store(decays_ptr + at * 2 + (rows * (HEADS * 2) + pair), decays, rows < count)
            places = at * BLOCK + (rows * (HEADS * BLOCK) + columns)
            if DELTA:
                # Keys have a length of 1, so no entry of these factors is above 1. Then float16
                # holds them as well as the matrix units' tf32 would, at twice its speed.
                dtype: tl.constexpr = tl.float32 if is_wide else tl.float16
                seen = (scores * between).to(dtype)
                inverse = _invert(strengths, neighbours, -overlaps * between, dtype)
                reads, writes = _dot(seen, inverse) * scale, inverse * remaining[:, None]
            else:
                skips = tl.where(rows == columns, tl.load(skip_ptr + head), 0.0)
                reads = scores * between * strengths[None, :] + skips
                writes = tl.where(rows == columns, (remaining * strengths)[:, None], 0.0)
            tl.store(writes_ptr + places, writes, rows < count)
            tl.store(reads_ptr + places, reads, rows < count)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@triton.jit
def _invert(
    strengths: tl.tensor, neighbours: tl.tensor, lower: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Inverts diag(1 / `strengths`) - `lower`, of which only what is below the diagonal counts.

    It substitutes in squares along the diagonal, which double in size. The first are of a token and
    its neighbour, whose strength is given too. A series in powers of `lower` would take as many
    products, and on similar keys its terms are huge.
    """
    size: tl.constexpr = lower.shape[0]
    rows, columns = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    corners = tl.where(rows ^ 1 == columns, lower * neighbours[:, None], 0.0)
    inverse = (strengths[:, None] * tl.where(rows == columns, 1.0, corners)).to(dtype)
    lower = lower.to(dtype)
    for level in tl.static_range(1, _log2(size)):
        is_corner = tl.where((rows >> level) ^ 1 == columns >> level, 1.0, 0.0).to(dtype)
        inverse += _dot(_dot(inverse, lower).to(dtype) * is_corner, inverse).to(dtype)
    return inverse


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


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
                y = _dot(rounded, queries.T) * query_decays[None, :]
                if DELTA:
                    # Only what a product takes is loaded ahead into shared memory.
                    corrections = _dot(rounded, keys.T) * key_decays[None, :]
                    values = _dot(values, identity, corrections).to(dtype)
                y = _dot(values, reads.T, y)
                out_ptrs = out_ptr + (first * width + head * VALUE_SIZE) + (rows * width + columns)
                tl.store(out_ptrs, y.T, is_row & is_column)
                state = _dot(_dot(values, writes.T).to(dtype), keys, state * decay)
            if target != NO_STATE:
                target_ptrs = find_head(layout_ptr, target, pools, head, TILE)
                store_state(state.T, target_ptrs, position + end - first_token, first_column, TILE)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor | None = None) -> tl.tensor:
    return tl.dot(left, right, sums, input_precision="ieee")
