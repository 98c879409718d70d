"""Of products with quantised matrices on sm_90, and how programs share their tiles."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card

_MAX_STAGES = 8
_MAX_PARTS = 8
_BYTES_IN_FLIGHT = 48 << 10  # of a program's weights
# Microseconds on an H100, by a tile's rows and consumers: for a step, and to add one part.
_TIMES_US = {
    (16, 2): (0.5, 1.15),
    (32, 2): (0.5, 1.15),
    (64, 2): (0.55, 1.45),
    (128, 2): (0.76, 2.9),
    (128, 3): (0.96, 4.3),
    (192, 2): (0.97, 4.3),
    (256, 2): (1.22, 5.7),
}


class StripShape(NamedTuple):
    block_rows: int
    num_consumers: int
    depth: int = 1  # blocks to a step
    # Whether a block's scale had better multiply its sums. With few rows they are fewer.
    scales_sums: bool = False


class StripRings(NamedTuple):
    num_stages: int
    num_slots: int
    num_turns: int
    steps_in_flight: int
    frees_early: bool


class Sharing(NamedTuple):
    num_programs: int
    num_shared: int  # steps
    share: int


def strip_shapes(num_rows: int) -> tuple[StripShape, ...]:
    """A taller tile widens each weight fewer times, but may have more padding, or be too few."""
    if num_rows <= 32:
        return (StripShape(max(16, next_power_of_2(num_rows)), 2, 2, scales_sums=True),)
    if num_rows <= 64:
        return (StripShape(64, 2, 2),)
    if num_rows <= 128:
        return (StripShape(128, 2),)
    return StripShape(256, 2), StripShape(128, 3), StripShape(192, 2), StripShape(128, 2)


def rings(room: int, stage_bytes: int, slot_bytes: int, num_consumers: int) -> StripRings:
    """With fewer than three stages, consumers would wait for their inputs."""
    step_bytes = num_consumers * slot_bytes
    num_stages = min(_MAX_STAGES, room // (stage_bytes + step_bytes))
    if 3 * stage_bytes + step_bytes + slot_bytes <= room:
        num_stages = max(3, num_stages)
    num_slots = min(_MAX_STAGES * num_consumers, (room - num_stages * stage_bytes) // slot_bytes)
    num_steps = max(num_stages, cdiv(num_slots, num_consumers))
    in_flight = min(num_steps, max(2, cdiv(_BYTES_IN_FLIGHT, step_bytes)))
    is_short = num_slots < 3 * num_consumers
    return StripRings(num_stages, num_slots, num_steps * num_consumers, in_flight, is_short)


@functools.lru_cache(4096)
def fastest(
    card: Card,
    choices: tuple[StripShape, ...],
    num_rows: int,
    num_strips: int,
    num_blocks: int,
    invariant: bool,
) -> tuple[StripShape, Sharing]:
    plans = []
    for shape in choices:
        num_tiles = cdiv(num_rows, shape.block_rows) * cdiv(num_strips, shape.num_consumers)
        num_steps = cdiv(num_blocks, shape.depth)
        step_us, part_us = _TIMES_US[shape.block_rows, shape.num_consumers]
        for sharing in _sharings(card, num_tiles, num_steps)[: 1 if invariant else None]:
            num_waves = cdiv(num_tiles - sharing.num_shared // num_steps, card.num_processors)
            time_us = num_waves * num_steps * step_us
            if sharing.num_shared:
                time_us += sharing.share * step_us + cdiv(num_steps, sharing.share) * part_us
            plans.append((time_us, shape, sharing))
    return min(plans)[1:]


def _sharings(card: Card, num_tiles: int, num_steps: int) -> list[Sharing]:
    """The first shares nothing, and the others the tiles that would not fill a last wave.

    A share is an equal part of a tile, or some quarters of one. So programs keep in step, and find
    each other's inputs in L2.
    """
    num_waves, num_left = divmod(num_tiles, card.num_processors)
    num_shared, quarter = num_left * num_steps, cdiv(num_steps, 4)
    num_parts = min(_MAX_PARTS, card.num_processors // max(1, num_left))
    shares = [cdiv(num_steps, n) for n in range(2, num_parts + 1)]
    shares.append(cdiv(num_shared, card.num_processors * quarter) * quarter)
    return [Sharing(min(num_tiles, card.num_processors), 0, 1)] + [
        Sharing(card.num_processors if num_waves else cdiv(num_shared, share), num_shared, share)
        for share in shares
        if num_left and share < num_steps
    ]
