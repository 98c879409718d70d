"""The product of a few rows, whose weights are all on the chip before their input exists.

With dependent launch several such kernels are on the card at once, and memory streams the later
ones' weights while the earlier ones, or attention, run. What counts is then the time from the
input's arrival to the result. So the weights wait just as the matrix units take them, each warp has
columns of its own, and Gluon keeps the exchanges between threads to the few that are needed.

Weights and sums are [warps, outputs, ...], and inputs [warps, columns, rows].
"""

import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from sapwood.kernels.cuda.hopper import async_load
from sapwood.kernels.cuda.launch import Launcher, await_inputs, release_next
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.pointwise import activate, activate_gate
from sapwood.kernels.cuda.shapes.products import StagedShape
from sapwood.kernels.interface import Norm


def multiply_staged(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    norm: Norm | None,
    ending: Ending,
    shape: StagedShape,
) -> Tensor:
    bias, gated, activation, residual, _ = ending
    out = ending.result(x, len(x), len(weight))
    launch(
        staged_product_kernel,
        (cdiv(len(weight), shape.block_out),),
        *(x, weight, bias, norm and norm.weight, residual, out, norm.eps if norm else 0.0),
        *(*out.shape, x.shape[1], 1 + gated, activation, *shape),
        num_warps=shape.num_warps,
    )
    return out


@gluon.jit(do_not_specialize=["num_rows"])
def staged_product_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    out_width: tl.tensor,
    IN_WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    WARPS: tl.constexpr,
    SHARED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """In each step along the inputs, a warp takes BLOCK_IN of them."""
    release_next(DEPENDENT)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    share: tl.constexpr = BLOCK_OUT // HALVES
    stride: tl.constexpr = WARPS * BLOCK_IN
    sums_layout: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    left: tl.constexpr = gl.DotOperandLayout(0, sums_layout, 8)
    right: tl.constexpr = gl.DotOperandLayout(1, sums_layout, 8)
    out_layout: tl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [WARPS, 1], [1, 0])

    weights = _stage(
        weight_ptr, out_width, IN_WIDTH, HALVES, BLOCK_OUT, BLOCK_IN, WARPS, SHARED, left
    )
    warps, columns, rows = indices_of(WARPS, BLOCK_IN, BLOCK_ROWS, right)
    columns += warps * BLOCK_IN
    outputs = gl.program_id(0) * share + gl.arange(0, share, gl.SliceLayout(1, out_layout))[:, None]
    out_rows = gl.arange(0, BLOCK_ROWS, gl.SliceLayout(0, out_layout))[None, :]
    places = out_rows * out_width + outputs
    is_output = (out_rows < num_rows) & (outputs < out_width)
    norms: tl.tuple = ()
    if norm_ptr is not None:
        for start in gl.static_range(0, IN_WIDTH, stride):
            norms += (gl.load(norm_ptr + start + columns, columns < IN_WIDTH - start, 0.0),)
    biases: tl.tuple = ()
    if bias_ptr is not None:
        for half in gl.static_range(HALVES):
            biases += (gl.load(bias_ptr + half * out_width + outputs, outputs < out_width),)
    await_inputs(DEPENDENT)

    inputs: tl.tuple = ()
    for start in gl.static_range(0, IN_WIDTH, stride):
        inside = (rows < num_rows) & (columns < IN_WIDTH - start)
        inputs += (gl.load(x_ptr + rows * IN_WIDTH + start + columns, inside, 0.0),)
    if residual_ptr is not None:
        residual = gl.load(residual_ptr + places, is_output)
    if num_rows == 0:  # never; without a branch, ptxas starts some loads only once others end
        return
    # Scaling the sums saves a wait, but float16 might not hold the unscaled inputs.
    scales_first: tl.constexpr = norm_ptr is not None and dtype == gl.float16
    squares = _sum_squares(inputs) if norm_ptr is not None else None
    if scales_first:
        scale = gl.rsqrt(gl.sum(squares, 0, True) / IN_WIDTH + eps)
    if SHARED:
        async_copy.wait_group(0)
    zeros = gl.full([WARPS, BLOCK_OUT, BLOCK_ROWS], 0, gl.float32, sums_layout)
    sums = zeros
    for step in gl.static_range(len(inputs)):
        x = inputs[step]
        if norm_ptr is not None:
            x = ((x * scale if scales_first else x) * norms[step]).to(dtype)
        # From zeros, so that no step waits for the one before.
        sums += mma_v2(weights[step].load(left) if SHARED else weights[step], x, zeros)

    halves = _join_warps(sums, None if scales_first else squares, eps, IN_WIDTH, HALVES)
    y = gl.convert_layout(halves[0], out_layout)
    if bias_ptr is not None:
        y += biases[0]
    if HALVES == 2:
        up = gl.convert_layout(halves[1], out_layout)
        y = activate_gate(y, up if bias_ptr is None else up + biases[1], ACTIVATION)
    else:
        y = activate(y, ACTIVATION)
    if residual_ptr is not None:
        y += residual
    gl.store(out_ptr + places, y, is_output)


