"""Adds up a tile that programs share.

The one with its first steps comes to it last, and ends it. Each of the others leaves a *part* in a
slot of its own, before it does anything else, and adds one to the ender's count of arrivals.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.hopper import barrier


@gluon.jit
def leave_part(
    bands: tl.tuple, has_rows: tl.tuple, part_ptr: tl.tensor, arrivals_ptr: tl.tensor
) -> None:
    for i in gl.static_range(len(bands)):
        places = gl.arange(0, bands[i].shape[0], bands[i].type.layout)
        gl.store(part_ptr + places, bands[i], has_rows[i], cache_modifier=".cg")
        part_ptr += bands[i].shape[0]
    barrier()
    gl.atomic_add(arrivals_ptr, 1, sem="release")


@gluon.jit
def await_parts(arrivals_ptr: tl.tensor, count: tl.tensor) -> None:
    """Seeing them all sets the count back to 0, for the next product."""
    if count > 0:
        while gl.atomic_cas(arrivals_ptr, count, 0, "acquire") < count:
            pass


@gluon.jit
def add_parts(
    total: tl.tensor, part_ptr: tl.tensor, first: tl.tensor, last: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Those of these programs, in order. It fetches as many at once as registers hold."""
    at_once: tl.constexpr = max(1, 4096 // total.shape[0])
    part_ptrs = part_ptr + gl.arange(0, total.shape[0], total.type.layout)
    for start in range(first, last + 1, at_once):
        parts: tl.tuple = ()
        for i in gl.static_range(at_once):
            own_ptrs = part_ptrs + (start + i) * STRIDE
            parts += (gl.load(own_ptrs, start + i <= last, 0.0, cache_modifier=".cg"),)
        for i in gl.static_range(at_once):
            total += parts[i]
    return total
