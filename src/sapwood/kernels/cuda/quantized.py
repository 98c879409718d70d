"""The product of one or two rows with a quantised matrix, without the matrix units.

Inputs are never rounded here: only reading the weights takes time. A thread loads a *span* of each
weight row, 16 bytes that share a scale, and the inputs of the same columns. Both are taken apart
into a tensor for each place in the span, so no value ever moves between threads.
"""

import triton
import triton.language as tl
from torch import Tensor

from sapwood.kernels.cuda.launch import (
    Launcher,
    await_inputs,
    await_inputs_for_both,
    prefetch,
    prefetch_run,
)
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.packing import PackedQuantized
from sapwood.kernels.cuda.products import activate_product, outputs_of, weight_rows_of
from sapwood.kernels.cuda.rounding import (
    RUN,
    height_of,
    load_scales,
    load_values,
    scale_places,
    subnormal_of,
    widen_bytes,
)
from sapwood.kernels.cuda.shapes.quantized import quantized_vector_shape, vectors_ahead
from sapwood.kernels.interface import Norm

# Nibbles are read as subnormal floats. Inputs are raised by about this power of two to make up
# for that, so a weight costs one mask and one multiply-add.
_RAISED = tl.constexpr(90)


def multiply_quantized_vector(
    launch: Launcher,
    x: Tensor,
    weight: PackedQuantized,
    norm: Norm | None,
    ending: Ending,
    chosen: Tensor | None = None,
) -> Tensor:
    bias, gated, activation, residual, _ = ending
    num_weight_rows, in_width = weight.shape[-2:]
    num_rows, num_pairs = (len(x), 1) if chosen is None else (1, len(chosen))
    shape = quantized_vector_shape(num_rows, in_width, weight.bits)
    out = ending.result(x, num_rows * num_pairs, num_weight_rows)
    ahead = vectors_ahead(launch.card, shape, weight.values.stride(-2) * weight.values.itemsize)
    launch(
        quantized_vector_kernel,
        (triton.cdiv(num_weight_rows, shape.block_out), num_pairs),
        *(x, *weight[:2], bias, norm and norm.weight, residual, chosen, out),
        *(norm.eps if norm else 0.0, out.shape[1], in_width, weight.group, weight.has_zeros),
        weight.is_dealt,
        *(num_rows, len(out) // len(x), gated, activation, shape.block_out, shape.block_in),
        *ahead,
        num_warps=shape.num_warps,
        maxnreg=shape.max_registers,
    )
    return out


@triton.jit
def quantized_vector_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    chosen_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    DEALT: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    WAVE: tl.constexpr,
    NUM_AHEAD: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With `chosen`, the matrix is a stack of experts, and the grid's second axis counts pairs."""
    has_nibbles: tl.constexpr = values_ptr.dtype.element_ty == tl.int32
    span: tl.constexpr = 32 if has_nibbles else 16
    weight_rows = weight_rows_of(tl.program_id(0), OUT_WIDTH, GATED, BLOCK_OUT)
    outputs = outputs_of(tl.program_id(0), GATED, BLOCK_OUT)
    rows = weight_rows[:, None].to(tl.int64)
    if chosen_ptr is not None:
        pair = tl.program_id(1)
        await_inputs_for_both(DEPENDENT)
        first_row = tl.load(chosen_ptr + pair) * (2 * OUT_WIDTH if GATED else OUT_WIDTH)
        rows, weight_rows = rows + first_row, weight_rows + first_row
        x_ptr += pair // PAIRS_PER_ROW * IN_WIDTH
        out_ptr += pair * OUT_WIDTH

    sums = (tl.zeros((BLOCK_OUT, BLOCK_IN // span), tl.float32),) * NUM_ROWS
    squares = (tl.zeros((1, BLOCK_IN // span), tl.float32),) * NUM_ROWS
    # Unrolled, this loop would load so far ahead that registers spill.
    for start in tl.range(0, IN_WIDTH, BLOCK_IN, num_stages=1):
        values = load_values(values_ptr, rows, start, IN_WIDTH, BLOCK_IN, "evict_first")
        firsts = start + span * tl.arange(0, BLOCK_IN // span)[None, :]
        places = scale_places(rows, firsts, IN_WIDTH, GROUP)
        # Loaded in two dimensions, they would be shared out by rows, and then have to move.
        scales, zeros = load_scales(scales_ptr, places.ravel(can_reorder=False), ZEROS)
        scales, zeros = scales.reshape(places.shape), zeros.reshape(places.shape)
        if IN_WIDTH > BLOCK_IN:
            _prefetch_block(values_ptr, rows, start + BLOCK_IN, IN_WIDTH, BLOCK_IN, DEPENDENT)
        if norm_ptr is not None:
            norm_weights = _load_spans(norm_ptr, start, IN_WIDTH, span, BLOCK_IN)
        if start == 0:
            await_inputs(DEPENDENT and chosen_ptr is None)
            if DEPENDENT and chosen_ptr is None and tl.program_id(0) < NUM_AHEAD:
                later = tl.program_id(0) + WAVE
                _prefetch_rows(values_ptr, later, OUT_WIDTH, IN_WIDTH, 1 + GATED, BLOCK_OUT)
        weights = _masked_nibbles(values) if has_nibbles else _take_apart(widen_bytes(values), 4)
        inputs: tl.tuple = ()
        for row in tl.static_range(NUM_ROWS):
            inputs += (_load_spans(x_ptr + row * IN_WIDTH, start, IN_WIDTH, span, BLOCK_IN),)
        totals = (tl.zeros_like(squares[0]),) * NUM_ROWS
        products = (tl.zeros_like(sums[0]),) * NUM_ROWS
        for place in tl.static_range(span):
            # Each row in turn is taken from the front of the tuples, and put back at their end.
            for row in tl.static_range(NUM_ROWS):
                x = inputs[row][place].to(tl.float32)
                if norm_ptr is not None:
                    squares = squares[1:] + (squares[0] + x * x,)  # noqa: RUF005
                    x *= norm_weights[place].to(tl.float32)
                totals = totals[1:] + (totals[0] + x,)  # noqa: RUF005
                if has_nibbles:
                    x *= 2.0 ** (_RAISED - height_of(_nibble_of(place)))
                weight = weights[place % 8 * 2 + place // 8 if DEALT else place]
                products = products[1:] + (products[0] + weight * x,)  # noqa: RUF005
        for row in tl.static_range(NUM_ROWS):
            y = products[row] * 2.0 ** (149 - _RAISED) if has_nibbles else products[row]
            if ZEROS:
                y -= zeros * totals[row]
            sums = sums[1:] + (sums[0] + y * scales,)  # noqa: RUF005
    for row in tl.static_range(NUM_ROWS):
        if residual_ptr is not None:
            residual = tl.load(residual_ptr + row * OUT_WIDTH + outputs, outputs < OUT_WIDTH)
        y = tl.sum(sums[row], 1)[None, :]
        if norm_ptr is not None:
            y *= tl.rsqrt(tl.sum(squares[row]) / IN_WIDTH + eps)
        y = activate_product(y, bias_ptr, weight_rows, GATED, ACTIVATION)
        if residual_ptr is not None:
            y += residual.to(tl.float32)
        tl.store(out_ptr + row * OUT_WIDTH + outputs, y, outputs < OUT_WIDTH)


@triton.jit
def _prefetch_rows(
    values_ptr: tl.tensor,
    out_block: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """Those of a program of the second wave. Memory would be idle while the first multiplies."""
    share: tl.constexpr = BLOCK_OUT // HALVES
    per_byte: tl.constexpr = 2 if values_ptr.dtype.element_ty == tl.int32 else 1
    row_bytes: tl.constexpr = (IN_WIDTH + RUN - 1) // RUN * RUN // per_byte
    bytes_ptr = values_ptr.to(tl.pointer_type(tl.int8))
    if (out_block + 1) * share <= OUT_WIDTH:
        for half in tl.static_range(HALVES):
            row = (half * OUT_WIDTH + out_block * share).to(tl.int64)
            prefetch_run(bytes_ptr + row * row_bytes, share * row_bytes)


@triton.jit
def _prefetch_block(
    values_ptr: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    IN_WIDTH: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """It waits in L2 while the block before it is multiplied."""
    per_byte: tl.constexpr = 2 if values_ptr.dtype.element_ty == tl.int32 else 1
    row_bytes: tl.constexpr = (IN_WIDTH + RUN - 1) // RUN * RUN // per_byte
    lines = start // per_byte + 128 * tl.arange(0, BLOCK_IN // per_byte // 128)[None, :]
    bytes_ptr = values_ptr.to(tl.pointer_type(tl.int8))
    prefetch(bytes_ptr + rows * row_bytes + tl.minimum(lines, row_bytes - 1), DEPENDENT)


@triton.jit
def _load_spans(
    pointer: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> tl.tuple:
    """For each place in a span, [1, spans]. A thread loads 8 neighbours at a time."""
    indices = tl.arange(0, BLOCK_IN // SPAN * 8)[None, :]
    places: tl.tuple = ()
    for first in tl.static_range(0, SPAN, 8):
        columns = start + first + indices // 8 * SPAN + indices % 8
        mask = columns < WIDTH if WIDTH % BLOCK_IN else None
        places += _take_apart(tl.load(pointer + columns, mask, None if mask is None else 0.0), 3)
    return places


@triton.jit
def _masked_nibbles(words: tl.tensor) -> tl.tuple:
    """For each place in a run, its subnormal."""
    quarters = _take_apart(words, 2)
    places: tl.tuple = ()
    for place in tl.static_range(RUN):
        places += (subnormal_of(quarters[place // 2 % 4], _nibble_of(place)),)
    return places


@triton.constexpr_function
def _nibble_of(place: int) -> int:
    return place // 8 + place % 2 * 4


@triton.jit
def _take_apart(x: tl.tensor, NUM_HALVINGS: tl.constexpr) -> tl.tuple:
    """Into n = 2^NUM_HALVINGS tensors, of which number i is x[:, i::n]."""
    pieces: tl.tuple = (x,)
    for halving in tl.static_range(NUM_HALVINGS):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for index in tl.static_range(1 << halving):
            even, odd = pieces[index].reshape(x.shape[0], x.shape[1] >> halving + 1, 2).split()
            evens += (even,)
            odds += (odd,)
        pieces = evens + odds
    return pieces
