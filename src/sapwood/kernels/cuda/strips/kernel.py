"""Sets up a program's shared memory, and gives each group of warps its job."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from sapwood.kernels.cuda.launch import release_next
from sapwood.kernels.cuda.rings import make_barriers
from sapwood.kernels.cuda.strips.consuming import consume
from sapwood.kernels.cuda.strips.geometry import BLOCK, STRIP, Plane, StripTiling, plane_of
from sapwood.kernels.cuda.strips.loading import LOADER_WARPS, load_inputs, load_weights

LOADER_REGISTERS = tl.constexpr(56)


@gluon.jit(do_not_specialize=["num_rows", "num_shared", "share"])
def strip_product_kernel(
    x_blocks: tma.tensor_descriptor,
    first_plane: tma.tensor_descriptor,
    other_planes: tl.tuple,
    factors_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    num_rows: tl.tensor,
    num_shared: tl.tensor,
    share: tl.tensor,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    num_blocks: tl.constexpr = T.num_stages * T.depth
    num_strips: tl.constexpr = num_blocks * T.num_consumers
    inputs_shape: tl.constexpr = [num_blocks, x_blocks.block_shape[0], BLOCK]
    inputs = gl.allocate_shared_memory(x_blocks.dtype, inputs_shape, x_blocks.layout)
    box: tl.constexpr = first_plane.block_shape
    first_shape: tl.constexpr = [num_strips, box[0], box[1], box[2], box[3]]
    buffers: tl.tuple = (gl.allocate_shared_memory(gl.int32, first_shape, first_plane.layout),)
    for p in gl.static_range(1, 1 + len(other_planes)):
        buffers += (_allocate(plane_of(T, p), num_strips),)
    filled = make_barriers(T.num_stages, 32 * LOADER_WARPS + 2)  # each thread, and two bulk copies
    ring = inputs, buffers, filled, make_barriers(T.num_stages, T.num_consumers)
    work = (num_rows + T.block_rows - 1) // T.block_rows * T.num_out_blocks, num_shared, share
    ends = num_rows, factors_ptr, bias_ptr, residual_ptr, out_ptr, parts_ptr, arrivals_ptr
    given = ring, work, x_blocks, (first_plane,) + other_planes, ends  # noqa: RUF005
    num_jobs: tl.constexpr = T.num_consumers + 2
    gl.warp_specialize(
        [(_do_job, (given, job, WIDEN, T, DEPENDENT)) for job in (0, 1, 2, 3, 4)[:num_jobs]],
        _later_warps(T),
        _later_registers(T),
    )


@gluon.jit
def _do_job(
    given: tl.tuple,
    JOB: tl.constexpr,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    ring, work, x_blocks, planes, ends = given
    if T.num_consumers > JOB:
        consume(ring, work, ends, JOB, WIDEN, T)
    elif T.num_consumers == JOB:
        load_weights(ring, work, planes, T)
    else:
        load_inputs(ring, work, x_blocks, T, DEPENDENT)


@gluon.constexpr_function
def _later_warps(tiling: StripTiling) -> list[int]:
    """Of each job but the first."""
    return [4] * (tiling.num_consumers - 1) + [LOADER_WARPS.value, 1]


@gluon.constexpr_function
def _later_registers(tiling: StripTiling) -> list[int]:
    return [tiling.registers] * (tiling.num_consumers - 1) + [LOADER_REGISTERS.value] * 2


@gluon.jit
def _allocate(P: tl.constexpr, NUM_STRIPS: tl.constexpr) -> gl.shared_memory_descriptor:
    shape: tl.constexpr = [NUM_STRIPS, STRIP, tl.constexpr(P.width)]
    return gl.allocate_shared_memory(gl.int32, shape, _shared_layout(P))


@gluon.constexpr_function
def _shared_layout(plane: Plane) -> gl.SwizzledSharedLayout:
    if plane.span:
        return gl.SwizzledSharedLayout(4, 32 // plane.width, plane.width // 4, [1, 0])
    return gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
