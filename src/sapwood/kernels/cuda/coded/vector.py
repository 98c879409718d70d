"""The product of one row with GGUF's blocks, with its neighbours fused.

It is in Gluon only to say which thread holds what, and when copies start, so it runs on any card.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.coded.integers import multiply_words, round_inputs
from sapwood.kernels.cuda.coded.staging import open_ring, take_step
from sapwood.kernels.cuda.coded.tiling import VectorTiling, ends_layout, indices, kept_layout
from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both
from sapwood.kernels.cuda.planar.tiles import BLOCK_IN, member_planes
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
        x_ptr += row * T.in_width
    if residual_ptr is not None:
        residual_ptr += row * T.out_width
    program_outputs: gl.constexpr = T.num_turns * T.step_rows
    first, before = gl.program_id(1) * program_outputs, 0  # of its section's, and of all outputs
    for index in gl.static_range(len(sections)):
        if first >= 0 and first < T.sections[index].num_rows // T.halves:
            _multiply(
                (x_ptr, sections[index], out_ptr + row * T.out_width, eps),
                (member, first, before),
                bias_ptr,
                norm_ptr,
                residual_ptr,
                index,
                T,
                DEPENDENT and chosen_ptr is None,
            )
        first -= gl.cdiv(T.sections[index].num_rows // T.halves, program_outputs) * program_outputs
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
    member, first, before = place
    if norm_ptr is not None:
        norm_weight = _load_inputs(norm_ptr, T)
    planes = member_planes(stacks, member, S)
    ring = open_ring(planes, first, S, T)
    ends: gl.constexpr = ends_layout(T, 1)
    turns = indices(T.held_turns, 2, 4, ends)
    outputs = first + turns * T.step_rows + indices(T.step_rows, 0, 4, ends)
    is_output = (turns < T.num_turns) & (outputs < S.num_rows // T.halves)
    outputs += before
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + outputs + indices(T.halves, 3, 4, ends) * T.out_width, is_output)

    await_inputs(WAITS)
    x = _load_inputs(x_ptr, T).to(gl.float32)
    if residual_ptr is not None:
        residual = gl.load(residual_ptr + outputs, is_output)
    if norm_ptr is not None:
        squares = gl.sum(x * x, 2)
        x *= norm_weight.to(gl.float32)
    inputs = round_inputs(x, C, T)
    kept = gl.zeros(_kept_shape(T), gl.float32, kept_layout(T))
    words, stage = take_step(ring, planes, first, 0, gl.to_tensor(0), S, T)
    sums = _by_warp(multiply_words(words, inputs, C, T), T)
    for step in range(1, T.num_steps):
        words, stage = take_step(ring, planes, first, step, stage, S, T)
        kept = _keep(kept, sums, step - 1, T)  # only now, so that arithmetic fills its waits
        sums = _by_warp(multiply_words(words, inputs, C, T), T)
    kept = _keep(kept, sums, T.num_steps - 1, T)

    kept = kept.reshape(T.step_rows, T.row_warps, T.held_turns, T.halves)
    y = gl.sum(gl.convert_layout(kept, ends_layout(T, T.row_warps)), 1, keep_dims=True)
    y = gl.convert_layout(y, ends)
    if norm_ptr is not None:
        y *= gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) / T.in_width + eps)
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


@gluon.jit
def _load_inputs(x_ptr: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[blocks, 16, 8], so that a thread loads neighbours."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 8], [2, 16, 1], [T.num_warps, 1, 1], [2, 1, 0])
    columns = indices(T.held_blocks, 0, 3, layout) * BLOCK_IN + indices(16, 1, 3, layout) * 8
    columns += indices(8, 2, 3, layout)
    return gl.load(x_ptr + columns, columns < T.in_width, 0.0)


@gluon.constexpr_function
def _kept_shape(tiling: VectorTiling) -> tuple[int, int, int]:
    return tiling.step_rows, tiling.row_warps, tiling.held_turns * tiling.halves


@gluon.jit
def _by_warp(sums: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[rows, a row's warps, their threads]"""
    sums = sums.reshape(T.step_rows, T.held_blocks // (8 * T.row_warps), T.row_warps, 32)
    return gl.convert_layout(gl.sum(sums, 1), kept_layout(T))


@gluon.jit
def _keep(kept: tl.tensor, sums: tl.tensor, step: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Warps add up with each other only once, at the end."""
    steps = indices(kept.shape[2], 2, 3, kept_layout(T))
    return gl.where(steps == step, gl.sum(sums, 2, keep_dims=True), kept)
