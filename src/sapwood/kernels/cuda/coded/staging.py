"""Brings the vector kernel's weights through a ring of *stages* in shared memory, a step in each.

The ring is full before the inputs exist, so memory stays busy from one kernel to the next.
`strips` is a program's first output, and the distance to that of its next turn.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sapwood.kernels.cuda.coded.tiling import (
    STRIP,
    copied_layout,
    count_stages,
    indices,
    lanes_layout,
    words_layout,
)
from sapwood.kernels.cuda.hopper import async_load, barrier


@gluon.jit
def open_ring(planes: tl.tuple, strips: tl.tuple, S: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """For a program in the section S."""
    ring: tl.tuple = ()
    for index in gl.static_range(len(planes)):
        ring += (_allocate(index, S, T),)
    for step in range(count_stages(T, S)):
        _fetch(ring, planes, strips, step, step, S, T)
        async_copy.commit_group()
    return ring


@gluon.jit
def take_step(
    ring: tl.tuple,
    planes: tl.tuple,
    strips: tl.tuple,
    step: tl.tensor,
    stage: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Its words, as `decoding` takes them, and the next stage. This one is refilled."""
    num_stages: gl.constexpr = count_stages(T, S)
    async_copy.wait_group(num_stages - 1)
    barrier()
    words: tl.tuple = ()
    for index in gl.static_range(len(ring)):
        words += _read(ring[index].index(stage), S.planes[index].num_words, T)
    # The first test is static: Triton 3.6 fails on a copy in a branch that is never taken.
    if num_stages < T.num_steps and step + num_stages < T.num_steps:
        barrier()
        _fetch(ring, planes, strips, step + num_stages, stage, S, T)
    async_copy.commit_group()
    return words, gl.where(stage + 1 < num_stages, stage + 1, 0)


@gluon.jit
def _allocate(INDEX: tl.constexpr, S: tl.constexpr, T: tl.constexpr) -> gl.shared_memory_descriptor:
    entries: gl.constexpr = 2 * T.num_units // S.planes[INDEX].num_blocks
    shape: gl.constexpr = (count_stages(T, S), entries, STRIP * S.planes[INDEX].num_words)
    return gl.allocate_shared_memory(gl.int32, shape, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _fetch(
    ring: tl.tuple,
    planes: tl.tuple,
    strips: tl.tuple,
    step: tl.tensor,
    stage: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    step = gl.to_tensor(step).to(gl.uint32)  # which divides faster
    chunk, strip = (step // T.num_strips).to(gl.int32), (step % T.num_strips).to(gl.int32)
    output = strips[0] + (strip >> T.halves - 1) * strips[1]
    rows = output + (strip & T.halves - 1) * T.out_width, S.num_rows // T.halves - output
    for index in gl.static_range(len(ring)):
        _copy(ring[index].index(stage), planes[index], chunk, rows, index, S, T)


@gluon.jit
def _copy(
    stage: gl.shared_memory_descriptor,
    plane: tl.tensor,
    chunk: tl.tensor,
    rows: tl.tuple,
    INDEX: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`rows` is the first, and how many there are from it on. Zeros pad them."""
    P: gl.constexpr = S.planes[INDEX]
    layout: gl.constexpr = copied_layout(T, P.num_words)
    entries, words = indices(stage.shape[0], 0, 2, layout), indices(stage.shape[1], 1, 2, layout)
    first = chunk * stage.shape[0]
    inside = words < rows[1] * P.num_words
    if T.num_blocks % (2 * T.num_units):
        inside &= entries < T.num_blocks // P.num_blocks - first
    plane += first * P.entry_stride + rows[0] * P.num_words
    async_load(stage, plane + entries * P.entry_stride + words, inside)


@gluon.jit
def _read(stage: gl.shared_memory_descriptor, NUM_WORDS: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    held: gl.constexpr = words_layout(T)
    per_unit: gl.constexpr = stage.shape[0] // T.num_units
    loaded = stage.load(lanes_layout(T, per_unit, NUM_WORDS))
    words: tl.tuple
    if NUM_WORDS == 8:
        first, second = loaded.reshape(T.num_units, 2, STRIP, 4, 1, 2).split()
        words = (gl.convert_layout(first, held), gl.convert_layout(second, held))
    else:
        loaded = loaded.reshape(
            T.num_units, per_unit, STRIP, min(4, NUM_WORDS), max(1, NUM_WORDS // 4)
        )
        words = (gl.convert_layout(loaded, held),)
    return words
