"""The launch, and the kernel that gives each warp its job."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.hopper import barrier
from sapwood.kernels.cuda.launch import Launcher, await_inputs, release_next
from sapwood.kernels.cuda.paged.job import AttendJob
from sapwood.kernels.cuda.paged.records import KIND_INTS, NUM_PROGRAMS, NUM_TILES, TILES_AT
from sapwood.kernels.cuda.queued.consuming import consume
from sapwood.kernels.cuda.queued.fetching import fetch_pages
from sapwood.kernels.cuda.queued.geometry import (
    BOX_ROWS,
    EMPTIED,
    NOTICED,
    SIZE,
    TILE_STAGES,
    QueuedGeometry,
    sign_at,
)
from sapwood.kernels.cuda.queued.taking import take_tiles
from sapwood.kernels.cuda.relay.geometry import PAGE
from sapwood.kernels.cuda.relay.kernel import describe
from sapwood.kernels.cuda.relay.rings import swizzled
from sapwood.kernels.cuda.tiles import TileKind


def attend(launch: Launcher, kind: TileKind, count: Tensor, job: AttendJob) -> None:
    """`count` is of the tiles that have been taken, and is 0 between launches."""
    shape = kind.shape
    geometry = QueuedGeometry(
        **job.geometry(kind.num_kv), block_rows=shape.block_rows, num_stages=shape.num_stages
    )
    pages = [describe(half, BOX_ROWS.value) for half in job.cache]
    launch(
        queued_kernel,
        (kind.num_programs,),
        *(*pages, job.layout, job.queries, count, *job.arguments, geometry),
        num_warps=shape.num_warps,
        maxnreg=72,  # so that the merge's programs can wait beside it
    )


@gluon.jit(do_not_specialize=["column"])
def queued_kernel(
    key_pages: tma.tensor_descriptor,
    value_pages: tma.tensor_descriptor,
    layout_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    count_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    part_weights_ptr: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    column: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    gates_ptr: tl.tensor | None,
    G: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Wide tiles have awaited the inputs, if there are any, and hold some of the processors."""
    release_next(DEPENDENT)
    ptx.do(".reg .pred is_high;")  # of `consuming`. It must come before every use.
    num_tiles = gl.load(layout_ptr + NUM_TILES) * G.num_kv
    work = num_tiles, layout_ptr, layout_ptr + gl.load(layout_ptr + TILES_AT)
    num_wide_tiles = gl.load(layout_ptr + KIND_INTS + NUM_TILES) * G.num_kv
    num_wide_programs = gl.minimum(num_wide_tiles, gl.load(layout_ptr + NUM_PROGRAMS))
    if gl.minimum(gl.program_id(0), gl.num_programs(0) - num_wide_programs) < num_tiles:
        # As the largest, it lies at the start of shared memory.
        shape: tl.constexpr = 2 * G.num_stages + 1, PAGE, SIZE
        memory = gl.allocate_shared_memory(key_pages.dtype, shape, swizzled(2))
        _make_barriers(G)
        inputs = queries_ptr, count_ptr, column
        outputs = scale, cap, sinks_ptr, gates_ptr, out_ptr, parts_ptr, part_weights_ptr
        gl.warp_specialize(
            [
                (consume, (memory, work, outputs, G)),
                (take_tiles, (memory, work, num_wide_programs, inputs, G)),
                (fetch_pages, (work, num_wide_programs, column, G)),
            ],
            [1, 1],
            [40, 40],
        )
    if gl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@gluon.jit
def _make_barriers(G: tl.constexpr) -> None:
    """A warp's threads each tell of their own queries, and each attending warp empties a stage."""
    thread = ptx.do("mov.u32 $0, %tid.x;")
    if thread <= TILE_STAGES + G.num_stages:
        sign = sign_at(thread, G)
        ptx.make_barrier(sign, gl.where(thread < TILE_STAGES, 32, 1))
        ptx.make_barrier(sign + EMPTIED, gl.num_warps())
        ptx.make_barrier(sign + NOTICED, 1)
    fence_async_shared()
    barrier()
