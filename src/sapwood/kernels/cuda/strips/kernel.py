"""Sets up a program's shared memory, and gives each group of warps its job."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sapwood.kernels.cuda.launch import release_next
from sapwood.kernels.cuda.strips.consuming import consume
from sapwood.kernels.cuda.strips.geometry import BLOCK, STRIP, Plane, StripTiling, plane_of
from sapwood.kernels.cuda.strips.loading import LOADER_WARPS, load_inputs, load_weights
from sapwood.kernels.cuda.strips.marks import make_marks

LOADER_REGISTERS = tl.constexpr(56)


@gluon.jit(do_not_specialize=["num_rows", "num_shared", "share"])
def strip_product_kernel(
    first_band: tma.tensor_descriptor,
    second_band: tma.tensor_descriptor | None,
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
    """Tensors have sizes that are powers of two, so a tile's rows may be in two *bands*."""
    release_next(DEPENDENT)
    x_bands: tl.tuple = (first_band,)
    if second_band is not None:
        x_bands += (second_band,)
    inputs = [_allocate_band(band, T.num_stages * T.depth) for band in x_bands]
    num_strips: tl.constexpr = T.num_slots * T.depth
    box: tl.constexpr = first_plane.block_shape
    first_shape: tl.constexpr = [num_strips, box[0], box[1], box[2], box[3]]
    buffers: tl.tuple = (gl.allocate_shared_memory(gl.int32, first_shape, first_plane.layout),)
    for p in gl.static_range(1, 1 + len(other_planes)):
        buffers += (_allocate(plane_of(T, p), num_strips),)
    num_copiers: tl.constexpr = 1 + 32 * LOADER_WARPS * (len(other_planes) > 0)
    filled = gl.allocate_shared_memory(gl.int64, [T.num_turns, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(tl.constexpr(T.num_turns)):
        mbarrier.init(filled.index(i), count=num_copiers + (i % T.num_consumers == 0))
    make_marks(T)
    work = (num_rows + T.block_rows - 1) // T.block_rows * T.num_out_blocks, num_shared, share
    ends = num_rows, bias_ptr, residual_ptr, out_ptr, parts_ptr, arrivals_ptr
    planes = (first_plane,) + other_planes  # noqa: RUF005
    given = (inputs, buffers, filled), work, x_bands, planes, factors_ptr, ends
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
    ring, work, x_bands, planes, factors_ptr, ends = given
    if T.num_consumers > JOB:
        consume(ring, work, factors_ptr, ends, gl.to_tensor(JOB), WIDEN, T)
    elif T.num_consumers == JOB:
        load_weights(ring, work, planes, T)
    else:
        load_inputs(ring, work, x_bands, ends[0], T, DEPENDENT)


@gluon.constexpr_function
def _later_warps(tiling: StripTiling) -> list[int]:
    """Of each job but the first."""
    weight_loaders = LOADER_WARPS.value if len(tiling.planes) > 1 else 1
    return [4] * (tiling.num_consumers - 1) + [weight_loaders, 1]


@gluon.constexpr_function
def _later_registers(tiling: StripTiling) -> list[int]:
    return [tiling.registers] * (tiling.num_consumers - 1) + [LOADER_REGISTERS.value] * 2


@gluon.jit
def _allocate_band(
    band: tma.tensor_descriptor, NUM_BLOCKS: tl.constexpr
) -> gl.shared_memory_descriptor:
    shape: tl.constexpr = [NUM_BLOCKS, band.block_shape[0], BLOCK]
    return gl.allocate_shared_memory(band.dtype, shape, band.layout)


@gluon.jit
def _allocate(P: tl.constexpr, NUM_STRIPS: tl.constexpr) -> gl.shared_memory_descriptor:
    shape: tl.constexpr = [NUM_STRIPS, STRIP, tl.constexpr(P.width)]
    return gl.allocate_shared_memory(gl.int32, shape, _shared_layout(P))


@gluon.constexpr_function
def _shared_layout(plane: Plane) -> gl.SwizzledSharedLayout:
    if plane.span:
        return gl.SwizzledSharedLayout(4, 32 // plane.width, plane.width // 4, [1, 0])
    return gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
