"""Tile shapes, as rules. They were fitted on an H100; nothing is tuned at start-up."""

from typing import NamedTuple

from triton import next_power_of_2

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.interface import Heads

MAX_VECTOR_ROWS = 2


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
    band: int = 16  # row blocks that are worked on together
    persistent: bool = False


class ListedShape(NamedTuple):
    """Of the product of an expert and the pairs on its list."""

    block_rows: int
    block_out: int
    block_in: int
    num_warps: int
    num_stages: int


class TileShape(NamedTuple):
    """Of attention. A tile's rows are tokens x the query heads of one KV head."""

    block_rows: int
    block_keys: int
    num_warps: int
    num_stages: int
    programs_per_processor: int  # keys are split until there is this much to run
    min_split_keys: int
    bulk_copies: bool = False  # blocks that need no mask go through the copy engine
    max_registers: int | None = None  # of a thread, so that more programs fit a processor


def vector_shape(num_rows: int, in_width: int, normed: bool, gated: bool) -> VectorShape | None:
    """None where there are rows enough for the matrix units."""
    if num_rows > MAX_VECTOR_ROWS:
        return None
    if in_width <= 1024:
        return VectorShape(8, 512, 2) if gated else VectorShape(8, 1024, 4)
    if num_rows == 2:
        return VectorShape(4, 2048, 4)
    if normed or in_width < 4096:
        return VectorShape(2, min(4096, next_power_of_2(in_width)), 4)
    return VectorShape(4, 2048, 8)


# By area. Each keeps a processor's shared memory full of loads in flight.
_MATRIX_SHAPES = (
    MatrixShape(64, 16, 256, 4, 4, 512),
    MatrixShape(64, 32, 256, 4, 4, 512),
    MatrixShape(128, 32, 128, 4, 5, 512),
    MatrixShape(64, 64, 128, 4, 6, 512),
    MatrixShape(128, 64, 128, 4, 4, 0),
    MatrixShape(128, 128, 64, 8, 6, 0),
)
_LARGEST_MATRIX_SHAPES = {
    64: MatrixShape(64, 128, 128, 4, 4, 512),
    128: MatrixShape(128, 128, 64, 4, 3, 0),
    256: MatrixShape(128, 256, 64, 8, 4, 0),
}
_SHORT_GATED_SHAPE = MatrixShape(256, 128, 64, 8, 4, 0, band=16, persistent=True)
_LONG_GATED_SHAPE = MatrixShape(128, 256, 64, 8, 3, 0, band=8, persistent=True)


def matrix_shape(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, gated: bool
) -> MatrixShape | None:
    """None where cuBLAS is the faster, even with a separate pass for the gate."""
    if not card.is_hopper_class or in_width % 8:
        return None
    rows = next_power_of_2(num_rows)
    is_large = num_weight_rows * in_width >= 1 << 24
    if rows > (256 if gated or not is_large else 128):
        # Storing unaligned rows takes more shared memory than the short shape leaves.
        if gated and in_width <= 2048 and num_weight_rows % 32 == 0:
            return _SHORT_GATED_SHAPE
        return _LONG_GATED_SHAPE if gated and rows > 2048 else None
    if rows <= 32:
        return MatrixShape(max(16, rows), 64, 256, 4, 4, 1024)
    if num_rows > 64 and num_rows != rows:
        return None  # the copy engine is slow to pad a large tile
    # The smallest tile that needs no second wave.
    for shape in _MATRIX_SHAPES:
        num_programs = rows // shape.block_rows * -(-num_weight_rows // shape.block_out)
        if 0 < num_programs <= card.num_processors:
            return shape
    return _LARGEST_MATRIX_SHAPES[rows]


def pair_shapes(width: int, inner_width: int, num_chosen: int) -> tuple[VectorShape, VectorShape]:
    """Of an expert's two products with one token. The second holds a block of every expert."""
    gate_up = VectorShape(4, min(2048, max(256, next_power_of_2(width))), 4)
    block_in = min(next_power_of_2(inner_width), 8192 // next_power_of_2(num_chosen))
    return gate_up, VectorShape(4, max(256, block_in), 4)


def router_shape(num_tokens: int, item_bytes: int) -> tuple[int, int, int]:
    """Tokens, experts and inputs to a block."""
    return (16, 16, 512 // item_bytes) if num_tokens <= 1024 else (64, 64, 128 // item_bytes)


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
        return ListedShape(128, 128, 64, 8, 3)
    return ListedShape(128, 256, 64, 8, 4)


def query_group(card: Card, heads: Heads, item_bytes: int) -> int:
    """The query heads that a tile takes together: those of one KV head, if their sums fit."""
    group = heads.num_query // heads.num_kv
    if not heads.latent:
        return group
    limit = 64 if card.is_hopper_class and item_bytes == 2 else 16
    return max(size for size in range(1, limit + 1) if group % size == 0)


def attention_shapes(card: Card, heads: Heads, item_bytes: int) -> tuple[TileShape, TileShape]:
    """The narrow shape, which streams keys past a few rows, and the wide one, which multiplies."""
    min_rows = max(16, next_power_of_2(query_group(card, heads, item_bytes)))
    if heads.latent:
        if item_bytes == 4 or not card.is_hopper_class:
            shape = TileShape(16, 16, 8, 1 if item_bytes == 4 else 2, 1, 64)
            return shape, shape._replace(block_rows=64 // item_bytes)
        narrow = TileShape(min_rows, 64, 4 if min_rows < 64 else 8, 2, 1, 64)
        return narrow, TileShape(64 if heads.latent > 256 else 128, 64, 8, 2, 1, 256)
    head_bytes = next_power_of_2(heads.size) * item_bytes
    if item_bytes == 4 or (head_bytes > 256 and not card.is_hopper_class):
        block_keys = 32 if head_bytes <= 512 else 16
        narrow = TileShape(min_rows, block_keys, 4, 2, 2, 64)
        return narrow, TileShape(max(32, min_rows), block_keys, 4, 2, 2, 256)
    bulk_copies = card.is_hopper_class and heads.size * item_bytes % 16 == 0
    if head_bytes > 256:
        return TileShape(min_rows, 64, 4, 2, 2, 64), TileShape(128, 64, 8, 2, 1, 256, bulk_copies)
    narrow = TileShape(min_rows, 64, 4, 2, 4, 64, max_registers=128 if min_rows == 16 else None)
    return narrow, TileShape(128, 64, 4, 2, 2, 256, bulk_copies)


def merge_shape(num_tokens: int, size: int) -> tuple[int, int, int]:
    """Parts, heads and warps to a program. Few tokens have many parts each, and many tokens few."""
    if size > 256:
        return (32, 1, 8) if num_tokens <= 16 else (4, 2, 4)
    return (16, 1, 4) if num_tokens <= 16 else (4, 8, 4)
