"""Of products of up to 256 rows with plain matrices on sm_90."""

import functools
from typing import NamedTuple

from triton import cdiv

from sapwood.kernels.cuda.launch import Card

_MIN_SIZE = 8 << 20  # a smaller matrix takes less time than this kernel's start and end
# The inputs' stages and the blocks in each, by a tile's rows. Fewer stages would leave it waiting.
# Steps between two of these sizes share their kernels.
_INPUT_RINGS = {16: (8, 2), 32: (8, 2), 64: (5, 2), 128: (3, 2), 192: (4, 1), 256: (4, 1)}
# What one processor does in a nanosecond, while all are busy.
_L2_BYTES = 90
_MEMORY_BYTES = 45  # at most, if others leave it the bandwidth
_MULTIPLY_ADDS = 3200
_COLUMN_NS = 0.5
_ENDING_NS = 500


class SlabShape(NamedTuple):
    block_rows: int
    block_out: int  # rows of weights
    num_splits: int
    input_stages: int
    input_depth: int  # blocks to a stage


def shape_for(block_rows: int, block_out: int, num_splits: int) -> SlabShape:
    return SlabShape(block_rows, block_out, num_splits, *_INPUT_RINGS[block_rows])


def suits_slabs(num_rows: int, num_weight_rows: int, in_width: int) -> bool:
    """In 16 bits, the matrix kernel is as fast for many rows of a narrow model."""
    return num_rows <= 64 or min(num_weight_rows, in_width) > 2048


@functools.cache
def slab_shape(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, gated: bool
) -> SlabShape | None:
    """The one that keeps a processor least busy. None where other kernels are faster."""
    is_head = num_weight_rows > 1 << 16  # whose many tiles would each wait for an ending
    if num_rows > (64 if is_head else max(_INPUT_RINGS)) or num_weight_rows * in_width < _MIN_SIZE:
        return None
    rows = next(each for each in _INPUT_RINGS if each >= num_rows)
    times_ns = {}
    for height in [h for h in _INPUT_RINGS if h == rows or 2 * h == rows >= 128]:
        for block_out in range(16, 113 if height == 256 else 129, 16):
            num_tiles = rows // height * cdiv(num_weight_rows, block_out)
            tile_ns = in_width * _column_ns(height, block_out, rows)
            num_turns = cdiv(num_tiles, card.num_processors)
            times_ns[height, block_out, 1] = num_turns * (tile_ns + _ENDING_NS)
            if 2 * num_tiles <= card.num_processors and block_out % (16 << gated) == 0:
                times_ns[height, block_out, 2] = tile_ns / 2 + 2 * _ENDING_NS
    return shape_for(*min(times_ns, key=times_ns.__getitem__))


def _column_ns(block_rows: int, block_out: int, num_rows: int) -> float:
    bound_ns = max(
        2 * (block_rows + block_out) / _L2_BYTES,
        2 * block_out * block_rows / num_rows / _MEMORY_BYTES,
        max(64, block_rows) * block_out / _MULTIPLY_ADDS,
    )
    # Programs that share a slab measure slower than their bounds.
    return bound_ns * (1 if block_rows == num_rows else 1.3) + _COLUMN_NS
