"""Sets up a program's ring, and fills it. A program takes the tiles that are a grid apart."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.language.extra.cuda import gdc_wait

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.hopper import bulk_load
from sapwood.kernels.cuda.launch import release_next
from sapwood.kernels.cuda.rings import make_barriers
from sapwood.kernels.cuda.tall.consuming import consume
from sapwood.kernels.cuda.tall.geometry import (
    BLOCK,
    RUN,
    STRIP,
    corner_of,
    count_tiles,
    emptied,
    first_weight_row,
)


@gluon.jit(do_not_specialize=["num_rows"])
def tall_product_kernel(
    x_blocks: tma.tensor_descriptor,
    weight_blocks: tma.tensor_descriptor,
    bias_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    storing: tl.tuple,
    num_rows: tl.tensor,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`storing` is empty, or what `store_heads` takes."""
    release_next(DEPENDENT)
    ring = (
        _allocate(x_blocks, T.num_stages * T.depth * T.num_consumers),
        _allocate(weight_blocks, T.num_stages * T.depth * T.num_parts + 1),
        make_barriers(T.num_stages, 1),
    )
    thread = ptx.do("mov.u32 $0, %tid.x;")
    if thread < T.num_stages:
        ptx.make_barrier(emptied(thread, T), gl.to_tensor(4 * T.num_consumers))
    fence_async_shared()
    sources, ends = (x_blocks, weight_blocks), (bias_ptr, out_ptr, storing)
    if T.num_consumers == 1:
        gl.warp_specialize(
            [
                (consume, (ring, num_rows, ends, gl.constexpr(0), T)),
                (_load, (ring, num_rows, sources, T)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (ring, num_rows, ends, gl.constexpr(0), T)),
                (consume, (ring, num_rows, ends, gl.constexpr(1), T)),
                (_load, (ring, num_rows, sources, T)),
            ],
            [4, 1],
            [232, 40],
        )


@gluon.jit
def _allocate(blocks: tma.tensor_descriptor, COUNT: tl.constexpr) -> gl.shared_memory_descriptor:
    shape: tl.constexpr = _stacked(COUNT, blocks.block_shape)
    return gl.allocate_shared_memory(blocks.dtype, shape, blocks.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def _load(ring: tl.tuple, num_rows: tl.tensor, sources: tl.tuple, T: tl.constexpr) -> None:
    """The first stages' weights are on their way before the inputs exist."""
    num_early: tl.constexpr = min(T.num_stages, T.num_steps)
    first_output = corner_of(gl.program_id(0), num_rows, T)[1]
    for step in range(num_early):
        _load_weights(ring, sources, step, step, first_output, T)
    gdc_wait()
    count = 0
    for tile in range(gl.program_id(0), count_tiles(num_rows, T), gl.num_programs(0)):
        first_row, first_output = corner_of(tile, num_rows, T)
        for step in range(T.num_steps):
            stage = count % T.num_stages
            if count >= num_early:
                _await_room(count, T)
                _load_weights(ring, sources, stage, step, first_output, T)
            for i in gl.static_range(tl.constexpr(T.depth)):
                for strip in gl.static_range(tl.constexpr(T.num_consumers)):
                    place = [first_row + strip * STRIP, (step * T.depth + i) * BLOCK]
                    to = ring[0].index((stage * T.depth + i) * T.num_consumers + strip)
                    bulk_load(sources[0], place, ring[2].index(stage), to)
            count += 1
    for stage in range(T.num_stages):  # so that a consumer that hung would end in an error
        _await_room(count + stage, T)


@gluon.jit
def _await_room(count: tl.tensor, T: tl.constexpr) -> None:
    ptx.wait(emptied(count % T.num_stages, T), count // T.num_stages + 1 & 1)


@gluon.jit
def _load_weights(
    ring: tl.tuple,
    sources: tl.tuple,
    stage: tl.tensor,
    step: tl.tensor,
    first_output: tl.tensor,
    T: tl.constexpr,
) -> None:
    """The stage's barrier is told of the inputs too."""
    _, weights, filled = ring
    num_rows: tl.constexpr = T.block_rows + T.num_parts * T.part_rows
    mbarrier.expect(filled.index(stage), 2 * T.depth * num_rows * BLOCK)
    for i in gl.static_range(tl.constexpr(T.depth)):
        column, block = (step * T.depth + i) * BLOCK, stage * T.depth + i
        for part in gl.static_range(tl.constexpr(T.num_parts)):
            place = [first_weight_row(first_output, part, T) // RUN, 0, 0, 0, column]
            to = weights.index(block * T.num_parts + part)
            bulk_load(sources[1], place, filled.index(stage), to)
