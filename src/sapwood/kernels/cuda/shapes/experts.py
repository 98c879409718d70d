"""Of a router, of experts with plain matrices, and of the junction that follows them."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.cuda.shapes.products import ListedShape, VectorShape


def pair_shapes(width: int, inner_width: int, num_chosen: int) -> tuple[VectorShape, VectorShape]:
    """Of an expert's two products with one token. The second holds a block of every expert."""
    gate_up = VectorShape(4, min(2048, max(256, next_power_of_2(width))), 4)
    if inner_width <= 1024 and 8 <= num_chosen <= 16:  # short rows, which one warp adds up alone
        return gate_up, VectorShape(2, 512 if (inner_width, num_chosen) == (512, 8) else 256, 1)
    block_in = min(next_power_of_2(inner_width), 8192 // next_power_of_2(num_chosen))
    return gate_up, VectorShape(4, max(256, block_in), 4)


class RouterShape(NamedTuple):
    block_tokens: int
    block_experts: int
    block_in: int
    split_width: int  # of the inputs, for one program
    num_warps: int = 4
    num_stages: int = 4


def router_shape(
    card: Card, num_tokens: int | None, num_logits: int, width: int, item_bytes: int
) -> RouterShape:
    """Few tokens fill the card only if the inputs are split. None stands for any number."""

    def split(block_in: int, max_splits: int) -> tuple[int, int]:
        return block_in, cdiv(width, max_splits * block_in) * block_in

    if num_tokens is None:
        return RouterShape(16, 16, *split((1024 if card.is_hopper_class else 512) // item_bytes, 1))
    if num_tokens > 1024:
        if num_logits > 128 and card.is_hopper_class:
            return RouterShape(128, 128, *split(128 // item_bytes, 1), num_warps=8)
        return RouterShape(64, 64 if num_logits <= 64 else 128, *split(128 // item_bytes, 1))
    if item_bytes == 4:
        return RouterShape(16, 16, *split(64, 6))
    if cdiv(next_power_of_2(num_tokens), 16) * cdiv(num_logits, 32) * 4 <= card.num_processors:
        return RouterShape(16, 32, *split(256, 12), num_stages=2)
    return RouterShape(32, 32, *split(512, 6), num_stages=2)


def counter_gap(num_tokens: int) -> int:
    """L2 adds to one counter of a line at a time, so with many tokens each gets its own line."""
    return 32 if num_tokens > 4096 else 1


def junction_shape(card: Card, num_tokens: int | None, row_bytes: int) -> tuple[int, int]:
    """Tokens to a program, and its stages. None stands for any number.

    A program holds the norms' weights, so few fit a processor, and each had better load ahead.
    """
    loads_ahead = num_tokens is not None and num_tokens > 1024 and 6 * row_bytes < card.shared_bytes
    return (8, 3) if loads_ahead else (1, 1)


def listed_shape(card: Card, usual_pairs: float, in_width: int, item_bytes: int) -> ListedShape:
    """A block has room for twice an expert's usual pairs, so that few experts are read twice."""
    block_rows = min(128, max(16, next_power_of_2(int(2 * usual_pairs))))
    if item_bytes == 4:
        return ListedShape(min(32, block_rows), 64, 32, 4, 2)
    if not card.is_hopper_class:
        return ListedShape(min(64, block_rows), 128, 64, 4, 3)
    if block_rows <= 32:
        return ListedShape(block_rows, 64, 128, 4, 4)
    if block_rows == 64:
        return ListedShape(64, 128, 64, 4, 3)
    if in_width <= 1024:  # two programs to a processor, so that one stores while the other loads
        return ListedShape(128, 128, 64, 8, 3, halves=True)
    return ListedShape(128, 256, 64, 8, 4, halves=True)
