"""Of the product of a row or two with GGUF's blocks."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card

MAX_REGISTERS = 128
_PROCESSOR_WARPS = 16  # that fit with as many. With half of them, arithmetic would be the bound.
_MAX_STRIPS = 16  # of a program, whose sums wait in registers
_SMALL_BYTES = 20 << 20  # of a matrix that half of the warps multiply about as fast


class CodedShape(NamedTuple):
    num_warps: int
    room_bytes: int  # for its ring
    num_programs: int  # that the card holds at once, for each matrix


def coded_shape(
    card: Card, in_width: int, num_bytes: int, num_matrices: int, gated: bool
) -> CodedShape:
    """Two programs or more share a processor, so as one ends, the next kernel's starts fetching.

    The small products around attention instead leave it room beside them, to fetch its keys.
    """
    num_warps = min(_PROCESSOR_WARPS // 2, next_power_of_2(cdiv(in_width, 256)))
    is_small = num_bytes <= _SMALL_BYTES and num_matrices == 1 and not gated
    if is_small and card.capability == 90 and 3072 < in_width <= 4096:
        return CodedShape(num_warps, card.shared_bytes // 3, card.num_processors)
    neighbours = _PROCESSOR_WARPS // num_warps
    num_programs = max(1, neighbours * card.num_processors // num_matrices)
    return CodedShape(num_warps, card.shared_bytes // 2 // neighbours, num_programs)


def share_strips(strips: list[int], halves: int, num_programs: int) -> tuple[tuple[int, ...], int]:
    """The programs of sections with so many strips in each half, and the turns that each takes.

    They stay for the whole product, so that each rounds the inputs only once. Any place that is
    left gets one too, so that all processors have the same work.
    """
    num_turns = min(cdiv(sum(strips), num_programs), _MAX_STRIPS // halves)
    *others, last = (cdiv(each, num_turns) for each in strips)
    return (*others, min(strips[-1], max(last, num_programs - sum(others)))), num_turns
