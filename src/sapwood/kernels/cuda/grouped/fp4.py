"""Experts of 4-bit floats.

Three consumers share a tile's pairs, and each widens a *strip* of 64 rows of its weights, which go
on the matrix units' left. So a tile pays only for the power of two that holds its pairs.

A decoding step has only a few tiles for each program, so many would stand idle while the last ones
end. Instead `down` *follows* `up` onto each processor that is free. `up` counts what it has stored
for each expert, and `down` waits for it to end only when it meets an expert that is not complete.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sapwood.kernels.cuda.fp4_tiles import twice, widen_words
from sapwood.kernels.cuda.grouped.board import await_tile, make_board, next_tile, post_tile
from sapwood.kernels.cuda.grouped.ring import ROWS_LAYOUT, SWIZZLED, store_rows
from sapwood.kernels.cuda.grouped.tiles import first_tile, pairs_of
from sapwood.kernels.cuda.hopper import async_load, barrier
from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both, release_next
from sapwood.kernels.cuda.planar.tiles import BLOCK_IN, activate_tile, tile_rows
from sapwood.kernels.cuda.rings import make_barriers, sums_layout

STRIP = tl.constexpr(64)
NUM_CONSUMERS = tl.constexpr(3)
_MIN_ROWS = tl.constexpr(16)
_COPIED_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_COPIED_SCALES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_SHARED_WORDS = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 1, [1, 0]))
_SHARED_SCALES = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# A thread has the words that widen into its own share of a product's left side.
_HELD_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 16],
    )
)


@gluon.jit(do_not_specialize=["num_tokens"])
def grouped_fp4_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_taken_ptr: tl.tensor,
    num_stored_ptr: tl.tensor | None,
    AWAITED: tl.constexpr,
    GROUP: tl.constexpr,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`num_stored` has each expert's pairs x blocks of outputs. A follower needs AWAITED blocks."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    num_strips: tl.constexpr = T.num_stages * NUM_CONSUMERS
    ring = (
        gl.allocate_shared_memory(dtype, [T.num_stages, T.block_rows, BLOCK_IN], SWIZZLED),
        gl.allocate_shared_memory(gl.int32, [num_strips, STRIP, 16], _SHARED_WORDS),
        gl.allocate_shared_memory(gl.int32, [num_strips * 32 // GROUP, STRIP], _SHARED_SCALES),
        make_barriers(T.num_stages, 128),  # each loading thread
        make_barriers(T.num_stages, NUM_CONSUMERS),
    )
    board, lists = make_board(), (counts_ptr, lists_ptr, num_tokens, num_taken_ptr)
    if AWAITED:  # `up` has waited for the lists, and acquiring anything makes L1 current
        release_next(DEPENDENT)
        gl.atomic_add(num_stored_ptr, 0, sem="acquire")
    else:
        await_inputs_for_both(DEPENDENT)
    sources = x_ptr, values_ptr, scales_ptr
    gl.warp_specialize(
        [
            (_consume, (ring, board, lists, factors_ptr, bias_ptr, out_ptr, gl.constexpr(0), T)),
            (_consume, (ring, board, lists, factors_ptr, bias_ptr, out_ptr, gl.constexpr(1), T)),
            (_consume, (ring, board, lists, factors_ptr, bias_ptr, out_ptr, gl.constexpr(2), T)),
            (_load, (ring, board, lists, sources, num_stored_ptr, AWAITED, T)),
        ],
        [4, 4, 4],
        [144, 144, 80],
    )


@gluon.jit
def _load(
    ring: tl.tuple,
    board: tl.tuple,
    lists: tl.tuple,
    sources: tl.tuple,
    num_stored_ptr: tl.tensor | None,
    AWAITED: tl.constexpr,
    T: tl.constexpr,
) -> None:
    tile, search = first_tile(lists, gl.program_id(0), T)
    turn = gl.to_tensor(0)
    last_expert, last_size = gl.to_tensor(0), gl.to_tensor(0)
    while tile[3] > 0:
        post_tile(board, turn, tile)
        if AWAITED:  # noqa: SIM102
            if gl.atomic_add(num_stored_ptr + tile[0], 0, sem="acquire") < search[1] * AWAITED:
                await_inputs(True)
        for halving in gl.static_range((T.block_rows // _MIN_ROWS).bit_length()):
            if _takes(tile, T.block_rows >> halving):
                pairs = pairs_of(lists, tile, 0, T.block_rows >> halving)
                _load_tile(ring, tile, turn, pairs, sources, T)
        # The consumers have released a step of this tile, and so have stored the one before.
        if num_stored_ptr is not None and not AWAITED and T.num_steps > T.num_stages:
            gl.atomic_add(num_stored_ptr + last_expert, last_size, sem="release")
        last_expert, last_size = tile[0], tile[3]
        tile, search = next_tile(lists, search, T)
        turn += 1
    post_tile(board, turn, tile)
    if AWAITED:  # so that its end implies that of `up`
        await_inputs(True)


@gluon.jit
def _load_tile(
    ring: tl.tuple,
    tile: tl.tuple,
    turn: tl.tensor,
    pairs: tl.tensor,
    sources: tl.tuple,
    T: tl.constexpr,
) -> None:
    inputs, words, scales, filled, emptied = ring
    x_ptr, values_ptr, scales_ptr = sources
    num_parts: tl.constexpr = scales.shape[0] // words.shape[0]  # words of scales to a row
    num_weight_rows: tl.constexpr = T.halves * T.out_width
    columns = gl.arange(0, BLOCK_IN, gl.SliceLayout(0, ROWS_LAYOUT))[None, :]
    word_rows = gl.arange(0, STRIP, gl.SliceLayout(1, _COPIED_WORDS))[:, None]
    word_columns = gl.arange(0, 16, gl.SliceLayout(0, _COPIED_WORDS))[None, :]
    x_ptrs = x_ptr + (pairs // T.pairs_per_row).to(gl.int64) * T.in_width + columns
    stage, lap = _first_stage(turn, T)
    for i in range(T.num_steps):
        block = tile[0] * T.num_steps + i
        mbarrier.wait(emptied.index(stage), lap ^ 1)
        for consumer in gl.static_range(NUM_CONSUMERS):
            own = stage * NUM_CONSUMERS + consumer
            places = _weight_rows(tile, consumer, word_rows, T) * 16 + word_columns
            first_word = block.to(gl.int64) * num_weight_rows * 16
            async_load(words.index(own), values_ptr + first_word + places)
            rows = _weight_rows(tile, consumer, gl.arange(0, STRIP, _COPIED_SCALES), T)
            for part in gl.static_range(num_parts):
                first = (block * num_parts + part).to(gl.int64) * num_weight_rows
                async_load(scales.index(own * num_parts + part), scales_ptr + first + rows)
        inside = (pairs >= 0) & (columns < T.in_width - i * BLOCK_IN)
        async_load(inputs.index(stage).slice(0, pairs.shape[0]), x_ptrs + i * BLOCK_IN, inside)
        async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
        stage, lap = _next_stage(stage, lap, T)


@gluon.jit
def _first_stage(turn: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """That of a program's tile, and the parity of its lap around the ring."""
    step = turn * T.num_steps
    return step % T.num_stages, step // T.num_stages & 1


