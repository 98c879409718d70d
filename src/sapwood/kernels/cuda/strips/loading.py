"""Fills a ring of *stages* in shared memory, one for each step, as fast as they are emptied."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from sapwood.kernels.cuda.hopper import async_load, bulk_load
from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.rings import await_room
from sapwood.kernels.cuda.strips.geometry import (
    BLOCK,
    STRIP,
    Plane,
    corner_of,
    plane_of,
    weight_rows,
)
from sapwood.kernels.cuda.strips.schedule import first_piece, next_piece

LOADER_WARPS = tl.constexpr(2)  # of weights


@gluon.jit
def load_inputs(
    ring: tl.tuple,
    work: tl.tuple,
    x_blocks: tma.tensor_descriptor,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Nothing is stored until some of these have been multiplied, so only this has to wait."""
    inputs, _, filled, emptied = ring
    piece, count = first_piece(work, T.num_steps), 0
    await_inputs(DEPENDENT)
    while piece[0] < work[0] * T.num_steps:
        first_row = corner_of(piece, work, T)[0]
        for step in range(piece[0], piece[1]):
            stage = count % T.num_stages
            await_room(emptied, count, T)
            mbarrier.expect(filled.index(stage), T.depth * x_blocks.block_type.nbytes)
            for i in gl.static_range(tl.constexpr(T.depth)):
                corner = [first_row, (step % T.num_steps * T.depth + i) * BLOCK]
                bulk_load(x_blocks, corner, filled.index(stage), inputs.index(stage * T.depth + i))
            count += 1
        piece = next_piece(piece, work, T.num_steps)


@gluon.jit
def load_weights(ring: tl.tuple, work: tl.tuple, planes: tl.tuple, T: tl.constexpr) -> None:
    """The copy engine takes the first plane, and threads the others, which may have any strides."""
    _, buffers, filled, emptied = ring
    piece, count = first_piece(work, T.num_steps), 0
    while piece[0] < work[0] * T.num_steps:
        first_strip = corner_of(piece, work, T)[1]
        for step in range(piece[0], piece[1]):
            await_room(emptied, count, T)
            arrival = filled.index(count % T.num_stages)
            mbarrier.expect(arrival, T.depth * T.num_consumers * planes[0].block_type.nbytes)
            for consumer in gl.static_range(tl.constexpr(T.num_consumers)):
                for i in gl.static_range(tl.constexpr(T.depth)):
                    own = (count % T.num_stages * T.depth + i) * T.num_consumers + consumer
                    place = first_strip + consumer, step % T.num_steps * T.depth + i
                    _copy_in_bulk(buffers[0].index(own), planes[0], place, arrival, plane_of(T, 0))
                    for p in gl.static_range(1, len(planes)):
                        _copy(buffers[p].index(own), planes[p], place, plane_of(T, p), T)
            async_copy.mbarrier_arrive(arrival, increment_count=False)
            count += 1
        piece = next_piece(piece, work, T.num_steps)


@gluon.jit
def _copy_in_bulk(
    buffer: gl.shared_memory_descriptor,
    words: tma.tensor_descriptor,
    place: tl.tuple,
    arrival: gl.shared_memory_descriptor,
    P: tl.constexpr,
) -> None:
    """`words` describes [blocks, halves, rows, words], or has one block of whole rows."""
    strip, block = place
    if P.block_stride == P.width:
        bulk_load(words, [0, 0, strip * buffer.shape[2], block * P.width], arrival, buffer)
    else:
        bulk_load(words, [block, 0, strip * buffer.shape[2], 0], arrival, buffer)


@gluon.jit
def _copy(
    buffer: gl.shared_memory_descriptor,
    words_ptr: tl.tensor,
    place: tl.tuple,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """One block of one strip. Zeros pad it."""
    strip, block = place
    layout: tl.constexpr = _copied_layout(P)
    rows, inside = weight_rows(strip, gl.arange(0, STRIP, gl.SliceLayout(1, layout))[:, None], T)
    words = gl.arange(0, P.width, gl.SliceLayout(0, layout))[None, :]
    if P.repeat > 1:
        indices = (block * P.width + words) // P.repeat
        block, words = indices // P.width, indices % P.width
    if P.length * P.repeat < T.num_steps * T.depth * P.width:
        inside = inside & (block * P.width + words < P.length)
    places = rows * P.row_stride + block * P.block_stride + words * P.word_stride
    async_load(buffer, words_ptr + places, inside)


@gluon.constexpr_function
def _copied_layout(plane: Plane) -> gl.BlockedLayout:
    size = 4 if plane.span else 1
    across = plane.width // size
    return gl.BlockedLayout([1, size], [32 // across, across], [LOADER_WARPS.value, 1], [1, 0])
