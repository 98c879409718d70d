"""Of a router, and of experts with plain matrices."""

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


def router_shape(
    card: Card, num_tokens: int, num_logits: int, item_bytes: int
) -> tuple[int, int, int]:
    """Tokens, experts and inputs to a block. A program with a processor to itself loads more."""
    if num_tokens > 1024:
        return 64, 64 if num_logits <= 64 else 128, 128 // item_bytes
    num_programs = cdiv(next_power_of_2(num_tokens), 16) * cdiv(num_logits, 16)
    is_alone = card.is_hopper_class and num_programs <= card.num_processors
    return 16, 16, (1024 if is_alone else 512) // item_bytes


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