@gluon.jit
def _stage(
    weight_ptr: tl.tensor,
    out_width: tl.tensor,
    IN_WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    WARPS: tl.constexpr,
    SHARED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Each step's weights: in registers, or on their way to shared memory."""
    share: tl.constexpr = BLOCK_OUT // HALVES
    by_line: tl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [1, 256 // BLOCK_IN, BLOCK_IN // 8], [WARPS, 1, 1], [2, 1, 0]
    )
    warps, indices, columns = indices_of(WARPS, BLOCK_OUT, BLOCK_IN, by_line if SHARED else LAYOUT)
    columns += warps * BLOCK_IN
    rows = gl.minimum(gl.program_id(0) * share + indices % share, out_width - 1)
    pointers = weight_ptr + (rows + indices // share * out_width).to(gl.int64) * IN_WIDTH + columns
    weights: tl.tuple = ()
    for start in gl.static_range(0, IN_WIDTH, WARPS * BLOCK_IN):
        inside = columns < IN_WIDTH - start
        if SHARED:
            buffer = gl.allocate_shared_memory(
                weight_ptr.dtype.element_ty,
                [WARPS, BLOCK_OUT, BLOCK_IN],
                gl.SwizzledSharedLayout(32, 1, 2, [2, 1, 0]),
            )
            async_load(buffer, pointers + start, inside, cache_modifier=".cg")
            weights += (buffer,)
        else:
            weights += (gl.load(pointers + start, inside, 0.0, eviction_policy="evict_first"),)
    if SHARED:
        async_copy.commit_group()
    return weights


@gluon.jit
def _sum_squares(inputs: tl.tuple) -> tl.tensor:
    """[warps, 1, rows]"""
    squares = inputs[0].to(gl.float32) * inputs[0].to(gl.float32)
    for step in gl.static_range(1, len(inputs)):
        squares += inputs[step].to(gl.float32) * inputs[step].to(gl.float32)
    return gl.sum(squares, 1, True)


@gluon.jit
def _join_warps(
    sums: tl.tensor,
    squares: tl.tensor | None,
    eps: tl.tensor,
    IN_WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
) -> tl.tuple:
    """[outputs, rows] of each half, scaled if there are `squares`. One barrier serves both."""
    warps: tl.constexpr = sums.shape[0]
    in_thread: tl.constexpr = gl.BlockedLayout(
        [warps, HALVES, 1, 1], [1, 1, 4, 8], [1, 1, warps, 1], [0, 1, 3, 2]
    )
    plain: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [3, 2, 1, 0])
    sums = sums.reshape(warps, HALVES, sums.shape[1] // HALVES, sums.shape[2])
    shared_sums = gl.allocate_shared_memory(gl.float32, sums.shape, plain, sums)
    if squares is not None:
        squares = squares.reshape(warps, 1, 1, squares.shape[2])
        shared_squares = gl.allocate_shared_memory(gl.float32, squares.shape, plain, squares)
    y = gl.sum(shared_sums.load(in_thread), 0)
    if squares is not None:
        y *= gl.rsqrt(gl.sum(shared_squares.load(in_thread), 0) / IN_WIDTH + eps)
    return y.permute(1, 2, 0).split() if HALVES == 2 else (y.reshape(y.shape[1], y.shape[2]),)


@gluon.jit
def indices_of(
    WARPS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    return (
        gl.arange(0, WARPS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None],
        gl.arange(0, HEIGHT, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None],
        gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :],
    )
