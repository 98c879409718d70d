"""A consumer's *turn* at the matrix units, in which it multiplies what it has widened.

One widens while another multiplies. Each lets the next one in half a block before it is done, or
the units would stand idle in between. They meet at hardware barriers above those that Triton uses.

A *tall* tile's height is chosen at its launch, so that few rows are padding. An instruction's is
fixed, and Gluon has only powers of two. So that turn is PTX, with a branch for each height.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.rings import sums_layout
from sapwood.kernels.cuda.strips.bands import by_thread
from sapwood.kernels.cuda.strips.geometry import HALF, NUM_CONSUMERS, STRIP, StripTiling

_AWAIT = tl.constexpr("bar.sync $%d, 256;")
_LET_IN = tl.constexpr("bar.arrive $%d, 256;")
_ROW_BYTES = tl.constexpr(2 * HALF)
_HELD = tl.constexpr(32)  # numbers of a square of sums or of weights, by each thread


@gluon.jit
def let_next_in(consumer: tl.tensor) -> None:
    ptx.run(ptx.filled_in(_LET_IN, 1), ",r", (_barrier_of(consumer + 1),))


@gluon.jit
def take_turn(
    sums: tl.tensor,
    lefts: tl.tuple,
    scales: tl.tuple,
    inputs: gl.shared_memory_descriptor,
    stage: tl.tensor,
    consumer: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """`lefts` are halves of blocks. Any `scales` multiply each block's sums."""
    ptx.run(ptx.filled_in(_AWAIT, 1), ",r", (_barrier_of(consumer),))
    started: tl.tuple = () if T.scales_sums else (sums,)
    for i in gl.static_range(len(lefts)):
        if i == len(lefts) - 1:
            let_next_in(consumer)
        left = gl.convert_layout(lefts[i], _left_layout(T.block_rows), True)
        right = inputs.index(stage * len(lefts) + i).permute((1, 0))
        if not T.scales_sums:
            started = (warpgroup_mma(left, right, started[0], is_async=True),)
        elif i % 2 == 0:
            half = warpgroup_mma(left, right, gl.zeros_like(sums), use_acc=False, is_async=True)
        else:
            started += (warpgroup_mma(left, right, half, is_async=True),)
    # If a product that reads registers outlived its step, the assembler would serialise all.
    done = warpgroup_mma_wait(0, deps=started)
    if T.scales_sums:
        for i in gl.static_range(len(scales)):
            by_row = gl.convert_layout(scales[i], gl.SliceLayout(1, sums.type.layout), True)
            sums += done[i] * by_row.to(gl.float32)[:, None]
    else:
        sums = done
    return sums


@gluon.jit
def take_tall_turn(
    sums: tl.tuple,
    lefts: tl.tuple,
    height: tl.tensor,
    stage: tl.tensor,
    consumer: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """`sums` are squares, `by_thread`. Shared memory starts with the inputs: its largest buffer."""
    address = ptx.shared_base() + stage * (2 * T.block_rows * _ROW_BYTES)
    right = (address & 0x3FFFF) >> 4 | 1 << 16  # the lower word of a descriptor
    scalars = right, height, _barrier_of(consumer), _barrier_of(consumer + 1)
    operands = sums + (by_thread(lefts[0]), by_thread(lefts[1])) + scalars  # noqa: RUF005
    text: tl.constexpr = _tall_text(T, lefts[0].dtype)
    return gl.inline_asm_elementwise(text, _constraints(T), operands, _floats(T), False, _HELD)


@gluon.jit
def _barrier_of(consumer: tl.tensor) -> tl.tensor:
    return 10 + consumer % NUM_CONSUMERS


@gluon.constexpr_function
def _left_layout(num_rows: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, sums_layout(num_rows), 2)


@gluon.constexpr_function
def _floats(tiling: StripTiling) -> tuple[tl.dtype, ...]:
    return (gl.float32,) * (tiling.block_rows // int(STRIP.value))


@gluon.constexpr_function
def _constraints(tiling: StripTiling) -> str:
    """Weights come two to a register, and a scalar once for each number of a square."""
    tied = [str(i) for i in range(tiling.block_rows // 2)]
    return ",".join(["=f"] * len(tied) + tied + ["r"] * 5 * _HELD.value)


@gluon.constexpr_function
def _tall_text(tiling: StripTiling, dtype: tl.dtype) -> str:
    element, first_left = "bf16" if dtype == tl.bfloat16 else "f16", tiling.block_rows
    right, given, own, other = (first_left + n * _HELD.value for n in range(1, 5))
    upper_word = 1 << 30 | 8 * _ROW_BYTES.value // 16  # the swizzle, and the stride of 8 rows
    lines = ["{ .reg .pred p; .reg .b32 lower; .reg .b64 b;"]
    for height in tiling.heights[:-1]:
        lines.append(f"setp.eq.u32 p, ${given}, {height}; @p bra.uni H{height};")
    for height in reversed(tiling.heights):
        lines.append(f"H{height}: {_AWAIT.value % own} wgmma.fence.sync.aligned;")
        sums = ", ".join(f"${i}" for i in range(height // 2))
        for i in range(8):  # 16 columns each
            if i == 4:
                lines.append(_LET_IN.value % other)
            offset = i // 4 * tiling.block_rows * _ROW_BYTES.value + i % 4 * 32
            lines.append(f"add.u32 lower, ${right}, {offset // 16};")
            lines.append(f"mov.b64 b, {{lower, {upper_word}}};")
            left = ", ".join(f"${first_left + 4 * i + n}" for n in range(4))
            product = f"wgmma.mma_async.sync.aligned.m64n{height}k16.f32.{element}.{element}"
            lines.append(f"{product} {{{sums}}}, {{{left}}}, b, 1, 1, 1, 0;")
        lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
        lines.append("bra.uni DONE;")
    return "\n".join([*lines, "DONE: }"])
