"""Of the product of a row or two with GGUF's blocks."""

from typing import NamedTuple

from sapwood.kernels.cuda.launch import Card

_EXCHANGE_BYTES = 32 << 10  # of shared memory, in which threads hand each other the inputs


class CodedShape(NamedTuple):
    num_warps: int
    programs_per_processor: int
    room_bytes: int  # for its ring


def coded_shape(card: Card, num_weights: int, in_width: int) -> CodedShape:
    """Programs stay for the whole product, so that each rounds the inputs only once."""
    if num_weights <= 1 << 25 and in_width <= 8192:
        return CodedShape(8, 2, 60 << 10)
    room_bytes = (200 if in_width > 8192 else 120) << 10
    return CodedShape(16, 1, min(room_bytes, card.shared_bytes - _EXCHANGE_BYTES))
