"""Spreads over time the requests for weights of a kernel that starts before its input exists.

Memory serves requests in order. If all programs asked at once, each load of the kernels ahead of
them would wait microseconds behind those.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import Card, release_next

_BYTES_PER_CYCLE = 2200  # a little more than memory gives, so that it never stands idle
# Of the programs that start at once. A later one is late enough already.
_RESIDENT_BYTES = 12 << 20


class Stagger(NamedTuple):
    gap_cycles: int
    num_programs: int

    @staticmethod
    def of(card: Card, program_bytes: int) -> "Stagger":
        """No program waits on a card whose pace has not been measured."""
        num_programs = _RESIDENT_BYTES // program_bytes if card.capability == 90 else 0
        return Stagger(round(program_bytes / _BYTES_PER_CYCLE), num_programs)


@triton.jit
def await_turn(gap_cycles: tl.tensor, num_programs: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """Lets the next kernel start. Each of the first programs goes on later than the one before."""
    release_next(DEPENDENT)
    if DEPENDENT:
        start, program = _cycles(), tl.program_id(0)
        while _cycles() - start < tl.where(program < num_programs, program * gap_cycles, 0):
            tl.inline_asm_elementwise("nanosleep.u32 40; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _cycles() -> tl.tensor:
    """Unsigned, so that a wait ends whatever the clock does while its program is preempted."""
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.uint32, False, 1)
