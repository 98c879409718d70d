"""Turns a consumer's sums into results, a band of up to 128 rows at a time."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.pointwise import activate, activate_gate
from sapwood.kernels.cuda.strips.geometry import (
    NUM_CONSUMERS,
    STRIP,
    first_row_of,
    height_of,
    place_of_tile,
    weight_rows,
)
from sapwood.kernels.cuda.strips.parts import add_parts, await_parts, leave_part
from sapwood.kernels.cuda.strips.schedule import own_number, taker_of

SCRATCH_BYTES = tl.constexpr(4096)  # through which a consumer transposes its results


@gluon.jit
def end_piece(
    bands: tl.tuple,
    piece: tl.tuple,
    work: tl.tuple,
    ends: tl.tuple,
    consumer: tl.tensor,
    T: tl.constexpr,
) -> None:
    rows, _, _, _, parts_ptr, arrivals_ptr = ends
    slot_size: tl.constexpr = NUM_CONSUMERS * STRIP * T.block_rows
    parts_ptr += consumer * STRIP * T.block_rows
    has_rows = gl.to_tensor(True), T.heights[0] > 128 or rows[1] > 128  # of each band
    own, arrivals_ptr = own_number(), arrivals_ptr + consumer
    # Triton 3.6 fails on a branch that it can prove to be dead.
    if T.num_steps > 1 and piece[0] % T.num_steps > 0:
        ender = taker_of(piece[0] // T.num_steps * T.num_steps, work)
        arrivals_ptr += ender * NUM_CONSUMERS
        leave_part(bands, has_rows, parts_ptr + own * slot_size, arrivals_ptr)
    else:
        row_block, first_strip = place_of_tile(piece, work, T)
        strip, row = first_strip + consumer, first_row_of(row_block, rows, T)
        is_last = (row_block + 1) * height_of(rows, T) >= rows[0]
        end = gl.where(is_last, rows[0], first_row_of(row_block + 1, rows, T))
        last = gl.where(piece[0] < work[1], taker_of(piece[0] + T.num_steps - 1, work), own)
        others = own + 1, last, arrivals_ptr + own * NUM_CONSUMERS
        for i in gl.static_range(len(bands)):
            if has_rows[i]:
                place, band_ptr = (row + 128 * i, end, strip), parts_ptr + 128 * i * STRIP
                _end_band(bands[i], place, band_ptr, others, ends, i == 0, T)


@gluon.jit
def _end_band(
    band: tl.tensor,
    place: tl.tuple,
    parts_ptr: tl.tensor,
    others: tl.tuple,
    ends: tl.tuple,
    IS_FIRST: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`others` are the first and last program that leave parts, and their count of arrivals."""
    first, last, arrivals_ptr = others
    _, bias_ptr, residual_ptr, out_ptr, _, _ = ends
    if not T.is_tall:  # there are registers to fetch these while the parts come
        residuals = _load_residuals(residual_ptr, place, band.shape[0] // STRIP, T)
    if IS_FIRST:
        await_parts(arrivals_ptr, last + 1 - first)
    total = add_parts(band, parts_ptr, first, last, NUM_CONSUMERS * STRIP * T.block_rows)
    if T.is_tall:
        residuals = _load_residuals(residual_ptr, place, band.shape[0] // STRIP, T)
    _store(_activate(total, place[2], bias_ptr, T), residuals, out_ptr, place, T)


@gluon.jit
def _activate(
    total: tl.tensor, strip: tl.tensor, bias_ptr: tl.tensor | None, T: tl.constexpr
) -> tl.tensor:
    """[rows, a strip's outputs]"""
    activation: tl.constexpr = T.activation
    y = total.reshape(total.shape[0] // 512, 4, 8, 4, 2, 2)
    y = y.permute(0, 3, 5, 4, 1, 2) if T.gated else y.permute(0, 3, 5, 1, 4, 2)
    y = y.reshape(total.shape[0] // STRIP, STRIP)
    if bias_ptr is not None:
        indices = gl.arange(0, STRIP, gl.SliceLayout(0, y.type.layout))
        rows, inside = weight_rows(strip, indices, T)
        y += gl.load(bias_ptr + rows, inside).to(gl.float32)[None, :]
    if T.gated:
        gate, up = y.reshape(y.shape[0], 2, STRIP // 2).permute(0, 2, 1).split()
        y = activate_gate(gate, up, activation)
    else:
        y = activate(y, activation)
    return y


@gluon.jit
def _load_residuals(
    residual_ptr: tl.tensor | None, place: tl.tuple, HEIGHT: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """In slices that fill the scratch in float32."""
    residuals: tl.tuple = ()
    if residual_ptr is not None:
        size: tl.constexpr = min(HEIGHT, SCRATCH_BYTES // 4 // STRIP * (1 + T.gated))
        places, room = _places(place, size, T)
        for row in gl.static_range(0, HEIGHT, size):
            residuals += (gl.load(residual_ptr + places + row * T.out_stride, room > row),)
    return residuals


@gluon.jit
def _store(
    y: tl.tensor, residuals: tl.tuple, out_ptr: tl.tensor, place: tl.tuple, T: tl.constexpr
) -> None:
    if len(residuals) == 0:
        y = y.to(out_ptr.dtype.element_ty)
    row_bytes: tl.constexpr = y.shape[1] * y.dtype.primitive_bitwidth // 8
    size: tl.constexpr = min(y.shape[0], SCRATCH_BYTES // row_bytes)
    places, room = _places(place, size, T)
    slices = _cut(y, size)
    for i in gl.static_range(len(slices)):
        results = gl.convert_layout(slices[i], places.type.layout)
        if len(residuals) > 0:
            results += residuals[i].to(gl.float32)
        gl.store(out_ptr + places + i * size * T.out_stride, results, room > i * size)


@gluon.jit
def _places(place: tl.tuple, HEIGHT: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """Of a band's first rows, and how many results exist from each downwards.

    Warps take whole lines of memory, of which a processor has only a few hundred on their way.
    """
    first_row, end, strip = place
    width: tl.constexpr = STRIP // (1 + T.gated)
    layout: tl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    rows = first_row + gl.arange(0, HEIGHT, gl.SliceLayout(1, layout))[:, None]
    outputs = strip * width + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    room = end - rows
    if T.out_width % (width * NUM_CONSUMERS):
        room = gl.where(outputs < T.out_width, room, 0)
    return rows.to(gl.int64) * T.out_stride + outputs, room


@gluon.jit
def _cut(y: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    if y.shape[0] > HEIGHT:
        upper, lower = y.reshape(2, y.shape[0] // 2, y.shape[1]).permute(1, 2, 0).split()
        slices = _cut(upper, HEIGHT) + _cut(lower, HEIGHT)
    else:
        slices = (y,)
    return slices
