"""Of products of up to a few hundred rows with 16-bit matrices on sm_90."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card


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
    evict: bool = True


def shape_for(block_rows: int, block_out: int, num_splits: int) -> SlabShape:
    num_groups = 2 if block_rows == 256 else cdiv(block_rows, 64)
    input_stages = {256: 4, 192: 4, 128: 6}.get(block_rows, 8)
    return SlabShape(block_rows, block_out, num_splits, num_groups, input_stages, 1, 2)


@functools.cache
def slab_shape(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, gated: bool
) -> SlabShape | None:
    if num_rows > 256 or num_weight_rows * in_width < 1 << 23:
        return None
    block_rows = max(16, next_power_of_2(num_rows)) if num_rows <= 128 else cdiv(num_rows, 64) * 64
    if gated:
        return shape_for(block_rows, 112, 1)
    if num_weight_rows == 6144:
        return shape_for(block_rows, 48, 1) if block_rows <= 128 else shape_for(block_rows, 96, 2)
    if num_weight_rows == 4096:
        return shape_for(block_rows, 64, 2) if block_rows < 256 else shape_for(128, 128, 2)
    return shape_for(block_rows, 112, 1)
