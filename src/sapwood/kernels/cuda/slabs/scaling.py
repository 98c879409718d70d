"""Operands in fp8 have a scale for each row, which is applied to the sums."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.slabs.geometry import STRIP, corner_of

_PREFETCH = tl.constexpr("prefetch.global.L1 [$1];")


@gluon.jit
def prefetch_scales(
    scales: tl.tuple, thread: tl.tensor, tile: tl.tensor, sizes: tl.tuple, T: tl.constexpr
) -> None:
    """A tile's, so that its ending does not wait for memory. A thread asks for 32 bytes."""
    x_scales_ptr, weight_scales_ptr = scales
    num_rows, out_width, _, _ = sizes
    first_row, first_output = corner_of(tile, T)
    if 8 * thread < T.inputs.num_rows:
        row = gl.minimum(first_row + 8 * thread, num_rows - 1)
        ptx.run(_PREFETCH, ",l", (x_scales_ptr + row,))
    if 8 * thread < T.num_outputs:
        output = gl.minimum(first_output + 8 * thread, out_width - 1)
        for half in gl.static_range(tl.constexpr(T.halves)):
            ptx.run(_PREFETCH, ",l", (weight_scales_ptr + half * out_width + output,))


@gluon.jit
def scaled(
    sums: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    outputs: tl.tensor,
    sizes: tl.tuple,
    T: tl.constexpr,
) -> tl.tuple:
    """A program's runs, by strip, by output and by half. The indices are of the first."""
    x_scales_ptr, weight_scales_ptr = scales
    num_rows, out_width, _, _ = sizes
    per_strip: tl.constexpr = len(sums) // T.num_strips
    by_output: tl.tuple = ()
    for i in gl.static_range(per_strip):
        own = outputs + i // T.halves * T.weight_box
        by_output += (gl.load(weight_scales_ptr + i % T.halves * out_width + own, own < out_width),)
    runs: tl.tuple = ()
    for strip in gl.static_range(tl.constexpr(T.num_strips)):
        by_row = gl.load(x_scales_ptr + gl.minimum(rows + strip * STRIP, num_rows - 1))
        for i in gl.static_range(per_strip):
            runs += (sums[strip * per_strip + i] * by_output[i] * by_row,)
    return runs
