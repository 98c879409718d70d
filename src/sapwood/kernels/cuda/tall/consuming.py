"""Multiplies a consumer's strip of inputs by each part, tile after tile."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma
from triton.language.extra.cuda import gdc_wait

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.rings import await_sums, sums_layout
from sapwood.kernels.cuda.tall.ending import heads_inputs, in_order, store_gated, store_heads
from sapwood.kernels.cuda.tall.geometry import BLOCK, STRIP, corner_of, count_tiles, emptied


@gluon.jit
def consume(
    ring: tl.tuple, num_rows: tl.tensor, ends: tl.tuple, CONSUMER: tl.constexpr, T: tl.constexpr
) -> None:
    bias_ptr, out_ptr, storing = ends
    is_small: tl.constexpr = T.num_parts * T.part_rows <= 128
    gdc_wait()
    count = 0
    for tile in range(gl.program_id(0), count_tiles(num_rows, T), gl.num_programs(0)):
        first_row, first_output = corner_of(tile, num_rows, T)
        corner = first_row + CONSUMER * STRIP, first_output
        if len(storing) > 0 and is_small:  # it has the registers to wait for these only once
            inputs = heads_inputs(storing, corner, num_rows, T)
        sums = _multiply(ring, count, CONSUMER, T)
        if len(storing) > 0 and not is_small:
            inputs = heads_inputs(storing, corner, num_rows, T)
        parts = in_order(sums, bias_ptr, first_output, T)
        if len(storing) > 0:
            store_heads(parts, inputs, storing, out_ptr, corner, num_rows, T)
        else:
            store_gated(parts, out_ptr, corner, num_rows, T)
        count += T.num_steps


@gluon.jit
def _multiply(
    ring: tl.tuple, first: tl.tensor, CONSUMER: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """The sums of each part. Inputs pass through registers, so that all parts share one read.

    If a product that reads registers outlived its step, the assembler would serialise all. So one
    consumer reads its inputs while the other multiplies.
    """
    inputs, weights, filled = ring
    part_rows: tl.constexpr = T.part_rows
    layout: tl.constexpr = gl.DotOperandLayout(0, sums_layout(part_rows), 2)
    zeros = gl.zeros((STRIP, part_rows), gl.float32, sums_layout(part_rows))
    sums = (zeros,) * tl.constexpr(T.num_parts)
    for step in range(T.num_steps):
        count = first + step  # not as the loop's bounds, where Triton 3.6 would lose `first`
        stage = count % T.num_stages
        mbarrier.wait(filled.index(stage), count // T.num_stages & 1)
        lefts: tl.tuple = ()
        for i in gl.static_range(tl.constexpr(T.depth)):
            strip = inputs.index((stage * T.depth + i) * T.num_consumers + CONSUMER)
            lefts += (strip.load(layout),)
        for i in gl.static_range(tl.constexpr(T.depth)):
            started: tl.tuple = ()
            for part in gl.static_range(tl.constexpr(T.num_parts)):
                right = weights.index((stage * T.depth + i) * T.num_parts + part)
                right = right.reshape((part_rows, BLOCK)).permute((1, 0))
                started += (warpgroup_mma(lefts[i], right, sums[part], is_async=True),)
            sums = started
        sums = await_sums(sums, 0)
        ptx.arrive(emptied(stage, T), ptx.is_elected())
    return sums
