"""The product that takes any matrix on any card: plain or quantised, alone, by head or by expert.

The weights go on the matrix units' left, where they may come from registers, just widened.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.experts import listed_pairs, locate_block
from sapwood.kernels.cuda.launch import Launcher, await_inputs
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.packing import PackedQuantized
from sapwood.kernels.cuda.pointwise import finish_product
from sapwood.kernels.cuda.products import (
    activate_product,
    add_to_product,
    outputs_of,
    place_of,
    weight_rows_of,
)
from sapwood.kernels.cuda.rounding import load_values, scale_places, widen
from sapwood.kernels.cuda.shapes import products as shapes


def multiply_tiled(
    launch: Launcher,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor | PackedQuantized,
    ending: Ending,
    out: Tensor,
    invariant: bool,
    lists: Lists | None = None,
) -> Tensor:
    """`x` and `out` have a dimension of heads if `weight` is a stack without `lists`."""
    card, (num_weight_rows, in_width) = launch.card, weight.shape[-2:]
    values, scales, group, has_zeros, is_dealt = (
        (weight.values, weight.scales, weight.group, weight.has_zeros, weight.is_dealt)
        if isinstance(weight, PackedQuantized)
        else (weight, None, 0, False, False)
    )
    num_experts, num_rows = lists.pairs.shape if lists else (0, len(x))
    rows = next_power_of_2(num_rows)
    if lists:  # room for twice an expert's usual pairs, so that few experts are read twice
        rows = int(2 * lists.usual_length)
    shape = shapes.tiled_shape(card, rows, group, x.itemsize, values.dtype != x.dtype)
    block_rows = shape.block_rows
    num_row_blocks = lists.max_blocks(block_rows) if lists else cdiv(num_rows, block_rows)
    num_out_blocks = cdiv(num_weight_rows, shape.block_out)
    split_width = cdiv(in_width, shape.block_in) * shape.block_in
    if len(weight.shape) == 2 and not invariant:
        num_tiles = cdiv(rows, shape.block_rows) * num_out_blocks
        split_width = shapes.split_width(card, num_tiles, in_width, shape)
    sums, now, num_splits = out, ending, cdiv(in_width, split_width)
    if num_splits > 1:
        sums = out.new_empty(num_splits * num_rows, num_weight_rows, dtype=torch.float32)
        now = Ending()
    num_heads = x.shape[1] if x.ndim == 3 else 1
    launch(
        tiled_product_kernel,
        (num_row_blocks * num_out_blocks, num_heads, num_splits),
        *(x, x_scales, values, scales, now.bias, now.residual, *(lists or (None, None))[:2], sums),
        *(num_rows, *_strides(x), *_strides(sums), sums.shape[-1], in_width, group),
        *(has_zeros, is_dealt, num_experts, len(out) // len(x), now.gated, now.activation),
        *(next_power_of_2(num_experts), *shape[:3], split_width, shape.num_stages),
        num_warps=shape.num_warps,
        enable_fp_fusion=not invariant,
    )
    return finish_product(launch, sums, ending, out) if num_splits > 1 else out


def _strides(x: Tensor) -> tuple[int, int]:
    """Between tokens, and between any heads."""
    return x.stride(0), x.stride(1) if x.ndim == 3 else 0


@triton.jit(do_not_specialize=["num_rows"])
def tiled_product_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor | None,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUT_HEAD_STRIDE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    DEALT: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    SPLIT_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is tiles x heads x splits. With `x_scales`, the inputs were rounded to 8 bits.

    Each split sums SPLIT_WIDTH inputs, into a copy of the outputs of its own. With `lists`, rows
    are an expert's pairs, and `num_rows` is the room in one list.
    """
    num_weight_rows: tl.constexpr = 2 * OUT_WIDTH if GATED else OUT_WIDTH
    num_out_blocks: tl.constexpr = (num_weight_rows + BLOCK_OUT - 1) // BLOCK_OUT
    await_inputs(DEPENDENT)
    if lists_ptr is None:
        place = place_of(tl.program_id(0), tl.cdiv(num_rows, BLOCK_ROWS), num_out_blocks, 16)
        member, out_block = tl.program_id(1), place[1]
        rows = place[0] * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None].to(tl.int64)
        is_row = rows < num_rows
        x_ptr += member * X_HEAD_STRIDE
        out_ptr += member * OUT_HEAD_STRIDE + tl.program_id(2).to(tl.int64) * num_rows * OUT_STRIDE
    else:
        row_block, out_block = tl.program_id(0) // num_out_blocks, tl.program_id(0) % num_out_blocks
        member, before = locate_block(counts_ptr, row_block, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_ROWS)
        if member >= NUM_EXPERTS:
            return
        index = row_block - tl.sum(before)
        rows, is_row = listed_pairs(counts_ptr, lists_ptr, num_rows, member, index, BLOCK_ROWS)
    weight_rows = weight_rows_of(out_block, OUT_WIDTH, GATED, BLOCK_OUT)
    stack_rows = member.to(tl.int64) * num_weight_rows + weight_rows[:, None]
    x_rows, columns = rows // PAIRS_PER_ROW, tl.arange(0, BLOCK_IN)[None, :]
    x_ptrs = x_ptr + x_rows * X_STRIDE + columns
    sums_bytes: tl.constexpr = x_ptr.dtype.element_ty == tl.int8 and GROUP == 0
    y = tl.zeros((BLOCK_OUT, BLOCK_ROWS), tl.int32 if sums_bytes else tl.float32)

    first = tl.program_id(2) * SPLIT_WIDTH
    end_block = tl.cdiv(tl.minimum(first + SPLIT_WIDTH, IN_WIDTH), BLOCK_IN)
    for block in tl.range(first // BLOCK_IN, end_block, num_stages=STAGES):
        start = block * BLOCK_IN
        x_width: tl.constexpr = IN_WIDTH if x_scales_ptr is None else X_STRIDE
        inside = columns < x_width - (start if x_width % BLOCK_IN else 0)
        x = tl.load(x_ptrs + start, is_row & inside, 0.0)
        groups = scale_places(stack_rows, start, IN_WIDTH, GROUP)
        if scales_ptr is None:
            weights = tl.load(values_ptr + stack_rows * IN_WIDTH + start + columns, inside, 0.0)
        else:
            weights = load_values(values_ptr, stack_rows, start, IN_WIDTH, BLOCK_IN, "")
            if x_scales_ptr is None:
                weights = widen(weights, scales_ptr, groups, ZEROS, DEALT).to(x.dtype)
        if x_scales_ptr is not None and GROUP:
            x_groups = scale_places(x_rows, start, IN_WIDTH, GROUP)
            products = tl.dot(weights, x.T).to(tl.float32) * tl.load(scales_ptr + groups)
            y = tl.fma(products, tl.load(x_scales_ptr + x_groups, is_row, 0.0).T, y)
        else:
            y = tl.dot(weights, x.T, y, input_precision="ieee", out_dtype=y.dtype)
    if x_scales_ptr is not None and not GROUP:
        y = y.to(tl.float32) * tl.load(scales_ptr + stack_rows)
        y *= tl.load(x_scales_ptr + x_rows, is_row, 0.0).T

    y = activate_product(y.T, bias_ptr, member * num_weight_rows + weight_rows, GATED, ACTIVATION)
    outputs = outputs_of(out_block, GATED, BLOCK_OUT)
    places, is_output = rows * OUT_STRIDE + outputs, is_row & (outputs < OUT_WIDTH)
    if residual_ptr is not None:
        y = add_to_product(y, tl.load(residual_ptr + places, is_output))
    tl.store(out_ptr + places, y, is_output)
