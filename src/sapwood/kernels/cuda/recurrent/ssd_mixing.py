"""Makes each block's `reads` and `writes` for Mamba-2, which has nothing to invert."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.recurrent.by_block import MIN_LOG_DECAY, dot
from sapwood.kernels.cuda.recurrent.gates import find_columns, load_gates, open_gates
from sapwood.kernels.cuda.recurrent.tables import BLOCKS, find_runs, read_run


@triton.jit
def ssd_mixing_kernel(
    layout_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    log_rates_ptr: tl.tensor,
    step_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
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
    """For heads that share their keys: (d, -d), `reads` and `writes`, as [tokens, heads, ...]."""
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    num_groups: tl.constexpr = HEADS // BLOCK_HEADS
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
        scores = dot(queries, keys.T)

        for head in tl.range(first_head, first_head + BLOCK_HEADS, disable_licm=True):
            head_ptr = gates_ptr + first * GATES_STRIDE + head
            steering = (
                tl.load(log_rates_ptr + head),
                tl.load(step_bias_ptr + head),
                min_step,
                max_step,
            )
            own_ptrs = head_ptr + tl.minimum(tokens, count - 1) * GATES_STRIDE
            log_decays, strengths = open_gates(load_gates(own_ptrs, DELTA, HEADS), steering, DELTA)
            log_decays = tl.maximum(log_decays, MIN_LOG_DECAY, tl.PropagateNan.ALL)
            log_decays = tl.where(tokens < count, log_decays, 0.0)
            log_decays = log_decays.to(tl.float64 if is_wide else tl.float32)
            sums = tl.cumsum(log_decays, 0)
            # From each column's token to each row's, and from each token to the block's end.
            gaps = (sums[:, None] - sums[None, :]).to(tl.float32)
            between = tl.exp2(tl.where(rows >= columns, gaps, -float("inf")))
            remaining = tl.exp2((tl.min(sums, 0) - sums).to(tl.float32))

            at = first * HEADS + head
            pair, decays = tl.arange(0, 2)[None, :], tl.exp2(sums.to(tl.float32))[:, None]
            decays *= tl.where(pair == 0, 1.0, -1.0)
            tl.store(decays_ptr + at * 2 + (rows * (HEADS * 2) + pair), decays, rows < count)
            places = at * BLOCK + (rows * (HEADS * BLOCK) + columns)
            skips = tl.where(rows == columns, tl.load(skip_ptr + head), 0.0)
            reads = scores * between * strengths[None, :] + skips
            writes = tl.where(rows == columns, (remaining * strengths)[:, None], 0.0)
            tl.store(writes_ptr + places, writes, rows < count)
            tl.store(reads_ptr + places, reads, rows < count)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)
