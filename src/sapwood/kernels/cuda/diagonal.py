"""The product of one row, for a matrix that can wait in registers until its input exists.

What counts is then the time from the input's arrival to the result. So a warp has whole rows of
weights, and exchanges nothing with another. The matrix units would want the input eight times over.
Instead, 256 columns of it are cut into 8 pieces, and so are those of each row of weights. Of the
8 x 8 products of pieces, the diagonal adds up to the result, and no thread loads anything twice.

Weights and sums are [warps, rows x pieces, ...], and inputs [warps, columns, pieces].
"""

import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from sapwood.kernels.cuda.hopper import barrier
from sapwood.kernels.cuda.launch import Launcher, await_inputs
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.pointwise import activate, activate_gate
from sapwood.kernels.cuda.shapes.products import DiagonalShape
from sapwood.kernels.cuda.staged import indices_of
from sapwood.kernels.cuda.stagger import Stagger, await_turn
from sapwood.kernels.interface import Norm


def multiply_diagonal(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    norm: Norm | None,
    ending: Ending,
    shape: DiagonalShape,
) -> Tensor:
    bias, gated, activation, residual, _ = ending
    out = ending.result(x, 1, len(weight))
    block_out = shape.warp_rows * shape.num_warps
    launch(
        diagonal_product_kernel,
        (cdiv(len(weight), block_out),),
        *(x, weight, bias, norm and norm.weight, residual, out, norm.eps if norm else 0.0),
        *(out.shape[1], x.shape[1], 1 + gated, activation, *shape),
        *Stagger.of(launch.card, block_out * x.nbytes),
        num_warps=shape.num_warps,
    )
    return out


@gluon.jit(do_not_specialize=["gap_cycles", "num_staggered"])
def diagonal_product_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    out_width: tl.tensor,
    IN_WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    gap_cycles: tl.tensor,
    num_staggered: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """A warp's ROWS are those of each half in turn."""
    await_turn(gap_cycles, num_staggered, DEPENDENT)
    share: tl.constexpr = ROWS // HALVES
    product: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    left: tl.constexpr = gl.DotOperandLayout(0, product, 8)
    right: tl.constexpr = gl.DotOperandLayout(1, product, 8)
    ends: tl.constexpr = gl.BlockedLayout([1, share], [1, 32], [WARPS, 1], [1, 0])

    first = gl.program_id(0) * WARPS * share
    warps, lines, columns = indices_of(WARPS, 8 * ROWS, 32, left)
    rows = gl.minimum(first + warps * share + lines // 8 % share, out_width - 1)
    row_ptrs = weight_ptr + (rows + lines // (8 * share) * out_width).to(gl.int64) * IN_WIDTH
    weights = _load_steps(row_ptrs, columns + lines % 8 * 32, IN_WIDTH, "evict_first")
    warps, columns, pieces = indices_of(WARPS, 32, 8, right)
    columns += pieces * 32 + 0 * warps
    if norm_ptr is not None:
        norms = _load_steps(norm_ptr, columns, IN_WIDTH, "")
    outputs = first + gl.arange(0, WARPS, gl.SliceLayout(1, ends))[:, None] * share
    outputs += gl.arange(0, share, gl.SliceLayout(0, ends))[None, :]
    bias, up_bias = 0.0, 0.0
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + outputs, outputs < out_width)
        up_bias = gl.load(bias_ptr + (HALVES - 1) * out_width + outputs, outputs < out_width)
    await_inputs(DEPENDENT)

    inputs = _load_steps(x_ptr, columns, IN_WIDTH, "")
    if residual_ptr is not None:
        residual = gl.load(residual_ptr + outputs, outputs < out_width)
    for _ in range(out_width, 0):  # never; or ptxas starts some loads only once others end
        barrier()
    scale = 1.0
    if norm_ptr is not None:
        inputs, scale = _norm(inputs, norms, eps, IN_WIDTH, ends, product, left, right)
    y = _multiply(weights, inputs, product)
    if HALVES == 2:
        gate, up = y.reshape(WARPS, 2, share).permute(0, 2, 1).split()
        gate, up = gl.convert_layout(gate, ends) * scale, gl.convert_layout(up, ends) * scale
        y = activate_gate(gate + bias, up + up_bias, ACTIVATION)
    else:
        y = activate(gl.convert_layout(y, ends) * scale + bias, ACTIVATION)
    if residual_ptr is not None:
        y += residual
    gl.store(out_ptr + outputs, y, outputs < out_width)


@gluon.jit
def _load_steps(
    pointers: tl.tensor, columns: tl.tensor, IN_WIDTH: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tuple:
    steps: tl.tuple = ()
    for start in gl.static_range(0, IN_WIDTH, 256):
        inside = columns < IN_WIDTH - start
        steps += (gl.load(pointers + columns + start, inside, 0.0, eviction_policy=EVICTION),)
    return steps


@gluon.jit
def _norm(
    inputs: tl.tuple,
    norms: tl.tuple,
    eps: tl.tensor,
    IN_WIDTH: tl.constexpr,
    ENDS: tl.constexpr,
    PRODUCT: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
) -> tl.tuple:
    """The inputs, and what is left to multiply the sums by.

    Scaling the sums saves a wait, but float16 might not hold the unscaled inputs.
    """
    dtype: tl.constexpr = inputs[0].dtype
    warps: tl.constexpr = inputs[0].shape[0]
    as_weights: tl.tuple = ()
    for step in gl.static_range(len(inputs)):
        twice = gl.join(inputs[step], inputs[step]).permute(0, 3, 2, 1).reshape(warps, 16, 32)
        as_weights += (gl.convert_layout(twice, LEFT),)
    scale = gl.rsqrt(_multiply(as_weights, inputs, PRODUCT).split()[0] / IN_WIDTH + eps)
    normed: tl.tuple = ()
    if dtype == gl.float16:
        scale = gl.convert_layout(scale, gl.SliceLayout(1, gl.SliceLayout(2, RIGHT)))[:, None, None]
        for step in gl.static_range(len(inputs)):
            normed += ((inputs[step] * scale * norms[step]).to(dtype),)
        left_over = 1.0
    else:
        for step in gl.static_range(len(inputs)):
            normed += ((inputs[step] * norms[step]).to(dtype),)
        left_over = gl.convert_layout(scale, gl.SliceLayout(1, ENDS))[:, None]
    return normed, left_over


@gluon.jit
def _multiply(weights: tl.tuple, inputs: tl.tuple, PRODUCT: tl.constexpr) -> tl.tensor:
    """[warps, rows]"""
    warps: tl.constexpr = weights[0].shape[0]
    height: tl.constexpr = weights[0].shape[1]
    # Two rows fill one instruction, which would wait for the one before. So steps take turns.
    sums = (gl.full([warps, height, 8], 0, gl.float32, PRODUCT),) * (2 if height == 16 else 1)
    for step in gl.static_range(len(inputs)):
        sums = sums[1:] + (mma_v2(weights[step], inputs[step], sums[0]),)  # noqa: RUF005
    _, lines, pieces = indices_of(warps, height, 8, PRODUCT)
    diagonals = gl.where(lines % 8 == pieces, sums[0] + sums[1] if height == 16 else sums[0], 0.0)
    return gl.sum(diagonals.reshape(warps, height // 8, 64), 2)
