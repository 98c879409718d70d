"""The launch, and the kernel that gives each warp its job."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.launch import Launcher, await_inputs
from sapwood.kernels.cuda.paged.job import AttendJob
from sapwood.kernels.cuda.relay.consuming import consume
from sapwood.kernels.cuda.relay.fetching import fetch_pages, fetch_queries
from sapwood.kernels.cuda.relay.geometry import PAGE, ROWS, SLAB, RelayGeometry, share_of_work
from sapwood.kernels.cuda.relay.rings import new_ring, swizzled
from sapwood.kernels.cuda.tiles import TileKind


def attend(launch: Launcher, kind: TileKind, job: AttendJob) -> None:
    shape = kind.shape
    num_consumers = shape.block_rows // ROWS.value
    geometry = RelayGeometry(
        **job.geometry(kind.num_kv),
        num_consumers=num_consumers,
        block_rows=shape.block_rows,
        block_keys=shape.block_keys,
        num_buffers=shape.num_stages,
        query_buffers=shape.query_stages,
        lags=shape.lags,
    )
    launch(
        relay_kernel,
        (kind.num_programs,),
        *(job.layout, job.queries, *map(describe, job.cache), *job.arguments, geometry),
        num_warps=shape.num_warps,
        maxnreg=128 if num_consumers == 3 else 168,  # all that there are, which the warps reshare
    )


def describe(pages: Tensor, num_rows: int = PAGE.value) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(pages, [1, 1, num_rows, SLAB.value], swizzled(4))


@gluon.jit(do_not_specialize=["column"])
def relay_kernel(
    layout_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    key_pages: tma.tensor_descriptor,
    value_pages: tma.tensor_descriptor,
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
    """A program without tiles ends at once, and leaves its processor to narrow ones."""
    work = share_of_work(layout_ptr, G)
    if work[0] > 0:
        dtype: tl.constexpr = key_pages.dtype
        stored_size: tl.constexpr = G.key_size - G.value_size if G.latent else G.key_size
        rings = (
            new_ring(dtype, G.query_buffers, ROWS, G.num_consumers * G.key_size, G),
            new_ring(dtype, G.num_buffers, G.block_keys, stored_size, G),
            new_ring(dtype, G.num_buffers, G.block_keys, G.value_size, G),
        )
        fence_async_shared()
        inputs = queries_ptr, gates_ptr, key_pages, value_pages, column
        outputs = scale, cap, sinks_ptr, gates_ptr, out_ptr, parts_ptr, part_weights_ptr
        # After the jobs come the warps, and the registers of a thread, of all but the first.
        if G.num_consumers == 1:
            gl.warp_specialize(
                [
                    (consume, (work, rings, outputs, 0, G)),
                    (fetch_queries, (work, rings, inputs, G, DEPENDENT)),
                    (fetch_pages, (work, rings, inputs, G, DEPENDENT)),
                ],
                [2, 1],
                [24, 24],
            )
        elif G.num_consumers == 2:
            gl.warp_specialize(
                [
                    (consume, (work, rings, outputs, 0, G)),
                    (consume, (work, rings, outputs, 1, G)),
                    (fetch_queries, (work, rings, inputs, G, DEPENDENT)),
                    (fetch_pages, (work, rings, inputs, G, DEPENDENT)),
                ],
                [4, 2, 1],
                [240, 24, 24],
            )
        else:
            gl.warp_specialize(
                [
                    (consume, (work, rings, outputs, 0, G)),
                    (consume, (work, rings, outputs, 1, G)),
                    (consume, (work, rings, outputs, 2, G)),
                    (fetch_queries, (work, rings, inputs, G, DEPENDENT)),
                    (fetch_pages, (work, rings, inputs, G, DEPENDENT)),
                ],
                [4, 4, 2, 1],
                [160, 160, 32, 32],
            )
    elif gl.program_id(0) == 0:
        await_inputs(DEPENDENT)
