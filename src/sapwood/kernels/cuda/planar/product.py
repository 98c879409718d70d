"""The product with a planar matrix, for any number of rows: alone or by expert, on any card."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.experts import locate_block
from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.planar.tiles import (
    BLOCK_IN,
    activate_tile,
    in_own_order,
    load_order,
    load_words,
    member_planes,
    prefetch_blocks,
    tile_rows,
    widen_tile,
)
from sapwood.kernels.cuda.products import outputs_of, place_of


@triton.jit(do_not_specialize=["num_rows"])
def planar_product_kernel(
    x_ptr: tl.tensor,
    planes: tl.tuple,
    factors_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    HALVES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is tiles x splits. A split sums some blocks, into a copy of the outputs of its own.

    With `lists`, rows are an expert's pairs, and `num_rows` is the room in one list. Without, it
    asks for PREFETCH blocks before its inputs are ready. With HALVES, a tile that is at most half
    full does half the arithmetic.
    """
    out_width: tl.constexpr = M.num_rows // (1 + GATED)
    num_out_blocks: tl.constexpr = (M.num_rows + BLOCK_OUT - 1) // BLOCK_OUT
    num_blocks: tl.constexpr = (M.in_width + BLOCK_IN - 1) // BLOCK_IN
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
    planes = member_planes(planes, member, M)
    if factors_ptr is not None:
        factors_ptr += member * M.num_rows
    if bias_ptr is not None:
        bias_ptr += member * BIAS_STRIDE
    out_ptr += tl.program_id(1).to(tl.int64) * num_rows * OUT_STRIDE
    first_block = tl.program_id(1) * num_blocks // NUM_SPLITS
    end_block = (tl.program_id(1) + 1) * num_blocks // NUM_SPLITS
    if PREFETCH:
        blocks = tl.minimum(first_block + tl.arange(0, PREFETCH)[:, None], end_block - 1)
        weight_rows = tile_rows(
            out_block, tl.arange(0, BLOCK_OUT)[None, :], BLOCK_OUT, out_width, GATED
        )
        prefetch_blocks(planes, blocks, weight_rows, M, DEPENDENT)
    if lists_ptr is None:
        await_inputs(DEPENDENT)

    tile = first_row, end_row, out_block, first_block, end_block
    for halving in tl.static_range(2 if HALVES else 1):
        if not HALVES or (end_row - first_row <= BLOCK_ROWS // 2) == halving:
            _multiply_tile(
                tile,
                (x_ptr, planes, out_ptr),
                factors_ptr,
                bias_ptr,
                residual_ptr,
                lists_ptr,
                WIDEN,
                M,
                OUT_STRIDE,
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
    factors_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first_row, end_row, out_block, first_block, end_block = tile
    x_ptr, planes, out_ptr = pointers
    out_width: tl.constexpr = M.num_rows // (1 + GATED)
    # Flat until it is loaded, or a tall tile's pointers would all pass through shared memory.
    rows, columns = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_IN)[None, :]
    is_row = rows[:, None] < end_row
    if lists_ptr is not None:
        rows = tl.load(lists_ptr + rows, rows < end_row, 0)
    rows = rows[:, None]
    x_ptrs = x_ptr + (rows // PAIRS_PER_ROW).to(tl.int64) * M.in_width + columns
    loaded_rows = tile_rows(
        out_block, load_order(BLOCK_OUT, NUM_WARPS), BLOCK_OUT, out_width, GATED
    )
    weight_rows = tile_rows(out_block, tl.arange(0, BLOCK_OUT), BLOCK_OUT, out_width, GATED)
    if factors_ptr is not None:  # now, so that the end waits for no memory
        factors = tl.load(factors_ptr + weight_rows)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + weight_rows, tl.program_id(1) == 0, 0.0)
    is_ragged: tl.constexpr = M.in_width // BLOCK_IN * BLOCK_IN < M.in_width
    y = tl.zeros((BLOCK_OUT, BLOCK_ROWS), tl.float32)
    tl.assume(first_block < end_block)  # or the assembler makes each product wait for the last
    for block in tl.range(first_block, end_block, num_stages=STAGES):
        inside = columns < M.in_width - (block * BLOCK_IN if is_ragged else 0)
        x = tl.load(x_ptrs + block * BLOCK_IN, is_row & inside, 0.0)
        weights = widen_tile(load_words(planes, block, loaded_rows, M), block, WIDEN, M, x.dtype)
        y = tl.dot(in_own_order(weights, NUM_WARPS), x.T, y, input_precision="ieee")

    if factors_ptr is not None:
        y *= factors[:, None]
    if bias_ptr is not None:
        y += bias.to(tl.float32)[:, None]
    y = activate_tile(y, GATED, ACTIVATION)
    outputs = outputs_of(out_block, GATED, BLOCK_OUT)
    places, is_output = rows.to(tl.int64) * OUT_STRIDE + outputs, is_row & (outputs < out_width)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + places, is_output).to(tl.float32)
    tl.store(out_ptr + places, y, is_output)
