"""The product with 4-bit floats, for any number of rows: alone or by expert.

Even one row goes to the matrix units. Widening then costs two instructions for each weight, where
float32 arithmetic would take more than memory leaves time for.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.experts import locate_block
from sapwood.kernels.cuda.fp4_tiles import (
    BLOCK_IN,
    activate_tile,
    load_block,
    load_order,
    tile_rows,
    widen_block,
)
from sapwood.kernels.cuda.launch import await_inputs, prefetch
from sapwood.kernels.cuda.products import outputs_of, place_of


@triton.jit(do_not_specialize=["num_rows"])
def fp4_product_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPLIT_BLOCKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    HALVES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is tiles x splits. A split sums SPLIT_BLOCKS, into a copy of the outputs of its own.

    With `lists`, rows are an expert's pairs, and `num_rows` is the room in one list. Without, it
    asks for PREFETCH blocks before its inputs are ready. With HALVES, a tile that is at most half
    full does half the arithmetic.
    """
    num_weight_rows: tl.constexpr = 2 * OUT_WIDTH if GATED else OUT_WIDTH
    num_out_blocks: tl.constexpr = (num_weight_rows + BLOCK_OUT - 1) // BLOCK_OUT
    num_blocks: tl.constexpr = (IN_WIDTH + BLOCK_IN - 1) // BLOCK_IN
    row_block, out_block = tl.program_id(0) // num_out_blocks, tl.program_id(0) % num_out_blocks
    if lists_ptr is not None:
        await_inputs(DEPENDENT)
        member, before = locate_block(counts_ptr, row_block, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_ROWS)
        if member >= NUM_EXPERTS:
            return
        first_row, end_row = (row_block - tl.sum(before)) * BLOCK_ROWS, tl.load(counts_ptr + member)
        lists_ptr += member * num_rows
    else:
        row_block, out_block = place_of(
            tl.program_id(0), tl.cdiv(num_rows, BLOCK_ROWS), num_out_blocks, 16
        )
        member, first_row, end_row = tl.program_id(0) * 0, row_block * BLOCK_ROWS, num_rows
    stack_rows = member.to(tl.int64) * num_weight_rows
    values_ptr += stack_rows * (num_blocks * 16)
    scales_ptr += stack_rows * (num_blocks * 32 // GROUP)
    factors_ptr += stack_rows
    if bias_ptr is not None:
        bias_ptr += stack_rows
    out_ptr += tl.program_id(1).to(tl.int64) * num_rows * OUT_WIDTH
    first_block = tl.program_id(1) * SPLIT_BLOCKS
    end_block = tl.minimum(first_block + SPLIT_BLOCKS, num_blocks)
    if PREFETCH:
        blocks = tl.minimum(first_block + tl.arange(0, PREFETCH)[:, None], end_block - 1)
        weight_rows = tile_rows(
            out_block, tl.arange(0, BLOCK_OUT)[None, :], BLOCK_OUT, OUT_WIDTH, GATED
        )
        prefetch(values_ptr + (blocks * num_weight_rows + weight_rows) * 16, DEPENDENT)
        prefetch(scales_ptr + blocks * (32 // GROUP * num_weight_rows) + weight_rows, DEPENDENT)
    if lists_ptr is None:
        await_inputs(DEPENDENT)

    tile = first_row, end_row, out_block, first_block, end_block
    pointers = x_ptr, values_ptr, scales_ptr, factors_ptr, out_ptr
    for halving in tl.static_range(2 if HALVES else 1):
        if not HALVES or (end_row - first_row <= BLOCK_ROWS // 2) == halving:
            _multiply_tile(
                tile,
                pointers,
                bias_ptr,
                residual_ptr,
                lists_ptr,
                OUT_WIDTH,
                IN_WIDTH,
                GROUP,
                PAIRS_PER_ROW,
                GATED,
                ACTIVATION,
                BLOCK_ROWS >> halving,
                BLOCK_OUT,
                NUM_WARPS,
                STAGES,
            )


@triton.jit
def _multiply_tile(
    tile: tl.tuple,
    pointers: tl.tuple,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first_row, end_row, out_block, first_block, end_block = tile
    x_ptr, values_ptr, scales_ptr, factors_ptr, out_ptr = pointers
    num_weight_rows: tl.constexpr = 2 * OUT_WIDTH if GATED else OUT_WIDTH
    # Flat until it is loaded, or a tall tile's pointers would all pass through shared memory.
    rows, columns = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_IN)[None, :]
    is_row = rows[:, None] < end_row
    if lists_ptr is not None:
        rows = tl.load(lists_ptr + rows, rows < end_row, 0)
    rows = rows[:, None]
    x_ptrs = x_ptr + (rows // PAIRS_PER_ROW).to(tl.int64) * IN_WIDTH + columns
    loaded_rows = tile_rows(
        out_block, load_order(BLOCK_OUT, NUM_WARPS), BLOCK_OUT, OUT_WIDTH, GATED
    )
    weight_rows = tile_rows(out_block, tl.arange(0, BLOCK_OUT), BLOCK_OUT, OUT_WIDTH, GATED)
    factors = tl.load(factors_ptr + weight_rows)  # now, so that the end waits for no memory
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + weight_rows, tl.program_id(1) == 0, 0.0)
    is_ragged: tl.constexpr = IN_WIDTH // BLOCK_IN * BLOCK_IN < IN_WIDTH
    y = tl.zeros((BLOCK_OUT, BLOCK_ROWS), tl.float32)
    for block in tl.range(first_block, end_block, num_stages=STAGES):
        inside = columns < IN_WIDTH - (block * BLOCK_IN if is_ragged else 0)
        x = tl.load(x_ptrs + block * BLOCK_IN, is_row & inside, 0.0)
        packed = load_block(
            values_ptr, scales_ptr, block, loaded_rows, num_weight_rows, GROUP, False
        )
        y = tl.dot(widen_block(packed, NUM_WARPS, x.dtype), x.T, y, input_precision="ieee")

    y *= factors[:, None]
    if bias_ptr is not None:
        y += bias.to(tl.float32)[:, None]
    y = activate_tile(y, GATED, ACTIVATION)
    outputs = outputs_of(out_block, GATED, BLOCK_OUT)
    places, is_output = rows.to(tl.int64) * OUT_WIDTH + outputs, is_row & (outputs < OUT_WIDTH)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + places, is_output).to(tl.float32)
    tl.store(out_ptr + places, y, is_output)
