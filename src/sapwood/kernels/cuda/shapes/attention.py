"""Of attention's tiles, and of the merge of their parts."""

from typing import NamedTuple

from triton import next_power_of_2

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.interface import Heads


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
    prefetches: bool = False  # its first keys, before its queries are ready
    is_relayed: bool = False  # whether `relay` runs it, rather than `paged`
    query_stages: int = 1  # of a relayed one
    lags: bool = False  # whether its values are multiplied during the next block's softmax
    is_queued: bool = False  # whether `queued` runs it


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
        narrow = TileShape(min_rows, 32, 4, 2, 2, 64, prefetches=True)
        return narrow, TileShape(max(64, min_rows), 32, 8, 2, 1, 256)
    head_bytes = next_power_of_2(heads.size) * item_bytes
    if item_bytes == 4 or (head_bytes > 256 and not card.is_hopper_class):
        block_keys = 32 if head_bytes <= 512 else 16
        narrow = TileShape(min_rows, block_keys, 4, 2, 2, 64)
        return narrow, TileShape(max(32, min_rows), block_keys, 4, 2, 2, 256)
    bulk_copies = card.is_hopper_class and heads.size * item_bytes % 16 == 0
    if head_bytes > 256:
        narrow = TileShape(min_rows, 64, 4, 2, 2, 64, prefetches=True)
        return narrow, TileShape(128, 64, 8, 2, 1, 256, bulk_copies)
    max_registers = 128 if min_rows == 16 else None
    narrow = TileShape(min_rows, 64, 4, 2, 4, 64, max_registers=max_registers, prefetches=True)
    if head_bytes <= 128:  # two blocks are in flight, as in `for_fp8_cache`
        narrow = narrow._replace(num_stages=5)
    # In a short window nearly every block needs a mask, so one loop had better take them all.
    wide = TileShape(128, 64, 4, 2, 2, 256, bulk_copies and not stays_whole(window))
    if card.capability < 90 and head_bytes == 256:  # operands pass through registers, which spill
        wide = wide._replace(num_warps=8)
    return narrow, wide


def queued_shape(heads: Heads, window: int | None) -> TileShape | None:
    """On sm_90, where `queued` takes narrow tiles of 16 bits."""
    if heads.size != 128 or heads.latent or heads.num_query > 16 * heads.num_kv:
        return None
    return None if stays_whole(window) else TileShape(16, 64, 4, 3, 1, 384, is_queued=True)


def crowded_shape(card: Card, heads: Heads, window: int | None, narrow: TileShape) -> TileShape:
    """For narrow tiles of 16 bits that are so many as to fill the card without a cut.

    A short window's tile spends much of its time starting and ending, so twice as many run at once.
    """
    if (
        card.capability == 90
        and heads.size == 64
        and narrow.block_rows == 16
        and stays_whole(window)
    ):
        return narrow._replace(
            num_warps=2, num_stages=2, programs_per_processor=8, prefetches=False
        )
    return narrow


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
    if num_tokens <= 4:
        return (128, 1, 32, 2) if size > 256 else (16, 1, min(32, columns), 1)
    if num_tokens <= 16:
        return 8, 1, min(128, columns), 1
    return 4, 2 if size > 256 else 4 if size > 128 else 8, columns, 4
