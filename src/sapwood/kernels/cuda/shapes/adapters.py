"""Of an adapter's two products."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card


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
