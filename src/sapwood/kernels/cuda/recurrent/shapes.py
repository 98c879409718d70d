"""Tile shapes of the recurrent kernels, as rules.

None follows a step's size. So a model compiles each kernel once, and a token that is taken alone
gets the same bits in any step.
"""

import math
from typing import NamedTuple

from triton import next_power_of_2

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.cuda.recurrent.runs import RunSizes

# With this few tokens in the whole step, launching the kernels for blocks saves less than it costs.
MAX_TOKENS_WITHOUT_BLOCKS = 16


class ChannelStrips(NamedTuple):
    """Of a kernel that walks along a tile with some strips of channels."""

    block_strips: int
    block_strip: int
    num_warps: int
    num_stages: int


class MixingShape(NamedTuple):
    block_heads: int
    num_warps: int
    max_registers: int | None  # of a thread, so that more programs fit a processor


class ScanShape(NamedTuple):
    block_value: int
    num_warps: int
    num_stages: int
    max_registers: int | None
    programs_per_processor: int  # beyond this many, a program takes several matrices in turn


def run_sizes(card: Card, item_bytes: int) -> RunSizes:
    """The work on a short chunk's tokens hides behind the traffic of its state.

    Older cards pass both sides of a product through registers, which 64 tokens would overflow.
    For sm_100, Triton cannot compile Mamba-2's mixing with that many.
    """
    block = 16 if item_bytes == 4 else 64 if card.capability == 90 else 32
    return RunSizes(tile=16, block=block, max_short=8)


def block_key(key_size: int) -> int:
    return max(16, next_power_of_2(key_size))


def strip_shape(strip: int) -> ChannelStrips:
    """A thread takes 8 channels, if the strip allows. A lone warp waits at no barrier."""
    block_strip = next_power_of_2(strip)
    num_warps = min(16, max(1, block_strip // 256))
    return ChannelStrips(
        max(1, 256 // block_strip), block_strip, num_warps, 4 if strip <= 4096 else 2
    )


def token_scan_shape(key_size: int, value_size: int, item_bytes: int) -> ScanShape:
    """A thread holds 64 numbers of the matrix. Slices spread even one token's heads over a card.

    Each needs its own copy of the pending keys, and there is room for four bytes of each number.
    """
    assert value_size <= 640, "the terms have room for 40 positions"
    columns = next_power_of_2(value_size)
    block_value = min(columns, max(16, 8192 // block_key(key_size), columns * item_bytes // 4))
    num_warps = min(16, max(1, block_key(key_size) * block_value // 2048))
    return ScanShape(block_value, num_warps, 1, 128, 128)


def mixing_shape(heads_per_key: int, is_delta: bool) -> MixingShape:
    """An inversion leaves no registers in which to keep the keys' products for another head."""
    return MixingShape(1, 1, None) if is_delta else MixingShape(math.gcd(heads_per_key, 8), 4, 168)


def block_scan_shape(card: Card, key_size: int, value_size: int, item_bytes: int) -> ScanShape:
    """Each warp takes 16 of the values' columns. Half a head to a program lets two prompts fill
    an H100, at the price of a pass for the norm.
    """
    block_value = max(16, next_power_of_2(value_size))
    if item_bytes == 4 or key_size > 128:
        return ScanShape(min(32, block_value), 4, 1, None, 2)
    return ScanShape(min(64, block_value), 4, 3, None, 1 if card.is_hopper_class else 2)
