"""Fills two rings in shared memory: *stages* of inputs, and *slots* of weights.

A slot may be freed once it is widened, so a few keep up with the largest stages. Each turn has a
barrier for its slot being filled, and that of a step's first turn stands for the stage too.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from sapwood.kernels.cuda.hopper import async_load, bulk_load
from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.strips.geometry import (
    BLOCK,
    HALF,
    NUM_CONSUMERS,
    STRIP,
    Plane,
    first_row_of,
    height_of,
    place_of_tile,
    plane_of,
    weight_rows,
)
from sapwood.kernels.cuda.strips.marks import await_taken, find_marks
from sapwood.kernels.cuda.strips.schedule import first_piece, next_piece

LOADER_WARPS = tl.constexpr(2)  # of weights


@gluon.jit
def load_inputs(
    ring: tl.tuple,
    work: tl.tuple,
    x_boxes: tma.tensor_descriptor,
    rows: tl.tuple,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Nothing is stored until some of these have been multiplied, so only this has to wait."""
    inputs, _, filled = ring
    marks = find_marks()
    box_rows: tl.constexpr = inputs.shape[1]
    height = height_of(rows, T)
    piece, count = first_piece(work, T.num_steps), 0
    await_inputs(DEPENDENT)
    while piece[0] < work[0] * T.num_steps:
        first_row = first_row_of(place_of_tile(piece, work, T)[0], rows, T)
        for step in range(piece[0], piece[1]):
            stage = count % T.num_stages
            if count >= T.num_stages:
                first_turn = (count - T.num_stages + T.frees_early) * NUM_CONSUMERS
                for consumer in gl.static_range(NUM_CONSUMERS):
                    await_taken(marks, first_turn + consumer, T)
            arrival = filled.index(count * NUM_CONSUMERS % T.num_turns)
            for i in gl.static_range(len(T.heights)):  # Gluon expects only constant sizes
                mbarrier.expect(arrival, T.heights[i] * T.depth * BLOCK * 2, height == T.heights[i])
            for box in range(height // box_rows):
                for i in gl.static_range(2 * T.depth):
                    column = step % T.num_steps * (T.depth * BLOCK) + i * HALF
                    own = inputs.index((stage * 2 * T.depth + i) * (T.block_rows // box_rows) + box)
                    bulk_load(x_boxes, [first_row + box * box_rows, column], arrival, own)
            count += 1
        piece = next_piece(piece, work, T.num_steps)


@gluon.jit
def load_weights(ring: tl.tuple, work: tl.tuple, planes: tl.tuple, T: tl.constexpr) -> None:
    """The copy engine takes the first plane, and threads the others, which may have any strides."""
    _, buffers, filled = ring
    marks = find_marks()
    piece, count = first_piece(work, T.num_steps), 0
    while piece[0] < work[0] * T.num_steps:
        first_strip = place_of_tile(piece, work, T)[1]
        for step in range(piece[0], piece[1]):
            # Asking for more at once would only hold up other kernels' loads.
            earlier = count - (T.steps_in_flight - 1) * NUM_CONSUMERS - 1
            if earlier >= 0:
                mbarrier.wait(filled.index(earlier % T.num_turns), earlier // T.num_turns & 1)
            for consumer in gl.static_range(NUM_CONSUMERS):
                slot = count % T.num_slots
                await_taken(marks, count - T.num_slots, T)
                arrival = filled.index(count % T.num_turns)
                mbarrier.expect(arrival, T.depth * planes[0].block_type.nbytes)
                for i in gl.static_range(tl.constexpr(T.depth)):
                    own = slot * T.depth + i
                    place = first_strip + consumer, step % T.num_steps * T.depth + i
                    _copy_in_bulk(buffers[0].index(own), planes[0], place, arrival, plane_of(T, 0))
                    for p in gl.static_range(1, len(planes)):
                        _copy(buffers[p].index(own), planes[p], place, plane_of(T, p), T)
                if len(planes) > 1:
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
