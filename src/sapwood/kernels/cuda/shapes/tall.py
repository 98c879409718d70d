"""Of a narrow model's products of many rows on sm_90."""

from typing import NamedTuple

from triton import next_power_of_2

from sapwood.kernels.cuda.launch import Card


class TallShape(NamedTuple):
    num_consumers: int
    part_rows: int
    num_parts: int
    depth: int  # blocks to a stage
    num_stages: int


def _shape_for(num_consumers: int, block_out: int, part_rows: int) -> TallShape:
    """Its stages fill shared memory."""
    depth, num_stages = (1, 4) if block_out == 256 else (2, 5 - num_consumers)
    return TallShape(num_consumers, part_rows, block_out // part_rows, depth, num_stages)


def storing_shape(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, num_kv: int, size: int
) -> TallShape | None:
    """None where other kernels are faster, as they are for a wave or two that are half empty."""
    rows, kv_width = next_power_of_2(num_rows), num_kv * size
    widths = [x for x in (128, 256) if kv_width % x == 0 and num_weight_rows % x == 0]
    if not widths or rows <= 64 or in_width < 512:
        return None
    if rows > 2048:
        return _shape_for(2, widths[-1], size) if in_width <= 10 * widths[-1] else None
    for num_consumers, block_out in (1, 128), (2, 128), (2, widths[-1]):
        num_tiles = rows // (64 * num_consumers) * num_weight_rows // block_out
        if in_width <= 1024 and 64 <= num_tiles <= card.num_processors:
            return _shape_for(num_consumers, block_out, size)
    return None


def gated_shape(num_rows: int, in_width: int) -> TallShape | None:
    """Elsewhere the matrix kernel is as fast."""
    return _shape_for(2, 256, 128) if num_rows > 2048 and 512 <= in_width <= 1024 else None
