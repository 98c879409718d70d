"""The product with 4-bit floats, for any number of rows: alone, by expert or pair by pair.

Even one row goes to the matrix units. Widening then costs two instructions for each weight, where
float32 arithmetic would take more than memory leaves time for.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda import fp4_packing
from sapwood.kernels.cuda.experts import locate_block
from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both, prefetch
from sapwood.kernels.cuda.pointwise import activate, activate_gate
from sapwood.kernels.cuda.products import outputs_of, place_of

BLOCK_IN = tl.constexpr(fp4_packing.BLOCK)
# In both halves of a word. Under the first, a number is a bfloat16 that is 2^126 times too small.
_NUMBER = tl.constexpr(0x81C081C0 - (1 << 32))
_SIGN = tl.constexpr(0x80008000 - (1 << 32))
_SCALE_BIAS = tl.constexpr((127 + 126 - 31 << 7) * 0x00010001)


@triton.jit(do_not_specialize=["num_rows"])
def fp4_product_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    chosen_ptr: tl.tensor | None,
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

    With `lists`, rows are an expert's pairs, and `num_rows` is the room in one list. With `chosen`,
    a tile has one of `num_rows` pairs. It asks for PREFETCH blocks before its inputs are ready, for
    which the kernel ahead must have waited for the choices. With HALVES, a tile that is at most
    half full does half the arithmetic.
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
    elif chosen_ptr is not None:
        if PREFETCH == 0:
            await_inputs_for_both(DEPENDENT)
        # Past L1, which only a wait makes current.
        member = tl.load(chosen_ptr + row_block, cache_modifier=".cg")
        first_row, end_row = row_block, row_block + 1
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
        weight_rows = _weight_rows(out_block, tl.arange(0, BLOCK_OUT)[None, :], OUT_WIDTH, GATED)
        prefetch(values_ptr + (blocks * num_weight_rows + weight_rows) * 16, DEPENDENT)
        prefetch(scales_ptr + blocks * (32 // GROUP * num_weight_rows) + weight_rows, DEPENDENT)
    if lists_ptr is None and (PREFETCH > 0 or chosen_ptr is None):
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
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    is_row, columns = rows < end_row, tl.arange(0, BLOCK_IN)[None, :]
    if lists_ptr is not None:
        rows = tl.load(lists_ptr + rows, is_row, 0)
    x_ptrs = x_ptr + (rows // PAIRS_PER_ROW).to(tl.int64) * IN_WIDTH + columns
    # A load deals rows out to the warps 8 at a time, and the matrix units 16 at a time. So they are
    # loaded in the order that leaves each with the thread that needs it.
    i, turn = tl.arange(0, BLOCK_OUT), 8 * NUM_WARPS
    order = i // (2 * turn) * (2 * turn) + i % turn // 8 * 16 + i // turn % 2 * 8 + i % 8
    loaded_rows = _weight_rows(out_block, order, OUT_WIDTH, GATED)
    places = loaded_rows[:, None] * 16 + tl.arange(0, 16)[None, :]
    is_ragged: tl.constexpr = IN_WIDTH // BLOCK_IN * BLOCK_IN < IN_WIDTH
    y = tl.zeros((BLOCK_OUT, BLOCK_ROWS), tl.float32)
    for block in tl.range(first_block, end_block, num_stages=STAGES):
        inside = columns < IN_WIDTH - (block * BLOCK_IN if is_ragged else 0)
        x = tl.load(x_ptrs + block * BLOCK_IN, is_row & inside, 0.0)
        words = tl.load(values_ptr + block * (num_weight_rows * 16) + places)
        scales_ptrs = scales_ptr + block * (32 // GROUP * num_weight_rows) + loaded_rows
        scales = _load_scales(scales_ptrs, num_weight_rows, GROUP)
        weights = _widen(words, scales, x.dtype)
        weights = weights.reshape(BLOCK_OUT // (16 * NUM_WARPS), 2, NUM_WARPS, 8, BLOCK_IN)
        weights = weights.permute(0, 2, 1, 3, 4).reshape(BLOCK_OUT, BLOCK_IN)
        y = tl.dot(weights, x.T, y, input_precision="ieee")

    weight_rows = _weight_rows(out_block, i, OUT_WIDTH, GATED)
    y *= tl.load(factors_ptr + weight_rows)[:, None]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + weight_rows, tl.program_id(1) == 0, 0.0).to(tl.float32)[:, None]
    if GATED:
        gate, up = y.reshape(BLOCK_OUT // 16, 2, 8, BLOCK_ROWS).permute(0, 2, 3, 1).split()
        y = activate_gate(gate, up, ACTIVATION).reshape(BLOCK_OUT // 2, BLOCK_ROWS).T
    else:
        y = activate(y, ACTIVATION).T
    outputs = outputs_of(out_block, GATED, BLOCK_OUT)
    places, is_output = rows.to(tl.int64) * OUT_WIDTH + outputs, is_row & (outputs < OUT_WIDTH)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + places, is_output).to(tl.float32)
    tl.store(out_ptr + places, y, is_output)


@triton.jit
def _weight_rows(
    out_block: tl.tensor, indices: tl.tensor, OUT_WIDTH: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """A thread has the sums of rows 8 apart, so that is where a gate and what it gates go."""
    first = out_block * indices.numel
    if GATED:
        outputs = first // 2 + indices // 16 * 8 + indices % 8
        rows = tl.minimum(outputs, OUT_WIDTH - 1) + indices // 8 % 2 * OUT_WIDTH
    else:
        rows = tl.minimum(first + indices, OUT_WIDTH - 1)
    return rows


@triton.jit
def _load_scales(pointers: tl.tensor, STRIDE: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """For the first and the last 16 columns of each word: 2^126 times their scale, in both halves.

    Each is [rows, 1, r].
    """
    words, r = tl.load(pointers)[:, None, None], tl.arange(0, 4)[None, None, :]
    if GROUP == 32:
        first = _twice(words >> 8 * r)
        last = first
    else:
        words = tl.where(r < 2, words, tl.load(pointers + STRIDE)[:, None, None]) >> r % 2 * 16
        first, last = _twice(words), _twice(words >> 8)
    return first, last


@triton.jit
def _twice(words: tl.tensor) -> tl.tensor:
    return (words & 255) * 0x00100010 + _SCALE_BIAS


@triton.jit
def _widen(words: tl.tensor, scales: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, 16] -> [rows, 128]. A number times its scale is exact even in bfloat16."""
    words = words.reshape(words.shape[0], 4, 4)
    n0 = _scale(words & _NUMBER, scales[0], DTYPE)
    n1 = _scale(words << 3 & _NUMBER, scales[0], DTYPE)
    n2 = _scale((words & 0x40074007) * 66 & _NUMBER, scales[1], DTYPE)  # two shifts at once
    n3 = _scale(words >> 3 & 0x01C001C0 | words << 2 & _SIGN, scales[1], DTYPE)
    wide = tl.join(tl.join(n0, n2), tl.join(n1, n3))  # [rows, j, r, h, n // 2, n % 2]
    return wide.permute(0, 2, 4, 5, 1, 3).reshape(words.shape[0], BLOCK_IN)


@triton.jit
def _scale(pairs: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Multiplies words of two bfloat16, and takes them apart along a new last dimension."""
    if tl.bfloat16 != DTYPE:
        low = (pairs << 16).to(tl.float32, bitcast=True)
        high = (pairs >> 16 << 16).to(tl.float32, bitcast=True)
        wide = tl.join(low, high) * (scales << 16).to(tl.float32, bitcast=True)[:, :, :, None]
    else:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 y; mov.b32 y, 0x80008000; fma.rn.bf16x2 y, $2, $3, y; "
            "mov.b32 {$0, $1}, y; }",
            "=h,=h,r,r",
            [pairs, scales],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
        wide = tl.join(low, high)
    return wide.to(DTYPE)
