"""Which program takes which steps, so that all end together however few the tiles.

The steps of all tiles are numbered through. Each program takes an equal share of the first ones,
and then whole tiles in turn. `work` is the number of tiles, that of shared steps, and a share. A
*piece* is a program's steps in one tile: the first, the end, and the end of all that adjoin them.
"""

import triton
import triton.language as tl


@triton.jit
def own_number() -> tl.tensor:
    """Backwards, so that a program waits only for those that were started before it."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def taker_of(shared_step: tl.tensor, work: tl.tuple) -> tl.tensor:
    return shared_step // work[2]


@triton.jit
def first_piece(work: tl.tuple, NUM_STEPS: tl.constexpr) -> tl.tuple:
    _, num_shared, share = work
    first = own_number() * share
    end = tl.minimum(first + share, num_shared)
    return _piece(first, end, num_shared + tl.program_id(0) * NUM_STEPS, NUM_STEPS)


@triton.jit
def next_piece(piece: tl.tuple, work: tl.tuple, NUM_STEPS: tl.constexpr) -> tl.tuple:
    first_whole = work[1] + tl.program_id(0) * NUM_STEPS
    next_whole = piece[0] + tl.num_programs(0) * NUM_STEPS
    whole = tl.where(piece[0] < work[1], first_whole, next_whole)
    return _piece(piece[1], piece[2], whole, NUM_STEPS)


@triton.jit
def _piece(first: tl.tensor, end: tl.tensor, whole: tl.tensor, NUM_STEPS: tl.constexpr) -> tl.tuple:
    """From those steps, or if there are none, the tile that begins at `whole`."""
    is_done = first >= end
    first, end = tl.where(is_done, whole, first), tl.where(is_done, whole + NUM_STEPS, end)
    return first, tl.minimum(end, (first // NUM_STEPS + 1) * NUM_STEPS), end
