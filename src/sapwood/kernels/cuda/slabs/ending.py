"""Turns a tile's sums into results. Each program of a pair does so for half of the outputs."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.pointwise import activate, activate_gate
from sapwood.kernels.cuda.slabs.geometry import (
    BARRIER_BYTES,
    STRIP,
    SlabTiling,
    corner_of,
    own_tiles,
)
from sapwood.kernels.cuda.slabs.scaling import scaled

_SEND = tl.constexpr(
    "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$4], {$12, $13, $14, $15}, [$8];"
)
_RECEIVE = tl.constexpr("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];")
_TRADE = tl.constexpr("""{ .reg .pred p; .reg .b32 t; setp.ne.u32 p, $4, 0; selp.b32 t, $2, $3, p;
    shfl.sync.bfly.b32 t, t, %d, 31, -1; selp.b32 $0, t, $2, p; selp.b32 $1, $3, t, p; }""")


@gluon.constexpr_function
def held_layout(tiling: SlabTiling, num_columns: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 2, num_columns], [32, 1, 1], [tiling.num_warps, 1, 1], [2, 1, 0])


@gluon.jit
def end_tile(
    sums: tl.tuple, tile: tl.tensor, sizes: tl.tuple, ends: tl.tuple, T: tl.constexpr
) -> None:
    num_rows, out_width, _, _ = sizes
    scales, bias_ptr, residual_ptr, out_ptr = ends
    share: tl.constexpr = T.num_outputs // T.num_splits
    activation: tl.constexpr = T.activation
    first_row, first_output = corner_of(tile, T)
    split = own_tiles(T)[2]
    threads, lower, right = _indices(T, T.weight_box // 4)
    rows = threads // 128 * (T.num_strips * STRIP) + threads // 32 % 4 * 16 + threads % 32 // 4
    rows += first_row + 8 * lower
    outputs = first_output + split * share + threads % 4 * (T.weight_box // 4) + right
    end_row = gl.minimum(num_rows, first_row + T.inputs.num_rows)

    runs: tl.tuple = ()
    for strip in gl.static_range(tl.constexpr(T.num_strips)):
        places = (rows + strip * STRIP) * out_width + outputs
        for start in gl.static_range(0, share, tl.constexpr(T.weight_box)):
            inside = (rows + strip * STRIP < end_row) & (outputs + start < out_width)
            runs += ((outputs + start, places + start, inside),)
    if residual_ptr is not None:
        residuals = [gl.load(residual_ptr + run[1], run[2]) for run in runs]
    own = _share_of(sums, 0, T)
    if T.num_splits == 2:
        by_value = _indices(T, 2)[0].broadcast_to(32 * T.num_warps, 2, 2)
        own = _exchange(own, _share_of(sums, share, T), by_value, split, T)
    for doubling in gl.static_range(2):
        if 16 << doubling <= T.weight_box:
            own = _joined(own, T)
    if len(scales) > 0:
        own = scaled(own, scales, rows, outputs, sizes, T)

    # A gated slab's outputs may be an odd number of eights. A run is then half a sector.
    is_narrow: tl.constexpr = T.weight_box == 8 and out_ptr.dtype.element_ty != gl.float32
    trades: tl.constexpr = T.halves == 2 and is_narrow and share > 32
    results: tl.tuple = ()
    for i in gl.static_range(len(runs)):
        columns, places, inside = runs[i]
        y = _with_bias(own[i * T.halves], bias_ptr, columns, columns < out_width)
        if T.halves == 2:
            up = _with_bias(own[2 * i + 1], bias_ptr, out_width + columns, columns < out_width)
            y = activate_gate(y, up, activation)
        else:
            y = activate(y, activation)
        if residual_ptr is not None:
            y += residuals[i].to(gl.float32)
        if trades:
            results += (y.to(out_ptr.dtype.element_ty),)
            if len(results) == 4 or (i + 1) % (share // 8) == 0:
                start = (i % (share // 8) + 1 - len(results)) * 8 + first_output + split * share
                place = rows + i // (share // 8) * STRIP, end_row, start, out_width
                _store_traded(results, out_ptr, place, T)
                results = ()
        else:
            gl.store(out_ptr + places, y, inside)


@gluon.jit
def _store_traded(runs: tl.tuple, out_ptr: tl.tensor, place: tl.tuple, T: tl.constexpr) -> None:
    """Up to four runs of 8. Four threads trade pairs until each has a whole run to store."""
    rows, end_row, first_output, out_width = place
    a, b, c, d = (runs + runs + runs + runs)[:4]
    a, b = _trade(a, b, 1, T)
    c, d = _trade(c, d, 1, T)
    a, c = _trade(a, c, 2, T)
    b, d = _trade(b, d, 2, T)
    whole = _joined(_joined((a, b, c, d), T), T)[0]
    threads, _, right = _indices(T, 8)
    rows = gl.convert_layout(rows, whole.type.layout, True)
    outputs = first_output + threads % 4 * 8 + right
    inside = (rows < end_row) & (outputs < out_width) & (threads % 4 < len(runs))
    gl.store(out_ptr + rows * out_width + outputs, whole, inside)


@gluon.jit
def _trade(first: tl.tensor, second: tl.tensor, BIT: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """Of two threads that differ in that bit, the lower gives its second for the other's first."""
    operands = first, second, _indices(T, 2)[0] & BIT
    text: tl.constexpr = ptx.filled_in(_TRADE, BIT)
    return gl.inline_asm_elementwise(text, "=r,=r,r,r,r,r", operands, _twice(first.dtype), False, 2)


