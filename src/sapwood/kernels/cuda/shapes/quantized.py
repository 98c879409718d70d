"""Of products with quantised matrices."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.cuda.shapes.products import VectorShape, count_splits, within_group


class Fp4Shape(NamedTuple):
    """Of a product with 4-bit floats, whose blocks always have 128 inputs."""

    block_rows: int
    block_out: int  # at least 16 for each warp
    num_warps: int
    num_stages: int
    halves: bool = False  # whether a tile that is at most half full does half the arithmetic
    prefetch: int = 0  # blocks of its weights that a program asks for before its input is ready
    num_splits: int = 1  # of the inputs


class Fp4PairShape(NamedTuple):
    """Of the same for one token. A step takes `depth` blocks of inputs of each of its pairs."""

    block_pairs: int
    block_out: int
    depth: int
    num_warps: int
    steps_ahead: int  # that are loaded before their turn, and wait in registers


def quantized_vector_shape(num_rows: int, in_width: int, bits: int) -> VectorShape:
    """A thread has 128 bytes in flight. With 4 bits, many rows share the work on each input."""
    if bits == 4 and num_rows == 1 and 2048 < in_width <= 4096:  # no loop, so twice as many fit
        return VectorShape(16, 4096, 4, 168)
    if bits == 8 and num_rows == 1 and 12288 < in_width <= 16384:  # no loop either
        return VectorShape(2, 16384, 8, 128)
    block_in = min(4096, max(4096 // bits, next_power_of_2(in_width)))
    num_threads = min(128, block_in * bits // 128)
    block_out = 1024 * num_threads // (block_in * bits)
    return VectorShape(block_out, block_in, num_threads // 32, 128 if num_rows == 1 else 168)


def vectors_ahead(card: Card, shape: VectorShape, row_bytes: int) -> tuple[int, int]:
    """The programs in a wave, and how many of the second's weights are fetched during the first.

    More than about 4 MB would hold up the first wave's inputs.
    """
    wave = 65536 // (32 * shape.num_warps * (shape.max_registers or 255)) * card.num_processors
    return wave, min(wave, card.num_processors * (32 << 10) // (shape.block_out * row_bytes))


def suits_scaled_cublas(num_rows: int, num_weight_rows: int) -> bool:
    """The same for fp8, where nothing but a bias follows the product."""
    return num_rows > 256 and num_weight_rows % 16 == 0


def suits_widening(num_rows: int, num_weight_rows: int, in_width: int) -> bool:
    """Whether it pays to widen a matrix once, rather than in every tile. The copy is bounded."""
    return num_rows > 256 and num_weight_rows * in_width <= 1 << 27


def widening_shape(group: int) -> tuple[int, int]:
    """Rows and columns."""
    block_in = within_group(128, group)
    return 4096 // block_in, block_in


def fp4_shape(card: Card, rows: int, item_bytes: int) -> Fp4Shape:
    """For about that many rows. The more a tile has, the fewer times each weight is widened."""
    block_rows = min(128 if card.is_hopper_class else 64, max(16, next_power_of_2(rows)))
    if item_bytes == 4:
        return Fp4Shape(16, 32, 2, 2)
    if block_rows == 128:
        return Fp4Shape(128, 256, 8, 3)
    return Fp4Shape(block_rows, 128, 4, 4 if card.is_hopper_class else 3)


def fp4_listed_shape(card: Card, usual_pairs: float, item_bytes: int) -> Fp4Shape:
    """A block has room for twice an expert's usual pairs, and pays for half if it uses no more."""
    shape = fp4_shape(card, int(2 * usual_pairs), item_bytes)
    # With so many, little of it is padding. It fits only if the weights pass through registers.
    if shape.block_rows == 128 and usual_pairs >= 1024 and card.capability == 90:
        shape = Fp4Shape(256, 128, 8, 3)
    elif shape.block_rows == 64 and card.is_hopper_class:
        shape = shape._replace(num_warps=8)
    return shape._replace(halves=shape.block_rows >= 64)


def fp4_dense_shape(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, item_bytes: int, splits: bool
) -> Fp4Shape:
    shape = fp4_shape(card, num_rows, item_bytes)
    num_tiles = cdiv(next_power_of_2(num_rows), shape.block_rows)
    num_tiles *= cdiv(num_weight_rows, shape.block_out)
    num_splits = count_splits(card, num_tiles, in_width, shape.num_warps) if splits else 1
    return shape._replace(prefetch=4 if shape.block_rows < 128 else 0, num_splits=num_splits)


def fp4_pair_shape(card: Card, num_summed: int | None, item_bytes: int) -> Fp4PairShape:
    """For `up`, or for a `down` that sums so many pairs. A warp takes 16 rows of weights a step."""
    pairs = next_power_of_2(num_summed or 1)
    steps_ahead = 1 if item_bytes == 4 else 6 if pairs <= 16 else 3
    if num_summed is None:
        # With more warps, sm_100 sums in tensor memory, and Triton 3.9 then fails to compile it.
        num_warps = 2 if card.capability // 10 == 10 else 8
        return Fp4PairShape(1, 16, num_warps, num_warps, steps_ahead)
    return Fp4PairShape(pairs, 4, max(1, 16 // pairs), min(16, max(4, pairs // 4)), steps_ahead)
