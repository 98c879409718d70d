"""Products with few rows, which are bound by reading the weights, fused with their neighbours.

Both kernels start fetching weights before their input exists, so that memory stays busy from one
kernel to the next. In a gated product a program takes the same rows of both halves of the weights.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sapwood.kernels.cuda.launch import Launcher, await_inputs, prefetch
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.pointwise import activate, activate_gate
from sapwood.kernels.cuda.shapes.products import matrix_shape, vector_shape
from sapwood.kernels.cuda.stagger import Stagger, await_turn
from sapwood.kernels.interface import Norm


def multiply_vector(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    norm: Norm | None,
    ending: Ending,
    normed: Tensor | None = None,
) -> Tensor:
    bias, gated, activation, residual, _ = ending
    num_rows, (num_weight_rows, in_width) = x.shape[0], weight.shape
    shape = vector_shape(num_rows, num_weight_rows, in_width, norm is not None, gated)
    out = ending.result(x, num_rows, num_weight_rows)
    launch(
        vector_product_kernel,
        (-(-num_weight_rows // shape.block_out),),
        *(x, weight, bias, norm and norm.weight, residual, out, normed),
        *(norm.eps if norm else 0.0, out.shape[1], None),
        *Stagger.of(launch.card, shape.block_out * in_width * weight.itemsize),
        *(num_rows, in_width, gated, activation, *shape[:2]),
        num_warps=shape.num_warps,
    )
    return out


@triton.jit(do_not_specialize=["gap_cycles", "num_staggered"])
def vector_product_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    normed_ptr: tl.tensor | None,
    eps: tl.tensor,
    out_width: tl.tensor,
    out_block: tl.tensor | None,
    gap_cycles: tl.tensor | None,
    num_staggered: tl.tensor | None,
    NUM_ROWS: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One or two rows, without the matrix units. A norm's scale is applied to the sums.

    Only a kernel that calls it gives an `out_block`, and it is not staggered.
    """
    if out_block is None:
        await_turn(gap_cycles, num_staggered, DEPENDENT)
    block = tl.program_id(0) if out_block is None else out_block
    weight_rows = weight_rows_of(block, out_width, GATED, BLOCK_OUT)
    weight_ptrs = weight_ptr + weight_rows[:, None].to(tl.int64) * IN_WIDTH
    outputs = outputs_of(block, GATED, BLOCK_OUT)
    # A thread holds 8 neighbouring columns. Adding those up at once saves it registers.
    sums = (tl.zeros((BLOCK_OUT, BLOCK_IN // 8), tl.float32),) * NUM_ROWS
    squares = (tl.zeros((1, BLOCK_IN // 8), tl.float32),) * NUM_ROWS
    residuals: tl.tuple = ()
    for start in tl.static_range(0, IN_WIDTH, BLOCK_IN):
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        inside = columns < IN_WIDTH
        weights = tl.load(weight_ptrs + columns, inside, 0.0, eviction_policy="evict_first")
        if norm_ptr is not None:
            norm_weight = tl.load(norm_ptr + columns, inside, 0.0)
        if start == 0:
            await_inputs(DEPENDENT)
            if residual_ptr is not None:
                for row in tl.static_range(NUM_ROWS):
                    places = row * out_width + outputs
                    residuals += (tl.load(residual_ptr + places, outputs < out_width),)
        # Each row in turn is taken from the front of the tuples, and put back at their end.
        for row in tl.static_range(NUM_ROWS):
            x = tl.load(x_ptr + row * IN_WIDTH + columns, inside, 0.0).to(tl.float32)
            if norm_ptr is not None:
                squares = squares[1:] + (squares[0] + sum_eights(x * x),)  # noqa: RUF005
                x *= norm_weight.to(tl.float32)
            sums = sums[1:] + (sums[0] + sum_eights(weights.to(tl.float32) * x),)  # noqa: RUF005
    for row in tl.static_range(NUM_ROWS):
        y = tl.sum(sums[row], 1)[None, :]
        if norm_ptr is not None:
            scale = tl.rsqrt(tl.sum(squares[row]) / IN_WIDTH + eps)
            y *= scale
        y = activate_product(y, bias_ptr, weight_rows, GATED, ACTIVATION)
        if residual_ptr is not None:
            y += residuals[row].to(tl.float32)
        tl.store(out_ptr + row * out_width + outputs, y, outputs < out_width)
        if normed_ptr is not None:  # noqa: SIM102
            if block == 0:
                for start in tl.static_range(0, IN_WIDTH, BLOCK_IN):
                    own = start + tl.arange(0, BLOCK_IN)
                    normed = scale * tl.load(x_ptr + row * IN_WIDTH + own, own < IN_WIDTH)
                    normed *= tl.load(norm_ptr + own, own < IN_WIDTH)
                    tl.store(normed_ptr + row * IN_WIDTH + own, normed, own < IN_WIDTH)


def multiply_matrix(
    launch: Launcher,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor | None,
    ending: Ending,
    out: Tensor,
    invariant: bool,
) -> Tensor:
    bias, gated, activation, residual, _ = ending
    (num_rows, in_width), card = x.shape, launch.card
    shape = matrix_shape(card, num_rows, len(weight), in_width, gated, x.itemsize, out.itemsize)
    halves = weight.view(1 + gated, -1, in_width)
    out_width, block_width = halves.shape[1], shape.block_out // (1 + gated)
    num_tiles = -(-num_rows // shape.block_rows) * -(-out_width // block_width)
    overlaps = invariant or x_scales is not None or not shape.persistent
    launch(
        matrix_product_kernel,
        (min(num_tiles, card.num_processors) if shape.persistent else num_tiles,),
        TensorDescriptor(x, x.shape, (in_width, 1), [shape.block_rows, shape.block_in]),
        TensorDescriptor.from_tensor(halves, [1 + gated, block_width, shape.block_in]),
        *(weight, x_scales, weight_scales, bias, residual, out, num_rows, out_width, in_width),
        *(gated, activation, shape.block_rows, shape.block_out, shape.block_in, shape.prefetch),
        *(shape.band, shape.persistent, overlaps),
        num_warps=shape.num_warps,
        num_stages=shape.num_stages,
        enable_fp_fusion=not invariant,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def matrix_product_kernel(
    x_blocks: tl.tensor_descriptor,
    weight_blocks: tl.tensor_descriptor,
    weight_ptr: tl.tensor,
    x_scales_ptr: tl.tensor | None,
    weight_scales_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_width: tl.tensor,
    in_width: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    PREFETCH: tl.constexpr,
    BAND: tl.constexpr,
    PERSISTENT: tl.constexpr,
    OVERLAPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The copy engine reads both operands, and pads them with zeros.

    `weight_blocks` describes [halves, out_width, in_width]. A PERSISTENT program takes many tiles,
    and loads the next while it stores the last. With scales, one for each row, both have 8 bits.
    Padding a large tile is slow, so with OVERLAPS the last block of rows moves back to fit.
    """
    num_row_blocks = tl.cdiv(num_rows, BLOCK_ROWS)
    num_out_blocks = tl.cdiv(out_width, BLOCK_OUT // 2 if GATED else BLOCK_OUT)
    place = place_of(tl.program_id(0), num_row_blocks, num_out_blocks, BAND)
    if PREFETCH:
        weight_rows = weight_rows_of(place[1], out_width, GATED, BLOCK_OUT)
        lines = tl.minimum(tl.arange(0, PREFETCH // 64) * 64, in_width - 1)[None, :]
        prefetch(weight_ptr + weight_rows[:, None].to(tl.int64) * in_width + lines, DEPENDENT)
    await_inputs(DEPENDENT)

    operands = x_blocks, weight_blocks, out_ptr, num_rows, out_width, in_width
    if PERSISTENT:
        num_tiles = num_row_blocks * num_out_blocks
        for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
            place = place_of(tile, num_row_blocks, num_out_blocks, BAND)
            _multiply_tile(
                place,
                operands,
                x_scales_ptr,
                weight_scales_ptr,
                bias_ptr,
                residual_ptr,
                GATED,
                ACTIVATION,
                BLOCK_ROWS,
                BLOCK_OUT,
                BLOCK_IN,
                OVERLAPS,
            )
    else:
        _multiply_tile(
            place,
            operands,
            x_scales_ptr,
            weight_scales_ptr,
            bias_ptr,
            residual_ptr,
            GATED,
            ACTIVATION,
            BLOCK_ROWS,
            BLOCK_OUT,
            BLOCK_IN,
            OVERLAPS,
        )


@triton.jit
def place_of(
    tile: tl.tensor, num_row_blocks: tl.tensor, num_out_blocks: tl.tensor, BAND: tl.constexpr
) -> tl.tuple:
    """Its row block and output block. A band of row blocks stays in L2 while the weights pass."""
    first = tile // (BAND * num_out_blocks) * BAND
    height, index = tl.minimum(BAND, num_row_blocks - first), tile % (BAND * num_out_blocks)
    return first + index % height, index // height


@triton.jit
def _multiply_tile(
    place: tl.tuple,
    operands: tl.tuple,
    x_scales_ptr: tl.tensor | None,
    weight_scales_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    x_blocks, weight_blocks, out_ptr, num_rows, out_width, in_width = operands
    first_row, out_block = place[0] * BLOCK_ROWS, place[1]
    if OVERLAPS:
        first_row = tl.maximum(0, tl.minimum(first_row, num_rows - BLOCK_ROWS))
    first_output = out_block * (BLOCK_OUT // 2 if GATED else BLOCK_OUT)
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    outputs = outputs_of(out_block, GATED, BLOCK_OUT)
    places = rows.to(tl.int64) * out_width + outputs
    inside = (rows < num_rows) & (outputs < out_width)
    if OVERLAPS:
        inside &= rows >= place[0] * BLOCK_ROWS
    # A small tile has the registers to load its residual early, and so to wait for it only once.
    is_small: tl.constexpr = BLOCK_ROWS * BLOCK_OUT <= 128 * 64
    if residual_ptr is not None and is_small:
        residual = tl.load(residual_ptr + places, inside)
    # The matrix units want 64 rows on the left, so with fewer the weights go there.
    swapped: tl.constexpr = BLOCK_ROWS < 64
    dtype: tl.constexpr = tl.int32 if x_blocks.dtype == tl.int8 else tl.float32
    y = tl.zeros((BLOCK_OUT, BLOCK_ROWS) if swapped else (BLOCK_ROWS, BLOCK_OUT), dtype)
    for start in range(0, in_width, BLOCK_IN):
        weights = weight_blocks.load([0, first_output, start]).reshape(BLOCK_OUT, BLOCK_IN)
        x = x_blocks.load([first_row, start])
        y = tl.dot(weights if swapped else x, x.T if swapped else weights.T, y, out_dtype=dtype)
    weight_rows = weight_rows_of(out_block, out_width, GATED, BLOCK_OUT)
    y = y.T if swapped else y
    if x_scales_ptr is not None and weight_scales_ptr is not None:
        tokens = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), num_rows - 1)
        y = y.to(tl.float32) * tl.load(weight_scales_ptr + weight_rows)[None, :]
        y *= tl.load(x_scales_ptr + tokens)[:, None]
    y = activate_product(y, bias_ptr, weight_rows, GATED, ACTIVATION)
    if residual_ptr is not None:
        y = add_to_product(y, residual if is_small else tl.load(residual_ptr + places, inside))
    tl.store(out_ptr + places, y, inside)


@triton.jit
def sum_eights(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.reshape(x.shape[0], x.shape[1] // 8, 8), 2)


@triton.jit
def outputs_of(out_block: tl.tensor, GATED: tl.constexpr, BLOCK_OUT: tl.constexpr) -> tl.tensor:
    share: tl.constexpr = BLOCK_OUT // 2 if GATED else BLOCK_OUT
    return out_block * share + tl.arange(0, share)[None, :]


@triton.jit
def weight_rows_of(
    out_block: tl.tensor, out_width: tl.tensor, GATED: tl.constexpr, BLOCK_OUT: tl.constexpr
) -> tl.tensor:
    """Rows past the end repeat the last one, which saves a mask on every load."""
    indices = tl.arange(0, BLOCK_OUT)
    share: tl.constexpr = BLOCK_OUT // 2 if GATED else BLOCK_OUT
    rows = tl.minimum(out_block * share + indices % share, out_width - 1)
    return rows + indices // share * out_width


@triton.jit
def add_to_product(y: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Given `+`, Triton starts a product of a single step from the term, which rounds otherwise."""
    return y - -term.to(tl.float32)


@triton.jit
def activate_product(
    y: tl.tensor,
    bias_ptr: tl.tensor | None,
    weight_rows: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """[rows, weight rows] -> [rows, outputs]"""
    if bias_ptr is not None:
        y = add_to_product(y, tl.load(bias_ptr + weight_rows)[None, :])
    if GATED:
        gate, up = y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1).split()
        y = activate_gate(gate, up, ACTIVATION)
    else:
        y = activate(y, ACTIVATION)
    return y
