"""Of products of up to a few hundred rows with 16-bit matrices on sm_90."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card

# What one processor does in a nanosecond, while all are busy.
_L2_BYTES = 90
_MEMORY_BYTES = 45  # at most, if others leave it the bandwidth
_MULTIPLY_ADDS = 3200
_ENDING_NS = 500


class SlabShape(NamedTuple):
    block_rows: int
    block_out: int  # rows of weights
    num_splits: int
    num_groups: int
    input_stages: int
    input_depth: int
    weight_depth: int
    room_kib: int = 220
    registers: int = 96


def shape_for(block_rows: int, block_out: int, num_splits: int) -> SlabShape:
    num_groups = 2 if block_rows == 256 else cdiv(block_rows, 64)
    stages, depth = {256: (4, 1), 192: (4, 1), 128: (3, 2), 64: (5, 2)}.get(block_rows, (8, 2))
    return SlabShape(block_rows, block_out, num_splits, num_groups, stages, depth, 2)


def ranked(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, gated: bool
) -> list[SlabShape]:
    rows = max(16, next_power_of_2(num_rows)) if num_rows <= 128 else cdiv(num_rows, 64) * 64

    def busy_ns(shape: SlabShape) -> float:
        block_rows, block_out, num_splits = shape[:3]
        num_tiles = cdiv(rows, block_rows) * cdiv(num_weight_rows, block_out)
        num_turns = cdiv(num_tiles * num_splits, card.num_processors)
        if num_splits > 1 and (num_turns > 1 or block_out % (16 << gated)):
            return float("inf")
        column_ns = max(
            2 * (block_rows + block_out) / _L2_BYTES,
            2 * block_out * block_rows / rows / _MEMORY_BYTES,
            max(64, block_rows) * block_out / _MULTIPLY_ADDS,
        )
        column_ns = column_ns * (1 if block_rows == rows else 1.3) + 0.5
        return num_turns * (in_width / num_splits * column_ns + num_splits * _ENDING_NS)

    heights = [h for h in (16, 32, 64, 128, 192, 256) if h == rows or (h >= 64 and 2 * h == rows)]
    return sorted(
        (
            shape_for(h, n, s)
            for h in heights
            for n in range(16, 113 if h == 256 else 129, 16)
            for s in (1, 2)
        ),
        key=busy_ns,
    )


@functools.cache
def slab_shape(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, gated: bool
) -> SlabShape | None:
    if num_rows > 256 or num_weight_rows * in_width < 1 << 23:
        return None
    if num_weight_rows > 1 << 16 and num_rows > 64:
        return None
    return ranked(card, num_rows, num_weight_rows, in_width, gated)[0]
