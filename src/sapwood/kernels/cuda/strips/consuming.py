"""Widens a consumer's strip, and multiplies it.

Consumers take turns at the matrix units, so that one widens while another multiplies. Each lets the
next one in half a block before it is done, or the units would stand idle in between.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sapwood.kernels.cuda.rings import sums_layout
from sapwood.kernels.cuda.strips.codings import scales_of
from sapwood.kernels.cuda.strips.ending import end_piece
from sapwood.kernels.cuda.strips.geometry import (
    BLOCK,
    STRIP,
    Plane,
    place_of_tile,
    plane_of,
    weight_rows,
)
from sapwood.kernels.cuda.strips.marks import find_marks, mark_taken
from sapwood.kernels.cuda.strips.schedule import first_piece, next_piece

# [row, j, word]. It has the same meaning for every size, so planes broadcast. A thread's rows are
# 32 apart in it, and 8 apart for the matrix units.
_HELD = gl.constexpr(gl.BlockedLayout([1, 1, 1], [8, 4, 1], [4, 1, 1], [2, 1, 0]))


@gluon.jit
def consume(
    ring: tl.tuple,
    work: tl.tuple,
    factors_ptr: tl.tensor | None,
    ends: tl.tuple,
    consumer: tl.tensor,
    WIDEN: tl.constexpr,
    T: tl.constexpr,
) -> None:
    inputs, buffers, filled = ring
    marks = find_marks()
    if consumer == T.num_consumers - 1:
        _meet("bar.arrive", gl.to_tensor(0))
    piece, count = first_piece(work, T.num_steps), 0
    while piece[0] < work[0] * T.num_steps:
        sums = [_zero_sums(band) for band in inputs]
        if factors_ptr is not None:  # now, since they come from memory
            strip = place_of_tile(piece, work, T)[1] + consumer
            factors = _load_factors(factors_ptr, strip, sums[0], T)
        for step in range(piece[0], piece[1]):
            turn = count * T.num_consumers + consumer
            mbarrier.wait(filled.index(turn % T.num_turns), turn // T.num_turns & 1)
            slot = turn % T.num_slots
            lefts, scales = _take(buffers, slot, step % T.num_steps, inputs[0].dtype, WIDEN, T)
            if T.frees_early:
                mark_taken(marks, turn, T)
            sums = _multiply(lefts, scales, inputs, count % T.num_stages, sums, consumer, T)
            if not T.frees_early:
                mark_taken(marks, turn, T)
            count += 1
        if factors_ptr is not None:
            sums = [_by_row(band, factors) for band in sums]
        end_piece(sums, piece, work, ends, consumer, T)
        piece = next_piece(piece, work, T.num_steps)


@gluon.jit
def _zero_sums(band: gl.shared_memory_descriptor) -> tl.tensor:
    height: tl.constexpr = band.shape[1]
    return gl.zeros((STRIP, height), gl.float32, sums_layout(height))


@gluon.jit
def _load_factors(
    factors_ptr: tl.tensor, strip: tl.tensor, sums: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    indices = gl.arange(0, STRIP, gl.SliceLayout(1, sums.type.layout))
    if T.gated:
        indices = indices // 8 % 2 * 32 + indices // 16 * 8 + indices % 8
    rows, inside = weight_rows(strip, indices, T)
    return gl.load(factors_ptr + rows, inside)


@gluon.jit
def _by_row(sums: tl.tensor, factors: tl.tensor) -> tl.tensor:
    factors = gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout), True)
    return sums * factors.to(gl.float32)[:, None]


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
        lefts += left.reshape(STRIP, 2, BLOCK // 2).permute(0, 2, 1).split()
        if T.scales_sums:
            by_row = scales_of(words[1], tl.constexpr(T.coding)).reshape(2, 4, 8)
            scales += (by_row.permute(1, 0, 2).reshape(STRIP),)
    return lefts, scales


@gluon.jit
def _multiply(
    lefts: tl.tuple,
    scales: tl.tuple,
    inputs: tl.tuple,
    stage: tl.tensor,
    sums: tl.tuple,
    consumer: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """`sums` and `inputs` are by band. Those with `scales` have only one."""
    _meet("bar.sync", consumer)
    started: tl.tuple = () if T.scales_sums else sums
    for i in gl.static_range(len(lefts)):
        if i == len(lefts) - 1:
            _meet("bar.arrive", (consumer + 1) % T.num_consumers)
        for b in gl.static_range(len(inputs)):
            left = gl.convert_layout(lefts[i], _left_layout(inputs[b].shape[1]), True)
            block = inputs[b].index(stage * T.depth + i // 2)
            right = block.slice(i % 2 * (BLOCK // 2), BLOCK // 2, 1).permute((1, 0))
            if not T.scales_sums:  # each band is taken from the front, and put back at the end
                product = warpgroup_mma(left, right, started[0], is_async=True)
                started = started[1:] + (product,)  # noqa: RUF005
            elif i % 2 == 0:
                half = warpgroup_mma(
                    left, right, gl.zeros_like(sums[0]), use_acc=False, is_async=True
                )
            else:
                started += (warpgroup_mma(left, right, half, is_async=True),)
    # If a product that reads registers outlived its step, the assembler would serialise all.
    done = warpgroup_mma_wait(0, deps=started)
    if T.scales_sums:
        for i in gl.static_range(len(scales)):
            sums = (sums[0] + _by_row(done[i], scales[i]),)
    else:
        sums = done if len(sums) > 1 else (done,)
    return sums


@gluon.constexpr_function
def _left_layout(num_rows: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, sums_layout(num_rows), 2)


@gluon.jit
def _meet(INSTRUCTION: tl.constexpr, consumer: tl.tensor) -> None:
    """At that consumer's hardware barrier, which lies above those that Triton uses."""
    asm: tl.constexpr = INSTRUCTION + " $1, 256; // $0"
    gl.inline_asm_elementwise(asm, "=r,r", [10 + consumer], gl.int32, False, 1)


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
