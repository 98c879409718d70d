"""Widens a consumer's strip, and multiplies it.

Consumers take turns at the matrix units, so that one widens while another multiplies.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sapwood.kernels.cuda.rings import release, sums_layout
from sapwood.kernels.cuda.strips.codings import scales_of
from sapwood.kernels.cuda.strips.ending import end_piece
from sapwood.kernels.cuda.strips.geometry import BLOCK, STRIP, Plane, plane_of
from sapwood.kernels.cuda.strips.schedule import first_piece, next_piece

# [row, j, word]. It has the same meaning for every size, so planes broadcast. A thread's rows are
# 32 apart in it, and 8 apart for the matrix units.
_HELD = gl.constexpr(gl.BlockedLayout([1, 1, 1], [8, 4, 1], [4, 1, 1], [2, 1, 0]))


@gluon.jit
def consume(
    ring: tl.tuple,
    work: tl.tuple,
    ends: tl.tuple,
    CONSUMER: tl.constexpr,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
) -> None:
    block_rows: tl.constexpr = T.block_rows
    if T.num_consumers - 1 == CONSUMER:
        _meet("bar.arrive", 0)
    piece, count = first_piece(work, T.num_steps), 0
    while piece[0] < work[0] * T.num_steps:
        sums = gl.zeros((STRIP, block_rows), gl.float32, sums_layout(block_rows))
        for step in range(piece[0], piece[1]):
            stage = count % T.num_stages
            mbarrier.wait(ring[2].index(stage), count // T.num_stages & 1)
            sums = _multiply(ring, stage, step % T.num_steps, sums, CONSUMER, WIDEN, T)
            # Every read has been used by now. One that had not could be overtaken by the next copy.
            release(ring[3], count, True, T)
            count += 1
        end_piece(sums, piece, work, ends, CONSUMER, T)
        piece = next_piece(piece, work, T.num_steps)


@gluon.jit
def _multiply(
    ring: tl.tuple,
    stage: tl.tensor,
    step: tl.tensor,
    sums: tl.tensor,
    CONSUMER: tl.constexpr,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    inputs, buffers, _, _ = ring
    layout: tl.constexpr = sums.type.layout
    r = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, _HELD)))[None, :][:, None, :]
    lefts: tl.tuple = ()
    scales: tl.tuple = ()
    for i in gl.static_range(tl.constexpr(T.depth)):
        words: tl.tuple = ()
        for p in gl.static_range(len(buffers)):
            buffer = buffers[p].index((stage * T.depth + i) * T.num_consumers + CONSUMER)
            words += _load_words(buffer, plane_of(T, p), T.gated)
        left = _joined(WIDEN(words, r, step * T.depth + i, tl.constexpr(T.coding), inputs.dtype))
        lefts += (gl.convert_layout(left, gl.DotOperandLayout(0, layout, 2), True),)
        if T.scales_sums:
            by_row = scales_of(words[1], tl.constexpr(T.coding)).reshape(2, 4, 8).permute(1, 0, 2)
            scales += (gl.convert_layout(by_row.reshape(STRIP), gl.SliceLayout(1, layout), True),)
    _meet("bar.sync", CONSUMER)
    started: tl.tuple = (sums,)
    for i in gl.static_range(len(lefts)):
        right = inputs.index(stage * T.depth + i).permute((1, 0))
        if T.scales_sums:
            started += (
                warpgroup_mma(lefts[i], right, gl.zeros_like(sums), use_acc=False, is_async=True),
            )
        else:
            started = (warpgroup_mma(lefts[i], right, started[0], is_async=True),)
    _meet("bar.arrive", (CONSUMER + 1) % T.num_consumers)
    # If a product that reads registers outlived its step, the assembler would serialise all.
    if T.scales_sums:
        done = warpgroup_mma_wait(0, deps=started[1:])
        for i in gl.static_range(len(lefts)):
            sums += done[i] * scales[i].to(gl.float32)[:, None]
    else:
        sums = warpgroup_mma_wait(0, deps=started)
    return sums


@gluon.jit
def _meet(INSTRUCTION: tl.constexpr, CONSUMER: tl.constexpr) -> None:
    """At that consumer's hardware barrier, which lies above those that Triton uses."""
    asm: tl.constexpr = INSTRUCTION + " $1, 256; // $0"
    gl.inline_asm_elementwise(asm, "=r,n", [gl.to_tensor(10 + CONSUMER)], gl.int32, False, 1)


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
