"""Of products with quantised matrices on sm_90, and how programs share their tiles."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card

NUM_CONSUMERS = 2
_MAX_STAGES = 8
_MAX_PARTS = 8
_BYTES_IN_FLIGHT = 48 << 10  # of a program's weights


class StripShape(NamedTuple):
    heights: tuple[int, ...]  # that its tiles may have, with one kernel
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


_TALL = StripShape(tuple(range(80, 193, 16))), StripShape(tuple(range(208, 257, 16)))


def strip_shapes(num_rows: int) -> tuple[StripShape, ...]:
    """A taller tile widens each weight fewer times, but may have more padding, or be too few.

    Each shape is a kernel for each kind of matrix, which a first start spends seconds compiling.
    """
    if num_rows <= 64:
        return (StripShape((max(16, next_power_of_2(num_rows)),), 2, scales_sums=num_rows <= 32),)
    return _TALL[:1] if num_rows <= 128 else _TALL


def rings(room: int, stage_bytes: int, slot_bytes: int) -> StripRings:
    """With fewer than three stages, consumers would wait for their inputs."""
    step_bytes = NUM_CONSUMERS * slot_bytes
    num_stages = min(_MAX_STAGES, room // (stage_bytes + step_bytes))
    if 3 * stage_bytes + step_bytes + slot_bytes <= room:
        num_stages = max(3, num_stages)
    num_slots = min(_MAX_STAGES * NUM_CONSUMERS, (room - num_stages * stage_bytes) // slot_bytes)
    num_steps = max(num_stages, cdiv(num_slots, NUM_CONSUMERS))
    in_flight = min(num_steps, max(2, cdiv(_BYTES_IN_FLIGHT, step_bytes)))
    is_short = num_slots < 3 * NUM_CONSUMERS
    return StripRings(num_stages, num_slots, num_steps * NUM_CONSUMERS, in_flight, is_short)


@functools.lru_cache(4096)
def fastest(
    card: Card,
    choices: tuple[StripShape, ...],
    num_rows: int,
    num_strips: int,
    num_blocks: int,
    invariant: bool,
) -> tuple[StripShape, int, Sharing]:
    """With the height of its tiles."""
    plans = []
    for shape, height in [(each, height) for each in choices for height in each.heights]:
        num_tiles = cdiv(num_rows, height) * cdiv(num_strips, NUM_CONSUMERS)
        sizes = num_tiles, cdiv(num_blocks, shape.depth)
        for sharing in _sharings(card, *sizes)[: 1 if invariant else None]:
            time_us = _time_us(card, height, *sizes, sharing)
            plans.append((time_us, shape, height, sharing))
    return min(plans)[1:]


def _time_us(card: Card, height: int, num_tiles: int, num_steps: int, sharing: Sharing) -> float:
    """Fitted on an H100, to within 3%. Few rows still wait for their weights to be widened."""
    size, share = max(96, height) / 128, sharing.share if sharing.num_shared else 0
    num_waves = cdiv(num_tiles - sharing.num_shared // num_steps, card.num_processors)
    time_us = (num_waves * num_steps + share) * (0.3 + 0.36 * size) + 2.2 * num_waves
    time_us += 0.12 * size * num_tiles * num_steps / card.num_processors  # power is shared
    if share:
        time_us += 2.2 * cdiv(share, num_steps) + 1.6 * size * max(1, cdiv(num_steps, share) - 1)
        if num_steps % share:  # programs fall out of step, and miss each other's loads in L2
            time_us += 0.12 * share
    return float(time_us)


def _sharings(card: Card, num_tiles: int, num_steps: int) -> list[Sharing]:
    """The first shares nothing, and the others the tiles that would not fill a last wave.

    A share is an equal part of a tile, or some quarters of one. A few tiles would be cut into too
    many parts, so those may instead be spread with the wave before them.
    """
    num_programs = card.num_processors
    num_waves, num_left = divmod(num_tiles, num_programs)
    num_shared, quarter = num_left * num_steps, cdiv(num_steps, 4)
    num_parts = min(_MAX_PARTS, num_programs // max(1, num_left))
    shares = [cdiv(num_steps, n) for n in range(2, num_parts + 1)]
    shares.append(cdiv(num_shared, num_programs * quarter) * quarter)
    sharings = [Sharing(min(num_tiles, num_programs), 0, 1)] + [
        Sharing(num_programs if num_waves else cdiv(num_shared, share), num_shared, share)
        for share in shares
        if num_left and share < num_steps
    ]
    if num_waves and num_left and num_parts > 3:
        num_shared += num_programs * num_steps
        sharings.append(Sharing(num_programs, num_shared, cdiv(num_shared, num_programs)))
    return sharings
