"""A *band* is a strip's sums for up to 128 rows of inputs, in the order of their registers.

That is [8 rows, 4 numbers of each thread in turn], flattened, and is the fastest to store and load.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.strips.geometry import STRIP, weight_rows

FOURS = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
_BY_EIGHTS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))


@gluon.jit
def by_thread(held: tl.tensor) -> tl.tensor:
    """From [a strip's rows, any], as the matrix units hold their sums and their left operand."""
    ordered = held.reshape(4, 2, 8, held.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    return gl.convert_layout(ordered.reshape(STRIP * held.shape[1]), FOURS, True)


@gluon.jit
def in_bands(squares: tl.tuple) -> tl.tuple:
    bands: tl.tuple = ()
    for i in gl.static_range(0, len(squares) - 1, 2):
        both = gl.join(squares[i], squares[i + 1]).permute(1, 0).reshape(2 * STRIP * STRIP)
        bands += (gl.convert_layout(both, FOURS, True),)
    return bands + squares[2 * len(bands) :]


@gluon.jit
def load_factors(factors_ptr: tl.tensor, strip: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Those of a strip's rows, for `times`."""
    places = gl.arange(0, 8 * STRIP, gl.SliceLayout(0, _BY_EIGHTS))
    warp, second, row = places // 128, places // 2 % 2, places // 16 % 8
    indices = 32 * second + 8 * warp + row if T.gated else 16 * warp + 8 * second + row
    rows, inside = weight_rows(strip, indices, T)
    return gl.load(factors_ptr + rows, inside)


@gluon.jit
def times(band: tl.tensor, factors: tl.tensor) -> tl.tensor:
    by_eights = band.reshape(band.shape[0] // (8 * STRIP), 8 * STRIP)
    scaled = gl.convert_layout(by_eights, _BY_EIGHTS, True) * factors[None, :]
    return gl.convert_layout(scaled.reshape(band.shape[0]), FOURS, True)
