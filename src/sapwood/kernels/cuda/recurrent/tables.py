"""Reads on the device what `runs.lay_out_runs` packs.

A layer's states were last written before that upload, so a kernel may fetch them before it waits.
Such loads bypass L1, which only a wait makes current.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.recurrent import runs
from sapwood.protocol import plan

SHORT_CHUNKS = tl.constexpr(runs.SHORT_CHUNKS)
LONG_CHUNKS = tl.constexpr(runs.LONG_CHUNKS)
BLOCKS = tl.constexpr(runs.BLOCKS)
TILES = tl.constexpr(runs.TILES)
SEGMENT_INTS = tl.constexpr(runs.SEGMENT_INTS)
RUN_INTS = tl.constexpr(runs.RUN_INTS)
EARLIER_TOKENS = tl.constexpr(runs.EARLIER_TOKENS)
NO_STATE = tl.constexpr(plan.NO_STATE)


@triton.jit
def find_runs(layout_ptr: tl.tensor, LIST: tl.constexpr) -> tl.tuple:
    """How many, and where."""
    return tl.load(layout_ptr + 2 * LIST), layout_ptr + tl.load(layout_ptr + 2 * LIST + 1)


@triton.jit
def read_run(runs_ptr: tl.tensor, index: tl.tensor) -> tl.tuple:
    at = runs_ptr + index * RUN_INTS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def read_chunk(runs_ptr: tl.tensor, index: tl.tensor, starts_ptr: tl.tensor) -> tl.tuple:
    """Of a run's chunk: its position, the state of its last store, and its draft's length."""
    at = runs_ptr + index * RUN_INTS
    return tl.load(starts_ptr + tl.load(at + 5)), tl.load(at + 6), tl.load(at + 7)


@triton.jit
def read_segment(layout_ptr: tl.tensor, segment: tl.tensor) -> tl.tuple:
    """Its first token is read, and not carried over from the segment before: Triton 3.6 never
    updates a loop's variable that only bounds an inner loop.
    """
    at = layout_ptr + segment
    return tl.load(at), tl.load(at + 1), tl.load(at + 2)


@triton.jit
def find_piece(
    layout_ptr: tl.tensor,
    state: tl.tensor,
    piece: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    IN_PAGE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Its offset in `StatePieces.pool`, which means nothing where there is no state."""
    page = tl.load(layout_ptr + state + piece // IN_PAGE, state >= 0, 0)
    return page.to(tl.int64) * PAGE_STRIDE + piece % IN_PAGE * SIZE