@gluon.constexpr_function
def _twice(dtype: tl.dtype) -> tuple[tl.dtype, tl.dtype]:
    return dtype, dtype


@gluon.jit
def _joined(pieces: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Each with the next, side by side."""
    width: tl.constexpr = 2 * pieces[0].shape[2]
    joined: tl.tuple = ()
    for i in gl.static_range(0, len(pieces), 2):
        both = gl.join(pieces[i], pieces[i + 1]).permute(0, 1, 3, 2)
        both = both.reshape(32 * T.num_warps, 2, width)
        joined += (gl.convert_layout(both, held_layout(T, width), True),)
    return joined


@gluon.jit
def _indices(T: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    layout: tl.constexpr = held_layout(T, WIDTH)
    return (
        gl.arange(0, 32 * T.num_warps, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None],
        gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None],
        gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :],
    )


@gluon.jit
def _with_bias(
    y: tl.tensor, bias_ptr: tl.tensor | None, rows: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if bias_ptr is not None:
        y += gl.load(bias_ptr + rows, inside).to(gl.float32)
    return y


@gluon.jit
def _share_of(sums: tl.tuple, FIRST: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """The patches of one program's outputs: by strip, by run and by half."""
    first: tl.constexpr = FIRST * T.halves // 8
    per_strip: tl.constexpr = T.weights.num_rows // 8
    patches: tl.tuple = ()
    for start in gl.static_range(first, len(sums), per_strip):
        patches += sums[start : start + per_strip // T.num_splits]
    return patches


@gluon.jit
def _exchange(
    firsts: tl.tuple, seconds: tl.tuple, threads: tl.tensor, split: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """Each program puts the other's share into that one's rings, once both are done with them."""
    stride: tl.constexpr = 16 * 128 * T.num_groups
    barrier, slots = ptx.shared_base(), ptx.shared_base() + BARRIER_BYTES
    if ptx.do("mov.u32 $0, %tid.x;") == 0:
        ptx.expect(barrier, len(firsts) * stride)
    their_barrier = ptx.in_program(barrier, 1 - split)
    their_slots = ptx.in_program(slots, 1 - split)
    ptx.do("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")
    for i in gl.static_range(len(firsts)):
        theirs = gl.where(split == 0, seconds[i], firsts[i])
        operands = their_slots + i * stride + 16 * threads, their_barrier, theirs
        gl.inline_asm_elementwise(
            _SEND, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,f,f,f,f", operands, gl.int32, False, 4
        )
    ptx.wait(barrier, 0)
    totals: tl.tuple = ()
    for i in gl.static_range(len(firsts)):
        places = (slots + i * stride + 16 * threads,)
        given = gl.inline_asm_elementwise(
            _RECEIVE, "=f,=f,=f,=f,r,r,r,r", places, gl.float32, False, 4
        )
        totals += (given + gl.where(split == 0, firsts[i], seconds[i]),)
    return totals
