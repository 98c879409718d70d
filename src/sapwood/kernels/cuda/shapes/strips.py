"""Of products with quantised matrices on sm_90, and how programs share their tiles."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card

MAX_STAGES = 8
_SHARING_STEPS = 9  # that take as long as adding up a shared tile
_MAX_PARTS = 8


class StripShape(NamedTuple):
    block_rows: int
    num_consumers: int
    depth: int  # blocks to a step
    # Whether a block's scale had better multiply its sums. With few rows they are fewer.
    scales_sums: bool = False


class Sharing(NamedTuple):
    num_programs: int
    num_shared: int  # steps
    share: int


def strip_shape(num_rows: int) -> StripShape:
    """A taller tile widens each weight fewer times, but may have more padding."""
    if num_rows <= 32:
        return StripShape(max(16, next_power_of_2(num_rows)), 2, 2, scales_sums=True)
    if num_rows <= 64 or 128 < num_rows <= 192:
        return StripShape(64, 2, 2)
    if num_rows <= 128:
        return StripShape(128, 2, 1)
    if num_rows > 256 and 2 * cdiv(num_rows, 256) <= 1.08 * cdiv(num_rows, 128):
        return StripShape(256, 2, 1)
    return StripShape(128, 3, 1)


def sharing(card: Card, num_tiles: int, num_steps: int, invariant: bool) -> Sharing:
    """The tiles that would not fill a last wave are shared, where that saves time."""
    num_waves, num_left = divmod(num_tiles, card.num_processors)
    if num_waves and num_left * num_steps < 16 * card.num_processors:  # or shares would be slivers
        num_waves, num_left = num_waves - 1, num_left + card.num_processors
    share = max(cdiv(num_left * num_steps, card.num_processors), cdiv(num_steps, _MAX_PARTS))
    # Programs that keep in step find each other's inputs in L2.
    in_step = share + -share % max(1, num_steps // 4)
    share = in_step if in_step <= 1.05 * share else share
    shared_time = 1.04 * (num_waves * num_steps + share) + _SHARING_STEPS
    if invariant or shared_time >= cdiv(num_tiles, card.num_processors) * num_steps:
        return Sharing(min(num_tiles, card.num_processors), 0, 1)
    num_programs = card.num_processors if num_waves else cdiv(num_left * num_steps, share)
    return Sharing(num_programs, num_left * num_steps, share)
