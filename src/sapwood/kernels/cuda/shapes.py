"""Tile shapes, as rules. They were fitted on an H100; nothing is tuned at start-up."""

from typing import NamedTuple

from triton import next_power_of_2

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.interface import Heads


class VectorShape(NamedTuple):
    block_out: int
    block_in: int
    num_warps: int


class MatrixShape(NamedTuple):
    block_rows: int
    block_out: int
    block_in: int
    num_warps: int
    num_stages: int
    prefetch: int  # columns of its weights that a program asks for before its input is ready
    bulk_copies: bool = False


class TileShape(NamedTuple):
    """Of attention. A tile's rows are tokens x the query heads of one KV head."""

    block_rows: int
    block_keys: int
    num_warps: int
    num_stages: int
    programs_per_processor: int  # keys are split until there is this much to run
    min_split_keys: int
    bulk_copies: bool = False  # blocks that need no mask go through the copy engine


def vector_shape(out_width: int, in_width: int) -> VectorShape:
    block_in = min(2048, next_power_of_2(in_width))
    return VectorShape(max(2, 4096 // block_in), block_in, 4)


def matrix_shape(card: Card, num_rows: int, out_width: int, in_width: int) -> MatrixShape | None:
    """None where cuBLAS is the faster."""
    if num_rows > 16 or in_width % 64:
        return None
    return MatrixShape(16, 32, min(256, in_width & -in_width), 4, 4, 1024)


def attention_shapes(card: Card, heads: Heads, item_bytes: int) -> tuple[TileShape, TileShape]:
    """The narrow shape, which streams keys past a few rows, and the wide one, which multiplies."""
    min_rows = max(16, next_power_of_2(heads.num_query // heads.num_kv))
    head_bytes = next_power_of_2(heads.size) * item_bytes
    if item_bytes == 4 or (head_bytes > 256 and not card.is_hopper_class):
        narrow = TileShape(min_rows, 32, 4, 2, 2, 64)
        return narrow, TileShape(max(32, min_rows), 32, 4, 2, 2, 256)
    if head_bytes > 256:
        return TileShape(min_rows, 32, 4, 3, 3, 64), TileShape(128, 64, 8, 2, 1, 256, True)
    narrow = TileShape(min_rows, 64, 4, 3, 3, 64)
    return narrow, TileShape(128, 64, 4, 2, 2, 256, card.is_hopper_class)
