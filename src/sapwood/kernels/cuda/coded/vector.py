"""The product of one row with GGUF's blocks, with its neighbours fused.

It is in Gluon only to say which thread holds what, and when copies start, so it runs on any card.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.coded.integers import (
    load_pairs,
    multiply_words,
    round_inputs,
    widen_pairs,
)
from sapwood.kernels.cuda.coded.staging import open_ring, take_step
from sapwood.kernels.cuda.coded.tiling import (
    STRIP,
    VectorTiling,
    ends_layout,
    indices,
    inputs_layout,
    kept_layout,
)
from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both, release_next
from sapwood.kernels.cuda.planar.tiles import member_planes
from sapwood.kernels.cuda.pointwise import activate, activate_gate


@gluon.jit(do_not_specialize=["pairs_per_row"])
def coded_vector_kernel(
    x_ptr: tl.tensor,
    sections: tl.tuple,
    bias_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    chosen_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    pairs_per_row: tl.tensor,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is results' rows x each section's programs. With `chosen`, those rows are pairs."""
    row, member = gl.program_id(0), 0
    if chosen_ptr is not None:
        await_inputs_for_both(DEPENDENT)
        member = gl.load(chosen_ptr + row).to(gl.int64)
        x_ptr += row // pairs_per_row * T.in_width
        if bias_ptr is not None:
            bias_ptr += member * (T.halves * T.out_width)
    else:
        release_next(DEPENDENT)
        x_ptr += row * T.in_width
    if residual_ptr is not None:
        residual_ptr += row * T.out_width
    program, before = gl.program_id(1), 0  # among its section's, and the outputs before that
    for index in gl.static_range(len(sections)):
        if program >= 0 and program < T.programs[index]:
            _multiply(
                (x_ptr, sections[index], out_ptr + row * T.out_width, eps),
                (member, program, before),
                bias_ptr,
                norm_ptr,
                residual_ptr,
                index,
                T,
                DEPENDENT and chosen_ptr is None,
            )
        program -= T.programs[index]
        before += T.sections[index].num_rows


@gluon.jit
def _multiply(
    operands: tl.tuple,
    place: tl.tuple,
    bias_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    SECTION: tl.constexpr,
    T: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    S: gl.constexpr = T.sections[SECTION]
    C: gl.constexpr = S.coding
    activation: gl.constexpr = T.activation
    x_ptr, stacks, out_ptr, eps = operands
    member, program, before = place
    # Programs take strips in turn, so that together they read long runs of memory.
    strips = program * STRIP, gl.to_tensor(T.programs[SECTION] * STRIP)
    norm_weight = load_pairs(norm_ptr, 0, T) if norm_ptr is not None else 0.0
    planes = member_planes(stacks, member, S)
    ring = open_ring(planes, strips, S, T)
    ends: gl.constexpr = ends_layout(T, 1)
    turns = indices(T.held_turns, 2, 4, ends)
    outputs = strips[0] + turns * strips[1] + indices(STRIP, 1, 4, ends)
    is_output = (turns < T.num_turns) & (outputs < S.num_rows // T.halves)
    outputs += before
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + outputs + indices(T.halves, 3, 4, ends) * T.out_width, is_output)

    await_inputs(WAITS)
    x = load_pairs(x_ptr, 0, T)
    if residual_ptr is not None:
        residual = gl.load(residual_ptr + outputs, is_output)
    kept, stage = gl.zeros(_kept_shape(T), gl.float32, kept_layout(T)), gl.to_tensor(0)
    squares = gl.zeros((x.shape[0], 32, 1), gl.float32, inputs_layout(T))
    for chunk in range(T.num_chunks):
        wide = widen_pairs(x, x_ptr.dtype.element_ty)
        if norm_ptr is not None:
            squares += gl.convert_layout(gl.sum(wide * wide, 2, keep_dims=True), inputs_layout(T))
            wide *= widen_pairs(norm_weight, norm_ptr.dtype.element_ty)
            norm_weight = load_pairs(norm_ptr, chunk + 1, T)
        x = load_pairs(x_ptr, chunk + 1, T)  # now, so that it has come by then
        inputs = round_inputs(wide, C, T)
        for strip in range(T.num_strips):
            step = chunk * T.num_strips + strip
            words, stage = take_step(ring, planes, strips, step, stage, S, T)
            kept = _keep(kept, multiply_words(words, inputs, C, T), strip, T)

    kept = kept.reshape(T.num_units, STRIP, T.held_turns, T.halves)
    y = gl.sum(gl.convert_layout(kept, ends_layout(T, T.num_units)), 0, keep_dims=True)
    y = gl.convert_layout(y, ends)
    if norm_ptr is not None:
        y *= gl.rsqrt(gl.sum(squares.reshape(32 * T.num_units), 0) / T.in_width + eps)
    if bias_ptr is not None:
        y += bias.to(gl.float32)
    if T.halves == 2:
        gate, up = y.split()
        y = gl.convert_layout(activate_gate(gate, up, activation).reshape(outputs.shape), ends)
    else:
        y = activate(y, activation)
    if residual_ptr is not None:
        y += residual.to(gl.float32)
    gl.store(out_ptr + outputs, y.to(out_ptr.dtype.element_ty), is_output)


@gluon.constexpr_function
def _kept_shape(tiling: VectorTiling) -> tuple[int, int, int]:
    return tiling.num_units, STRIP.value, tiling.held_turns * tiling.halves


@gluon.jit
def _keep(kept: tl.tensor, sums: tl.tensor, strip: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Warps add up with each other only once, at the end."""
    sums = gl.convert_layout(sums.reshape(T.num_units, STRIP, 4), kept_layout(T))
    sums = gl.sum(sums, 2, keep_dims=True)
    return gl.where(indices(kept.shape[2], 2, 3, kept_layout(T)) == strip, kept + sums, kept)
