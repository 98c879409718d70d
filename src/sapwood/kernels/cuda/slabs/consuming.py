"""Multiplies a group's strips of inputs by each of the program's slabs.

Sums are a *patch* for each strip and each 8 rows of weights: [threads, 2 rows, 2 columns].
"""

import itertools

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.slabs.ending import end_tile, held_layout
from sapwood.kernels.cuda.slabs.geometry import ROW_BYTES, STRIP, SlabTiling, own_tiles, stage_of
from sapwood.kernels.cuda.slabs.scaling import prefetch_scales


@gluon.jit
def consume(
    thread: tl.tensor, warp: tl.tensor, sizes: tl.tuple, ends: tl.tuple, T: tl.constexpr
) -> None:
    """A *step* takes a stage of inputs. Its products run on while the next one's are started."""
    _, _, num_tiles, num_blocks = sizes
    first_tile, stride, _ = own_tiles(T)
    own_strips = warp // 4 * (T.num_strips * STRIP * ROW_BYTES)
    lane, count = thread & 31, gl.to_tensor(0).to(gl.uint32)
    zeros = gl.zeros((32 * T.num_warps, 2, 2), gl.float32, held_layout(T, 2))
    gdc_wait()
    if T.num_splits == 2:  # so that the compiler sees that there is no loop
        num_tiles, stride = first_tile + 1, 1
    for tile in range(first_tile, num_tiles, stride):
        sums, emptied = (zeros,) * (T.num_strips * T.weights.num_rows // 8), count
        if len(ends[0]) > 0:
            prefetch_scales(ends[0], thread, tile, sizes, T)
        for block in range(0, num_blocks, T.inputs.depth):
            weights, weights_filled, weights_phase = stage_of(count, tl.constexpr(T.weights))
            inputs, inputs_filled, inputs_phase = stage_of(count, tl.constexpr(T.inputs))
            ptx.wait(weights_filled, weights_phase)
            ptx.wait(inputs_filled, inputs_phase)
            operands = _describe(inputs + own_strips), _describe(weights)
            sums = _update(sums, _product_text(T), operands)
            ptx.arrive(emptied, (lane < 2) & (block > 0))
            emptied = gl.where(lane == 0, weights_filled, inputs_filled) + 8
            count += T.inputs.depth
        sums = _update(sums, "wgmma.wait_group.sync.aligned 0;", ())
        ptx.arrive(emptied, lane < 2)
        end_tile(sums, tile, sizes, ends, T)


@gluon.jit
def _describe(address: tl.tensor) -> tl.tensor:
    """The lower word of the matrix units' descriptor."""
    return (address & 0x3FFFF) >> 4 | 1 << 16


@gluon.jit
def _update(sums: tl.tuple, TEXT: tl.constexpr, operands: tl.tuple) -> tl.tuple:
    """In place. In the text, sums count from $0, and each operand comes four times after both."""
    types: tl.constexpr = _constraints(len(sums), len(operands))
    return gl.inline_asm_elementwise(TEXT, types, sums + operands, _floats(len(sums)), False, 4)


@gluon.constexpr_function
def _constraints(num_patches: int, num_operands: int) -> str:
    tied = [str(i) for i in range(4 * num_patches)]
    return ",".join(["=f"] * len(tied) + tied + ["r"] * 4 * num_operands)


@gluon.constexpr_function
def _floats(count: int) -> tuple[tl.dtype, ...]:
    return (gl.float32,) * count


@gluon.constexpr_function
def _product_text(tiling: SlabTiling) -> str:
    """Starts a step's products, and waits for those of the one before."""
    height, element = tiling.weights.num_rows, tiling.element
    depth, transposes = (32, "") if element == "e4m3" else (16, ", 0, 0")
    first_operand = tiling.num_strips * height
    upper_word = 1 << 30 | 8 * ROW_BYTES.value // 16  # the swizzle, and the stride of 8 rows
    lines = ["{ .reg .b32 lower; .reg .b64 a, b; wgmma.fence.sync.aligned;"]
    for block, start, strip in itertools.product(
        range(tiling.inputs.depth), range(0, ROW_BYTES.value, 32), range(tiling.num_strips)
    ):
        in_inputs = block * tiling.inputs.block_bytes + strip * STRIP.value * ROW_BYTES.value
        offsets = in_inputs + start, block * tiling.weights.block_bytes + start
        for name, operand, offset in zip("ab", (0, 4), offsets, strict=True):
            lines.append(f"add.u32 lower, ${first_operand + operand}, {offset // 16};")
            lines.append(f"mov.b64 {name}, {{lower, {upper_word}}};")
        sums = ", ".join(f"${strip * height // 2 + i}" for i in range(height // 2))
        product = f"wgmma.mma_async.sync.aligned.m64n{height}k{depth}.f32.{element}.{element}"
        lines.append(f"{product} {{{sums}}}, a, b, 1, 1, 1{transposes};")
    lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1; }")
    return "\n".join(lines)
