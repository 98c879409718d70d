"""Products with few rows, which are bound by reading the weights, fused with their neighbours.

Both kernels start fetching weights before their input exists, so that memory stays busy from one
kernel to the next. In a gated product a program takes the same rows of both halves of the weights.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, prefetch
from sapwood.kernels.cuda.pointwise import silu_times


@triton.jit
def vector_product_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    norm_ptr,
    residual_ptr,
    out_ptr,
    eps,
    out_width,
    IN_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """One row. The norm's scale is a scalar, so it is applied to the sums."""
    weight_rows = _weight_rows(tl.program_id(0), out_width, GATED, BLOCK_OUT)
    weight_ptrs = weight_ptr + weight_rows[:, None].to(tl.int64) * IN_WIDTH
    sums = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    squares = tl.zeros((1, BLOCK_IN), tl.float32)
    for start in tl.static_range(0, IN_WIDTH, BLOCK_IN):
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        inside = columns < IN_WIDTH
        weights = tl.load(weight_ptrs + columns, inside, 0.0, eviction_policy="evict_first")
        if norm_ptr is not None:
            norm_weight = tl.load(norm_ptr + columns, inside, 0.0)
        if start == 0:
            await_inputs(DEPENDENT)
        x = tl.load(x_ptr + columns, inside, 0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += x * x
            x *= norm_weight.to(tl.float32)
        sums += weights.to(tl.float32) * x
    y = tl.sum(sums, 1)[None, :]
    if norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares) / IN_WIDTH + eps)
    rows = tl.zeros((1,), tl.int32)
    _finish(y, rows, 1, tl.program_id(0), bias_ptr, residual_ptr, out_ptr, out_width, GATED)


@triton.jit(do_not_specialize=["num_rows"])
def matrix_product_kernel(
    x_blocks,
    weight_blocks,
    x_ptr,
    weight_ptr,
    bias_ptr,
    residual_ptr,
    out_ptr,
    num_rows,
    out_width,
    in_width,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    PREFETCH: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """`in_width` is a multiple of BLOCK_IN. Programs that share weights are neighbours."""
    num_row_blocks = tl.cdiv(num_rows, BLOCK_ROWS)
    out_block = tl.program_id(0) // num_row_blocks
    rows = tl.program_id(0) % num_row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    weight_rows = _weight_rows(out_block, out_width, GATED, BLOCK_OUT)
    weight_ptrs = weight_ptr + weight_rows[:, None].to(tl.int64) * in_width
    if PREFETCH:
        lines = tl.minimum(tl.arange(0, PREFETCH // 64) * 64, in_width - 1)
        prefetch(weight_ptrs + lines[None, :], DEPENDENT)
    await_inputs(DEPENDENT)

    columns = tl.arange(0, BLOCK_IN)[None, :]
    weight_ptrs += columns
    x_ptrs = x_ptr + rows[:, None].to(tl.int64) * in_width + columns
    # The matrix units want 64 rows on the left, so with fewer the weights go there.
    swapped: tl.constexpr = BLOCK_ROWS < 64
    y = tl.zeros((BLOCK_OUT, BLOCK_ROWS) if swapped else (BLOCK_ROWS, BLOCK_OUT), tl.float32)
    for start in range(0, in_width, BLOCK_IN):
        if x_blocks is None:
            weights = tl.load(weight_ptrs + start)
            x = tl.load(x_ptrs + start, rows[:, None] < num_rows, 0.0)
        else:
            first = out_block * (BLOCK_OUT // 2 if GATED else BLOCK_OUT)
            weights = weight_blocks.load([0, first, start]).reshape(BLOCK_OUT, BLOCK_IN)
            x = x_blocks.load([tl.program_id(0) % num_row_blocks * BLOCK_ROWS, start])
        y = tl.dot(weights, x.T, y) if swapped else tl.dot(x, weights.T, y)
    if swapped:
        y = y.T
    _finish(y, rows, num_rows, out_block, bias_ptr, residual_ptr, out_ptr, out_width, GATED)


@triton.jit
def _weight_rows(out_block, out_width, GATED: tl.constexpr, BLOCK_OUT: tl.constexpr):
    """Rows past the end repeat the last one, which saves a mask on every load."""
    indices = tl.arange(0, BLOCK_OUT)
    share: tl.constexpr = BLOCK_OUT // 2 if GATED else BLOCK_OUT
    rows = tl.minimum(out_block * share + indices % share, out_width - 1)
    return rows + indices // share * out_width


@triton.jit
def _finish(
    y, rows, num_rows, out_block, bias_ptr, residual_ptr, out_ptr, out_width, GATED: tl.constexpr
):
    """Adds the bias, gates, adds the residual and stores. `y` is [rows, weight rows]."""
    if bias_ptr is not None:
        weight_rows = _weight_rows(out_block, out_width, GATED, y.shape[1])
        y += tl.load(bias_ptr + weight_rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1).split()
        y = silu_times(gate, up)
    columns = out_block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    places = rows[:, None].to(tl.int64) * out_width + columns
    inside = (rows[:, None] < num_rows) & (columns < out_width)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + places, inside).to(tl.float32)
    tl.store(out_ptr + places, y, inside)
