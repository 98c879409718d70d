"""Joins the parts that several tiles gave a token, by log-sum-exp."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import Launcher, await_inputs
from sapwood.kernels.cuda.paged.job import LOG2_E, MIN_KEPT_SIZE, NO_SCORE, WEIGHT_COPIES, AttendJob
from sapwood.kernels.cuda.paged.records import FIRST_PART, HEADER_INTS, NUM_PARTS, TOKEN_INTS
from sapwood.kernels.cuda.shapes import attention as shapes


def merge(launch: Launcher, job: AttendJob) -> None:
    num_tokens, num_heads, size = job.out.shape
    block_parts, block_heads, block_size, num_warps = shapes.merge_shape(num_tokens, size)
    launch(
        merge_kernel,
        (num_tokens, -(-num_heads // block_heads), -(-size // block_size)),
        *(job.layout, *job.parts, job.out, job.sinks, job.gates, *job.gate_strides),
        *(job.out.stride(0), num_heads, size, block_parts, block_heads, block_size),
        num_warps=num_warps,
    )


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
    """Takes some heads of one token. Padding has no parts, and is left as it is."""
    policy: tl.constexpr = "evict_first" if SIZE >= MIN_KEPT_SIZE else ""
    token = tl.program_id(0)
    token_ptr = layout_ptr + HEADER_INTS + token * TOKEN_INTS
    first_part = tl.load(token_ptr + FIRST_PART).to(tl.int64)
    num_parts = tl.load(token_ptr + NUM_PARTS)
    if (num_parts > 1) | (token == 0):
        await_inputs(DEPENDENT)
    if num_parts > 1:
        parts = tl.arange(0, BLOCK_PARTS)[None, :, None]
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
        dims = tl.program_id(2) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, None, :]
        inside = (heads < NUM_HEADS) & (dims < SIZE)
        # Few weights are loaded in the shape of the sums, and so need no shared memory.
        copies = dims % WEIGHT_COPIES if BLOCK_PARTS <= 16 else tl.zeros((1, 1, 1), tl.int32)
        sums = tl.zeros(inside.shape, tl.float32)
        totals = tl.zeros((heads + copies).shape, tl.float32)
        peaks = totals + NO_SCORE
        if sinks_ptr is not None:
            peaks = tl.load(sinks_ptr + heads + 0 * copies, heads < NUM_HEADS, 0.0) * LOG2_E
            totals += 1.0
        if gates_ptr is not None:
            gates_at = token.to(tl.int64) * GATES_TOKEN_STRIDE + heads * GATES_HEAD_STRIDE
            gates = tl.load(gates_ptr + (gates_at + dims), inside, 0.0)
        for first in range(0, num_parts, BLOCK_PARTS):
            rows = (first_part + first + parts) * NUM_HEADS + heads
            is_part = (first + parts < num_parts) & (heads < NUM_HEADS)
            weight_ptrs = part_weights_ptr + rows * WEIGHT_COPIES + copies
            log_weights = tl.load(weight_ptrs, is_part, -float("inf"))
            part_ptrs = parts_ptr + rows * SIZE + dims
            mixed = tl.load(part_ptrs, is_part & inside, 0.0, eviction_policy=policy)
            new_peaks = tl.maximum(peaks, tl.max(log_weights, 1, keep_dims=True))
            weights, decay = tl.exp2(log_weights - new_peaks), tl.exp2(peaks - new_peaks)
            sums = sums * decay + tl.sum(weights * mixed, 1, keep_dims=True)
            peaks, totals = new_peaks, totals * decay + tl.sum(weights, 1, keep_dims=True)
        if gates_ptr is not None:
            sums *= tl.sigmoid(gates.to(tl.float32))
        places = token.to(tl.int64) * OUT_STRIDE + heads * SIZE + dims
        tl.store(out_ptr + places, sums / tl.maximum(totals, 1e-30), inside)
