"""What a program's loader and its consumers agree on. Each of them is four warps.

A program stays on its processor, and takes tile after tile: a block of one expert's list, by a
block of its outputs. A tile's operands pass through a ring of *stages* in shared memory, one for
each *step* along the inputs. The loader runs ahead into the next tile, so the matrix units wait for
neither a tile's first load nor its last store.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@dataclass(frozen=True)
class Tiling:
    """All that a kernel is compiled for."""

    num_experts: int
    pairs_per_row: int  # of the inputs
    out_width: int
    in_width: int
    halves: int  # of the weights: 2 if they are gated
    activation: str | None
    block_rows: int
    num_stages: int
    num_out_blocks: int
    num_steps: int  # of a tile


@gluon.jit
def store_rows(
    out_ptr: tl.tensor, y: tl.tensor, pairs: tl.tensor, first: tl.tensor, T: tl.constexpr
) -> None:
    """Those pairs' results, from the output `first` on."""
    y = gl.convert_layout(y.to(out_ptr.dtype.element_ty), ROWS_LAYOUT)
    outputs = first + gl.arange(0, y.shape[1], gl.SliceLayout(0, ROWS_LAYOUT))[None, :]
    inside = (pairs >= 0) & (outputs < T.out_width)
    gl.store(out_ptr + pairs.to(gl.int64) * T.out_width + outputs, y, inside)
