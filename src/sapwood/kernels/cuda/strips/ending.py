"""Turns a consumer's sums into results, a *band* of up to 128 rows at a time."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.pointwise import activate, activate_gate
from sapwood.kernels.cuda.strips.geometry import STRIP, corner_of, weight_rows
from sapwood.kernels.cuda.strips.parts import add_parts, await_parts, leave_part
from sapwood.kernels.cuda.strips.schedule import own_number, taker_of

SCRATCH_BYTES = tl.constexpr(4096)  # through which a consumer transposes its results
_FOURS = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def end_piece(
    sums: tl.tensor,
    piece: tl.tuple,
    work: tl.tuple,
    ends: tl.tuple,
    CONSUMER: tl.constexpr,
    T: tl.constexpr,
) -> None:
    num_rows, factors_ptr, bias_ptr, residual_ptr, out_ptr, parts_ptr, arrivals_ptr = ends
    height: tl.constexpr = min(128, sums.shape[1])
    slot_size: tl.constexpr = T.num_consumers * STRIP * T.block_rows
    # [8 rows, 4 numbers of each thread in turn], which is the fastest to store and load.
    by_thread = sums.reshape(4, 2, 8, sums.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    bands = _cut(by_thread.reshape(sums.shape[1] // 8, 512), height // 8)
    bands = [gl.convert_layout(band.reshape(height * STRIP), _FOURS, True) for band in bands]
    part_ptrs = parts_ptr + CONSUMER * STRIP * T.block_rows + gl.arange(0, height * STRIP, _FOURS)
    own, arrivals_ptr = own_number(), arrivals_ptr + CONSUMER
    # Triton 3.6 fails on a branch that it can prove to be dead.
    if T.num_steps > 1 and piece[0] % T.num_steps > 0:
        ender = taker_of(piece[0] // T.num_steps * T.num_steps, work)
        leave_part(bands, part_ptrs + own * slot_size, arrivals_ptr + ender * T.num_consumers)
    else:
        first_row, first_strip = corner_of(piece, work, T)
        strip = first_strip + CONSUMER
        last = gl.where(piece[0] < work[1], taker_of(piece[0] + T.num_steps - 1, work), own)
        for i in gl.static_range(len(bands)):
            place = first_row + i * height, num_rows, strip
            if height <= 64:  # there are registers to fetch these while the parts come
                residuals = _load_residuals(residual_ptr, place, height, T)
            if i == 0:
                await_parts(arrivals_ptr + own * T.num_consumers, last - own)
            total = add_parts(bands[i], part_ptrs + i * height * STRIP, own + 1, last, slot_size)
            if height > 64:
                residuals = _load_residuals(residual_ptr, place, height, T)
            _store(_activate(total, strip, factors_ptr, bias_ptr, T), residuals, out_ptr, place, T)


@gluon.jit
def _activate(
    total: tl.tensor,
    strip: tl.tensor,
    factors_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    T: tl.constexpr,
) -> tl.tensor:
    """[rows, a strip's outputs]"""
    activation: tl.constexpr = T.activation
    y = total.reshape(total.shape[0] // 512, 4, 8, 4, 2, 2)
    y = y.permute(0, 3, 5, 4, 1, 2) if T.gated else y.permute(0, 3, 5, 1, 4, 2)
    y = y.reshape(total.shape[0] // STRIP, STRIP)
    rows, inside = weight_rows(strip, gl.arange(0, STRIP, gl.SliceLayout(0, y.type.layout)), T)
    if factors_ptr is not None:
        y *= gl.load(factors_ptr + rows, inside)[None, :]
    if bias_ptr is not None:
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
    first_row, num_rows, strip = place
    width: tl.constexpr = STRIP // (1 + T.gated)
    layout: tl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    rows = first_row + gl.arange(0, HEIGHT, gl.SliceLayout(1, layout))[:, None]
    outputs = strip * width + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    room = num_rows - rows
    if T.out_width % (width * T.num_consumers):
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
