"""Brings the vector kernel's weights through a ring of *stages* in shared memory, a step in each.

The ring is full before the inputs exist, so memory stays busy from one kernel to the next.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sapwood.kernels.cuda.coded.tiling import count_stages, indices, stage_layout, words_layout
from sapwood.kernels.cuda.hopper import async_load, barrier


@gluon.jit
def open_ring(planes: tl.tuple, first: tl.tensor, S: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """For a program whose outputs start at `first`, in the section S."""
    ring: tl.tuple = ()
    for index in gl.static_range(len(planes)):
        ring += (_allocate(index, S, T),)
    for step in gl.static_range(count_stages(T, S)):
        _fetch(ring, planes, first, step, step, S, T)
        async_copy.commit_group()
    return ring


@gluon.jit
def take_step(
    ring: tl.tuple,
    planes: tl.tuple,
    first: tl.tensor,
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
        _fetch(ring, planes, first, step + num_stages, stage, S, T)
    async_copy.commit_group()
    return words, gl.where(stage + 1 < num_stages, stage + 1, 0)


@gluon.jit
def _allocate(INDEX: tl.constexpr, S: tl.constexpr, T: tl.constexpr) -> gl.shared_memory_descriptor:
    words: gl.constexpr = S.planes[INDEX].num_words
    rows: gl.constexpr = T.step_rows
    blocks: gl.constexpr = T.held_blocks
    shape: gl.constexpr = (count_stages(T, S), rows, blocks, min(4, words), max(1, words // 4))
    return gl.allocate_shared_memory(gl.int32, shape, stage_layout(words == 1))


@gluon.jit
def _fetch(
    ring: tl.tuple,
    planes: tl.tuple,
    first: tl.tensor,
    step: tl.tensor,
    stage: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    for index in gl.static_range(len(ring)):
        places, inside = _places(first, step, index, S, T)
        async_load(ring[index].index(stage), planes[index] + places, inside)


@gluon.jit
def _places(
    first: tl.tensor, step: tl.tensor, INDEX: tl.constexpr, S: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """Of a step's words in one plane, and whether they exist."""
    P: gl.constexpr = S.planes[INDEX]
    size: gl.constexpr = max(1, P.num_words // 4)
    layout: gl.constexpr = words_layout(T, size, P.num_words == 1)
    rows, blocks = indices(T.step_rows, 0, 4, layout), indices(T.held_blocks, 1, 4, layout)
    num_outputs: gl.constexpr = S.num_rows // T.halves
    runs = (first + step // T.halves * T.step_rows) // T.run_rows + rows // T.run_rows
    if num_outputs % (T.num_turns * T.step_rows):  # those past the end repeat the last
        runs = gl.minimum(runs, (num_outputs - 1) // T.run_rows)
    runs += step % T.halves * (num_outputs // T.run_rows)
    places = gl.minimum(blocks, T.num_blocks - 1) // P.num_blocks * P.entry_stride
    places += runs * (T.run_rows * P.num_words) + rows % T.run_rows * P.num_words
    if P.num_words > 1:
        places += indices(4, 2, 4, layout) * size + indices(size, 3, 4, layout)
    return places, blocks < T.num_blocks


@gluon.jit
def _read(stage: gl.shared_memory_descriptor, NUM_WORDS: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    loaded = stage.load(words_layout(T, max(1, NUM_WORDS // 4), NUM_WORDS == 1))
    words: tl.tuple
    held: gl.constexpr = words_layout(T, 4)
    if loaded.shape[3] == 2:
        first, second = loaded.split()
        words = (
            gl.convert_layout(first.reshape(T.step_rows, T.held_blocks, 4, 1), held),
            gl.convert_layout(second.reshape(T.step_rows, T.held_blocks, 4, 1), held),
        )
    else:
        words = (gl.convert_layout(loaded, held),)
    return words
