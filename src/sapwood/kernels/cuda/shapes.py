"""Tile shapes, as rules. Nothing is tuned at start-up.

They were fitted on an H100, where `benchmarks/tiles.py` times their neighbours. Those for other
cards follow from them, and from the shared memory that such a card has.
"""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.interface import Heads

MAX_VECTOR_ROWS = 2


class VectorShape(NamedTuple):
    block_out: int
    block_in: int
    num_warps: int
    # Of a thread. Left alone, the compiler may load so far ahead that few programs fit a processor.
    max_registers: int | None = None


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
    """Of a product that gathers its rows, such as the pairs on an expert's list."""

    block_rows: int
    block_out: int
    block_in: int
    num_warps: int
    num_stages: int
    halves: bool = False  # whether a block that is at most half full does half the arithmetic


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


class DownShape(NamedTuple):
    """Of the product that takes tokens down to their adapters' rank."""

    split_width: int  # of the inputs, for one program
    block_rows: int
    block_in: int
    num_stages: int


class UpShape(NamedTuple):
    slot_stages: int
    block_rows: int
    block_out: int
    num_warps: int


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
    prefetch_keys: int = 0  # that a program asks for before its queries are ready
    is_relayed: bool = False  # whether `relay` runs it, rather than `paged`
    query_stages: int = 1  # of a relayed one
    lags: bool = False  # whether its values are multiplied during the next block's softmax


def vector_shape(
    num_rows: int, num_weight_rows: int, in_width: int, normed: bool, gated: bool
) -> VectorShape:
    if in_width <= 1024:
        return VectorShape(8, 512, 2) if gated else VectorShape(8, 1024, 4)
    if num_rows == 2:
        return VectorShape(4, 2048, 4)
    if normed and 2048 < in_width <= 3072 and num_weight_rows <= 8192:  # blocks are part empty
        return VectorShape(4, 4096, 4)
    if not normed and in_width == 4096 and 2048 < num_weight_rows < 4096:  # or a wave and a bit
        return VectorShape(2, 2048, 4)
    if normed or in_width < 4096:
        return VectorShape(2, min(4096, next_power_of_2(in_width)), 4)
    return VectorShape(4, 2048, 8)