@gluon.jit
def _next_stage(stage: tl.tensor, lap: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Without dividing, since every instruction of a step takes time from widening."""
    is_last = stage == T.num_stages - 1
    return gl.where(is_last, 0, stage + 1), lap ^ is_last.to(gl.int32)


@gluon.jit
def _takes(tile: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    """Whether that is the least power of two that holds its pairs."""
    size = gl.maximum(tile[3], _MIN_ROWS)
    return (size <= ROWS) & (2 * size > ROWS)


@gluon.jit
def _consume(
    ring: tl.tuple,
    board: tl.tuple,
    lists: tl.tuple,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    CONSUMER: tl.constexpr,
    T: tl.constexpr,
) -> None:
    turn = gl.to_tensor(0)
    tile = await_tile(board, turn)
    while tile[3] > 0:
        for halving in gl.static_range((T.block_rows // _MIN_ROWS).bit_length()):
            if _takes(tile, T.block_rows >> halving):
                pairs = pairs_of(lists, tile, 0, T.block_rows >> halving)
                y = _multiply(ring, tile, turn, factors_ptr, bias_ptr, CONSUMER, pairs.shape[0], T)
                store_rows(out_ptr, y, pairs, _strip_of(tile, CONSUMER) * y.shape[1], T)
        turn += 1
        tile = await_tile(board, turn)


@gluon.jit
def _multiply(
    ring: tl.tuple,
    tile: tl.tuple,
    turn: tl.tensor,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    CONSUMER: tl.constexpr,
    ROWS: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """[ROWS, a strip's outputs]"""
    inputs, filled, emptied = ring[0], ring[3], ring[4]
    layout: tl.constexpr = sums_layout(ROWS)
    rows = _weight_rows(tile, CONSUMER, gl.arange(0, STRIP, gl.SliceLayout(1, layout)), T)
    rows += tile[0] * T.halves * T.out_width
    factors = gl.load(factors_ptr + rows)  # now, so that the end waits for no memory
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + rows)
    y = gl.zeros((STRIP, ROWS), gl.float32, layout)
    stage, lap = _first_stage(turn, T)
    for _ in range(T.num_steps):
        mbarrier.wait(filled.index(stage), lap)
        left = _widen_strip(ring, stage * NUM_CONSUMERS + CONSUMER)
        left = gl.convert_layout(left, gl.DotOperandLayout(0, layout, 2), assert_trivial=True)
        right = inputs.index(stage).slice(0, ROWS).permute((1, 0))
        started = warpgroup_mma(left, right, y, is_async=True)
        # If a product that reads registers outlived its step, the assembler would serialise all.
        y = warpgroup_mma_wait(0, deps=[started])
        barrier()  # one thread then speaks for all four warps
        mbarrier.arrive(emptied.index(stage))
        stage, lap = _next_stage(stage, lap, T)
    y *= factors[:, None]
    if bias_ptr is not None:
        y += bias.to(gl.float32)[:, None]
    return activate_tile(y, T.halves > 1, tl.constexpr(T.activation))


@gluon.jit
def _widen_strip(ring: tl.tuple, index: tl.tensor) -> tl.tensor:
    inputs, words, scales = ring[0], ring[1], ring[2]
    by_row: tl.constexpr = gl.SliceLayout(1, _HELD_WORDS)
    r = gl.arange(0, 16, gl.SliceLayout(0, _HELD_WORDS))[None, :] % 4
    if scales.shape[0] == words.shape[0]:
        first = twice(scales.index(index).load(by_row)[:, None] >> 8 * r)
        last = first
    else:
        low, high = scales.index(2 * index).load(by_row), scales.index(2 * index + 1).load(by_row)
        both = gl.where(r < 2, low[:, None], high[:, None]) >> r % 2 * 16
        first, last = twice(both), twice(both >> 8)
    by_word = first.reshape(STRIP, 4, 4), last.reshape(STRIP, 4, 4)
    return widen_words(words.index(index).load(_HELD_WORDS), by_word, inputs.dtype)


@gluon.jit
def _strip_of(tile: tl.tuple, CONSUMER: tl.constexpr) -> tl.tensor:
    return tile[1] * NUM_CONSUMERS + CONSUMER


@gluon.jit
def _weight_rows(
    tile: tl.tuple, CONSUMER: tl.constexpr, indices: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    return tile_rows(_strip_of(tile, CONSUMER), indices, STRIP, T.out_width, T.halves > 1)
