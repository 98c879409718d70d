"""Widens a consumer's strips, and has each multiplied in its turn."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sapwood.kernels.cuda.rings import sums_layout
from sapwood.kernels.cuda.strips.bands import FOURS, by_thread, in_bands, load_factors, times
from sapwood.kernels.cuda.strips.codings import scales_of
from sapwood.kernels.cuda.strips.ending import end_piece
from sapwood.kernels.cuda.strips.geometry import (
    BLOCK,
    HALF,
    NUM_CONSUMERS,
    STRIP,
    Plane,
    place_of_tile,
    plane_of,
)
from sapwood.kernels.cuda.strips.marks import find_marks, mark_taken
from sapwood.kernels.cuda.strips.schedule import first_piece, next_piece
from sapwood.kernels.cuda.strips.turns import let_next_in, take_tall_turn, take_turn

# [row, j, word]. It has the same meaning for every size, so planes broadcast. A thread's rows are
# 32 apart in it, and 8 apart for the matrix units.
_HELD = gl.constexpr(gl.BlockedLayout([1, 1, 1], [8, 4, 1], [4, 1, 1], [2, 1, 0]))


@gluon.jit
def consume(
    ring: tl.tuple,
    work: tl.tuple,
    factors_ptr: tl.tensor | None,
    ends: tl.tuple,
    CONSUMER: tl.constexpr,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
) -> None:
    inputs, buffers, filled = ring
    block_rows: tl.constexpr = T.block_rows
    marks, consumer = find_marks(), gl.to_tensor(CONSUMER)
    if CONSUMER == 1:
        let_next_in(consumer)
    piece, count = first_piece(work, T.num_steps), 0
    while piece[0] < work[0] * T.num_steps:
        if T.is_tall:
            sums = (gl.zeros((STRIP * STRIP,), gl.float32, FOURS),) * (block_rows // STRIP)
        else:
            sums = gl.zeros((STRIP, block_rows), gl.float32, sums_layout(block_rows))
        if factors_ptr is not None:  # now, since they come from memory
            factors = load_factors(factors_ptr, place_of_tile(piece, work, T)[1] + consumer, T)
        for step in range(piece[0], piece[1]):
            turn = count * NUM_CONSUMERS + consumer
            mbarrier.wait(filled.index(turn % T.num_turns), turn // T.num_turns & 1)
            slot, stage = turn % T.num_slots, count % T.num_stages
            lefts, scales = _take(buffers, slot, step % T.num_steps, inputs.dtype, WIDEN, T)
            if T.frees_early:
                mark_taken(marks, turn, T)
            if T.is_tall:
                sums = take_tall_turn(sums, lefts, ends[0][1], stage, consumer, T)
            else:
                sums = take_turn(sums, lefts, scales, inputs, stage, consumer, T)
            if not T.frees_early:
                mark_taken(marks, turn, T)
            count += 1
        bands = in_bands(sums) if T.is_tall else (by_thread(sums),)
        if factors_ptr is not None:
            bands = [times(band, factors) for band in bands]
        end_piece(bands, piece, work, ends, consumer, T)
        piece = next_piece(piece, work, T.num_steps)


@gluon.jit
def _take(
    buffers: tl.tuple,
    slot: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Each half of a slot's blocks, widened, and any scales for the blocks' sums."""
    r = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, _HELD)))[None, :][:, None, :]
    lefts: tl.tuple = ()
    scales: tl.tuple = ()
    for i in gl.static_range(tl.constexpr(T.depth)):
        words: tl.tuple = ()
        for p in gl.static_range(len(buffers)):
            words += _load_words(buffers[p].index(slot * T.depth + i), plane_of(T, p), T.gated)
        left = _joined(WIDEN(words, r, step * T.depth + i, tl.constexpr(T.coding), DTYPE))
        lefts += left.reshape(STRIP, 2, HALF).permute(0, 2, 1).split()
        if T.scales_sums:
            by_row = scales_of(words[1], tl.constexpr(T.coding)).reshape(2, 4, 8)
            scales += (by_row.permute(1, 0, 2).reshape(STRIP),)
    return lefts, scales


@gluon.jit
def _load_words(
    buffer: gl.shared_memory_descriptor, P: tl.constexpr, GATED: tl.constexpr
) -> tl.tuple:
    """As `PlanarMatrix.widen` takes them. A thread gets a gate's row, and the one that it gates."""
    width: tl.constexpr = P.width
    if len(buffer.shape) > 2:
        words = buffer.reshape((STRIP, width)).load(_loaded_layout(P, GATED))
    else:
        words = buffer.load(_loaded_layout(P, GATED))
    if not GATED:
        words = words.reshape(4, 2, 8, width).permute(1, 0, 2, 3)
    if P.span:
        words = words.reshape(STRIP, width // (4 * P.span), 4, tl.constexpr(P.span)).permute(
            0, 2, 1, 3
        )
        words = words.reshape(STRIP, 4, width // 4)
    else:
        words = words.reshape(STRIP, 1, width)
    held = words.reshape(STRIP, 4, 1, 2).split() if P.span == 2 else (words,)
    return [gl.convert_layout(each, _HELD, True) for each in held]


@gluon.constexpr_function
def _loaded_layout(plane: Plane, gated: bool) -> gl.DistributedLinearLayout:
    dealt = plane.span, 2 * plane.span
    held = [1 << bit for bit in range(plane.width.bit_length() - 1) if 1 << bit not in dealt]
    second, *warps = (32, 8, 16) if gated else (8, 16, 32)
    return gl.DistributedLinearLayout(
        reg_bases=[*([0, word] for word in held), [second, 0]],
        lane_bases=[[0, dealt[0]], [0, dealt[1]], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[row, 0] for row in warps],
        block_bases=[],
        shape=[STRIP.value, plane.width],
    )


@gluon.jit
def _joined(by_n: tl.tuple) -> tl.tensor:
    """What `widen` gives, as the matrix units take it."""
    if len(by_n) == 4:
        wide = gl.join(gl.join(by_n[0], by_n[2]), gl.join(by_n[1], by_n[3]))
    else:
        wide = gl.join(by_n[0], by_n[1])
    # [a thread's row, warp, row of lanes, j, word, h, n]
    wide = wide.reshape(2, 4, 8, 4, by_n[0].shape[2], 2, len(by_n))
    return wide.permute(1, 0, 2, 4, 6, 3, 5).reshape(STRIP, BLOCK)
