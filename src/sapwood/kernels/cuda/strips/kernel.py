"""Sets up a program's shared memory, and gives each group of warps its job."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sapwood.kernels.cuda.launch import release_next
from sapwood.kernels.cuda.strips.consuming import consume
from sapwood.kernels.cuda.strips.geometry import (
    HALF,
    NUM_CONSUMERS,
    STRIP,
    Plane,
    height_of,
    plane_of,
)
from sapwood.kernels.cuda.strips.loading import LOADER_WARPS, load_inputs, load_weights
from sapwood.kernels.cuda.strips.marks import make_marks


@gluon.jit(do_not_specialize=["num_rows", "height", "num_shared", "share"])
def strip_product_kernel(
    x_boxes: tma.tensor_descriptor,
    first_plane: tma.tensor_descriptor,
    other_planes: tl.tuple,
    factors_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    num_rows: tl.tensor,
    height: tl.tensor,
    num_shared: tl.tensor,
    share: tl.tensor,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A stage of inputs is [halves of blocks, rows, columns], and is copied in *boxes* of rows."""
    release_next(DEPENDENT)
    box_rows: tl.constexpr = x_boxes.block_shape[0]
    num_boxes: tl.constexpr = T.num_stages * T.depth * 2 * T.block_rows // box_rows
    inputs = gl.allocate_shared_memory(x_boxes.dtype, [num_boxes, box_rows, HALF], x_boxes.layout)
    num_strips: tl.constexpr = T.num_slots * T.depth
    box: tl.constexpr = first_plane.block_shape
    first_shape: tl.constexpr = [num_strips, box[0], box[1], box[2], box[3]]
    buffers: tl.tuple = (gl.allocate_shared_memory(gl.int32, first_shape, first_plane.layout),)
    for p in gl.static_range(1, 1 + len(other_planes)):
        buffers += (_allocate(plane_of(T, p), num_strips),)
    num_copiers: tl.constexpr = 1 + 32 * LOADER_WARPS * (len(other_planes) > 0)
    filled = gl.allocate_shared_memory(gl.int64, [T.num_turns, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(tl.constexpr(T.num_turns)):
        mbarrier.init(filled.index(i), count=num_copiers + (i % NUM_CONSUMERS == 0))
    make_marks(T)
    rows = num_rows, height
    work = gl.cdiv(num_rows, height_of(rows, T)) * T.num_out_blocks, num_shared, share
    ends = rows, bias_ptr, residual_ptr, out_ptr, parts_ptr, arrivals_ptr
    planes = (first_plane,) + other_planes  # noqa: RUF005
    ring = inputs, buffers, filled
    gl.warp_specialize(
        [
            (consume, (ring, work, factors_ptr, ends, gl.constexpr(0), WIDEN, T)),
            (consume, (ring, work, factors_ptr, ends, gl.constexpr(1), WIDEN, T)),
            (load_weights, (ring, work, planes, T)),
            (load_inputs, (ring, work, x_boxes, rows, T, DEPENDENT)),
        ],
        [4, LOADER_WARPS if len(other_planes) > 0 else 1, 1],
        [224, 56, 56],  # registers of a thread
    )


@gluon.jit
def _allocate(P: tl.constexpr, NUM_STRIPS: tl.constexpr) -> gl.shared_memory_descriptor:
    shape: tl.constexpr = [NUM_STRIPS, STRIP, tl.constexpr(P.width)]
    return gl.allocate_shared_memory(gl.int32, shape, _shared_layout(P))


@gluon.constexpr_function
def _shared_layout(plane: Plane) -> gl.SwizzledSharedLayout:
    if plane.span:
        return gl.SwizzledSharedLayout(4, 32 // plane.width, plane.width // 4, [1, 0])
    return gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