def quantized_vector_shape(num_rows: int, in_width: int, bits: int) -> VectorShape:
    """A thread has 128 bytes in flight. With 4 bits, many rows share the work on each input."""
    if bits == 4 and num_rows == 1 and 2048 < in_width <= 4096:  # no loop, so twice as many fit
        return VectorShape(16, 4096, 4, 168)
    block_in = min(4096, max(4096 // bits, next_power_of_2(in_width)))
    num_threads = min(128, block_in * bits // 128)
    block_out = 1024 * num_threads // (block_in * bits)
    return VectorShape(block_out, block_in, num_threads // 32, 128 if num_rows == 1 else 168)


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
_SHORT_SHAPE = MatrixShape(256, 128, 64, 8, 4, 0, band=16, persistent=True)
_LONG_SHAPE = MatrixShape(128, 256, 64, 8, 3, 0, band=8, persistent=True)


def suits_cublas(num_rows: int, num_weight_rows: int, in_width: int, gated: bool) -> bool:
    """Whether it is faster than the matrix kernel, even with a separate pass for the gate."""
    rows = next_power_of_2(num_rows)
    is_large = num_weight_rows * in_width >= 1 << 24
    if rows > (256 if gated or not is_large else 128):
        return not (gated and (rows > 2048 or _is_short(num_weight_rows, in_width)))
    return num_rows > 64 and num_rows != rows  # the copy engine is slow to pad a large tile


def suits_fused_gelu(num_rows: int, in_width: int) -> bool:
    """Whether a pass of its own would cost more than cuBLAS saves, if a tile's is a cheap one."""
    return num_rows > 2048 and in_width <= 2048


def suits_scaled_cublas(num_rows: int, num_weight_rows: int) -> bool:
    """The same for fp8, where nothing but a bias follows the product."""
    return num_rows > 256 and num_weight_rows % 16 == 0


def matrix_shape(
    card: Card,
    num_rows: int,
    num_weight_rows: int,
    in_width: int,
    gated: bool,
    item_bytes: int,
    out_bytes: int,
) -> MatrixShape:
    shape = _matrix_shape(card, next_power_of_2(num_rows), num_weight_rows, in_width, gated)
    # A persistent program stores through what its loads leave of shared memory.
    if shape.persistent and (out_bytes == 4 or (not gated and num_weight_rows % 16)):
        shape = _LARGEST_MATRIX_SHAPES[256]
    if item_bytes == 2:
        return shape
    if gated and shape == _LONG_SHAPE:
        shape = shape._replace(num_stages=4, persistent=False)
    # As many bytes in flight. The copy engine takes at most 256 columns at a time.
    if shape.block_in == 256:
        return shape._replace(num_stages=2 * shape.num_stages, prefetch=2 * shape.prefetch)
    return shape._replace(block_in=2 * shape.block_in, prefetch=2 * shape.prefetch)


def _matrix_shape(
    card: Card, rows: int, num_weight_rows: int, in_width: int, gated: bool
) -> MatrixShape:
    if rows <= 32:
        return MatrixShape(max(16, rows), 64, 256, 4, 4, 1024)
    if rows > 256 and gated and _is_short(num_weight_rows, in_width):
        return _SHORT_SHAPE
    if rows > 2048:
        return _LONG_SHAPE
    # The smallest tile that needs no second wave.
    for shape in _MATRIX_SHAPES:
        num_programs = rows // shape.block_rows * -(-num_weight_rows // shape.block_out)
        if 0 < num_programs <= card.num_processors:
            return shape
    return _LARGEST_MATRIX_SHAPES[min(256, rows)]


def _is_short(num_weight_rows: int, in_width: int) -> bool:
    # Storing unaligned rows takes more shared memory than the short shape leaves.
    return in_width <= 2048 and num_weight_rows % 32 == 0


def suits_widening(num_rows: int, num_weight_rows: int, in_width: int) -> bool:
    """Whether it pays to widen a matrix once, rather than in every tile. The copy is bounded."""
    return num_rows > 256 and num_weight_rows * in_width <= 1 << 27


def widening_shape(group: int) -> tuple[int, int]:
    """Rows and columns."""
    block_in = _within_group(128, group)
    return 4096 // block_in, block_in


def tiled_shape(card: Card, rows: int, group: int, item_bytes: int, widens: bool) -> ListedShape:
    """For about that many rows. Only the first two sizes follow them, so sums keep their order."""
    block_rows = min(128 if card.is_hopper_class else 64, max(16, next_power_of_2(rows)))
    if item_bytes == 4:
        return ListedShape(min(32, block_rows), 64, 32, 4, 2)
    if widens and card.is_hopper_class:  # a tile of 16 rows takes longer than one of 32
        block_rows = max(32, block_rows)
    block_in = _within_group(128 if widens or item_bytes == 1 else 64, group)
    if block_rows == 128:
        return ListedShape(128, 128, block_in, 8, 3)
    return ListedShape(block_rows, 64, block_in, 4, 4 if block_rows < 64 else 3)


def split_width(card: Card, num_tiles: int, in_width: int, shape: ListedShape) -> int:
    num_splits = _num_splits(card, num_tiles, in_width, shape.num_warps)
    return -(-in_width // (num_splits * shape.block_in)) * shape.block_in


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
    if shape.block_rows == 128 and usual_pairs >= 1024:  # so many that little of it is padding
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
    num_splits = _num_splits(card, num_tiles, in_width, shape.num_warps) if splits else 1
    return shape._replace(prefetch=4 if shape.block_rows < 128 else 0, num_splits=num_splits)


def fp4_pair_shape(num_summed: int | None, item_bytes: int) -> Fp4PairShape:
    """For `up`, or for a `down` that sums so many pairs. A warp takes 16 rows of weights a step."""
    pairs = next_power_of_2(num_summed or 1)
    steps_ahead = 1 if item_bytes == 4 else 6 if pairs <= 16 else 3
    if num_summed is None:
        return Fp4PairShape(1, 16, 8, 8, steps_ahead)
    return Fp4PairShape(pairs, 4, max(1, 16 // pairs), min(16, max(4, pairs // 4)), steps_ahead)


def _num_splits(card: Card, num_tiles: int, in_width: int, num_warps: int) -> int:
    """Inputs are split until each processor has a few programs, to hide each other's waits."""
    return max(1, min(16 // num_warps * card.num_processors // num_tiles, 8, in_width // 512))


def _within_group(limit: int, group: int) -> int:
    """The largest power of two that divides both."""
    return math.gcd(limit, group)


def down_shape(
    card: Card, num_tokens: int, in_width: int, item_bytes: int, invariant: bool
) -> DownShape:
    """If `invariant`, the same for any number of tokens: splits decide the order of the sums."""
    is_tuned = card.is_hopper_class and item_bytes == 2 and in_width >= 1024
    if is_tuned and num_tokens <= 256 and not invariant:
        # Decoding tokens mix their slots, so each block of them reads every adapter.
        split_width = max(1024, cdiv(in_width, 16 * 128) * 128)
        block_rows, num_stages = (64, 6) if num_tokens <= 64 else (128, 4)
        return DownShape(split_width, block_rows, 128, num_stages)
    block_in = min(512 // item_bytes, max(16, next_power_of_2(in_width)))
    num_splits = min(8, cdiv(in_width, 2048))
    return DownShape(cdiv(in_width, num_splits * block_in) * block_in, 32, block_in, 4)


def up_shape(num_tokens: int, item_bytes: int, invariant: bool) -> UpShape:
    if item_bytes == 4 or (num_tokens == 1 and not invariant):
        return UpShape(1, 16, 64, 4)
    return UpShape(5, 16 if num_tokens <= 32 and not invariant else 64, 64, 4)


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


def rope_heads(size: int) -> int:
    """To a program, whose threads then hold at most 16 numbers each."""
    return min(16, max(1, 2048 // next_power_of_2(size)))


def query_group(card: Card, heads: Heads, item_bytes: int) -> int:
    """The query heads that a tile takes together: those of one KV head, if their sums fit."""
    group = heads.num_query // heads.num_kv
    if not heads.latent:
        return group
    limit = 64 if card.is_hopper_class and item_bytes == 2 else 16
    return max(size for size in range(1, limit + 1) if group % size == 0)


def stays_whole(window: int | None) -> bool:
    """Whether a tile streams so few keys in less time than a merge of parts takes to launch."""
    return window is not None and window <= 128


def attention_shapes(
    card: Card, heads: Heads, item_bytes: int, window: int | None = None
) -> tuple[TileShape, TileShape]:
    """The narrow shape, which streams keys past a few rows, and the wide one, which multiplies."""
    min_rows = max(16, next_power_of_2(query_group(card, heads, item_bytes)))
    if heads.latent:
        if item_bytes == 4 or not card.is_hopper_class:
            shape = TileShape(16, 16, 8, 1 if item_bytes == 4 else 2, 1, 64)
            return shape, shape._replace(block_rows=64 // item_bytes)
        # From sm_100 on, a product of 64 rows keeps more of its operands in shared memory.
        block_keys = 32 if card.capability >= 100 else 64
        narrow = TileShape(min_rows, block_keys, 4 if min_rows < 64 else 8, 2, 1, 64)
        return narrow, TileShape(64 if heads.latent > 256 else 128, block_keys, 8, 2, 1, 256)
    if heads.size > 256:  # the sums of 64 rows then fill the registers of eight warps
        if item_bytes == 4:
            shape = TileShape(min_rows, 16, 8, 1, 1, 64)
            return shape, shape
        if not card.is_hopper_class:
            narrow = TileShape(min_rows, 32, 8, 2, 1, 64)
            return narrow, TileShape(max(32, min_rows), 16, 8, 2, 1, 256)
        narrow = TileShape(min_rows, 32, 4, 2, 2, 64, prefetch_keys=64)
        return narrow, TileShape(max(64, min_rows), 32, 8, 2, 1, 256)
    head_bytes = next_power_of_2(heads.size) * item_bytes
    if item_bytes == 4 or (head_bytes > 256 and not card.is_hopper_class):
        block_keys = 32 if head_bytes <= 512 else 16
        narrow = TileShape(min_rows, block_keys, 4, 2, 2, 64)
        return narrow, TileShape(max(32, min_rows), block_keys, 4, 2, 2, 256)
    bulk_copies = card.is_hopper_class and heads.size * item_bytes % 16 == 0
    if head_bytes > 256:
        narrow = TileShape(min_rows, 64, 4, 2, 2, 64, prefetch_keys=64)
        return narrow, TileShape(128, 64, 8, 2, 1, 256, bulk_copies)
    narrow = TileShape(min_rows, 64, 4, 2, 4, 64, max_registers=128 if min_rows == 16 else None)
    if head_bytes <= 128:  # two blocks are in flight, as in `for_fp8_cache`
        narrow = narrow._replace(num_stages=5, prefetch_keys=256 if stays_whole(window) else 64)
    # In a short window nearly every block needs a mask, so one loop had better take them all.
    return narrow, TileShape(128, 64, 4, 2, 2, 256, bulk_copies and not stays_whole(window))


def relayed_shapes(
    card: Card, heads: Heads, window: int | None
) -> tuple[TileShape, TileShape] | None:
    """Where `relay` takes wide tiles of 16 bits, the usual shape, and that for `is_deep` steps."""
    if card.capability != 90 or query_group(card, heads, 2) > 64:
        return None
    pair = TileShape(128, 64, 4, 2, 1, 128, is_relayed=True, lags=True)
    # Three consumers read keys from L2 the least often, which counts once power limits the clock.
    trio = pair._replace(block_rows=192, block_keys=128, lags=False)
    alone = pair._replace(block_rows=64, num_warps=8)
    match heads.size, heads.latent:
        case 64, 0 if stays_whole(window):
            shape = trio._replace(block_keys=64, num_stages=4, query_stages=2)
        case 64, 0:
            shape = trio._replace(num_stages=4, query_stages=2)
        case 128, 0:
            return pair._replace(block_keys=128, query_stages=2), trio
        case 256, 0:
            shape = pair
        case 512, 0:
            shape = alone._replace(num_stages=1)
        case 576, 512:
            shape = alone._replace(min_split_keys=64, lags=False)
        case _:
            return None
    return shape, shape


def is_deep(num_tokens: int, mean_keys: float | None) -> bool:
    """Whether a step has many tokens that see many keys. A graph's may see any number."""
    return num_tokens > 2048 and (mean_keys is None or mean_keys >= 8192)


def expanded_shape(card: Card, key_size: int, value_size: int) -> TileShape | None:
    """For `relay`, of latents that are expanded into heads of these sizes."""
    if card.capability != 90 or (key_size, value_size) not in ((192, 128), (256, 256)):
        return None
    return TileShape(
        128, 64 if value_size == 256 else 128, 4, 2, 1, 128, is_relayed=True, lags=True
    )


def for_fp8_cache(shape: TileShape, heads: Heads, is_wide: bool, item_bytes: int) -> TileShape:
    """The same tile, loaded in another way. `item_bytes` are the queries'."""
    if is_wide or heads.latent or item_bytes == 4:
        return shape._replace(bulk_copies=shape.bulk_copies and heads.size % 32 == 0)
    # Two blocks are then in flight, with the bytes of one plain one. Page ids take 2 stages.
    return shape._replace(num_stages=5)


def merge_shape(num_tokens: int, size: int) -> tuple[int, int, int, int]:
    """Parts, heads, columns and warps to a program. Few tokens have many parts each."""
    columns = max(16, next_power_of_2(size))
    if size > 256:
        if num_tokens <= 4:
            return 64, 1, 64, 2
        return (32, 1, columns, 8) if num_tokens <= 16 else (4, 2, columns, 4)
    return (16, 1, columns, 4) if num_tokens <= 16 else (4, 4 if size > 128 else 8, columns, 4)
