"""One step's work, as integers: all that the device needs to know of the scheduler."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

PENDING = -1  # stands for the token that the previous step sampled, which is still on the device
MAX_GROUPS_PER_CHUNK = 4


class PrefixGroup(NamedTuple):
    """Chunks whose sequences hold the same pages from `first_page` up to `end_page`.

    Those pages lie wholly before every member's first token. A chunk's groups, in the order
    listed, cover its pages from 0 without a gap.
    """

    members: list[int]
    first_page: int
    end_page: int


@dataclass
class Plan:
    """A step computes one chunk of consecutive tokens for each of some sequences.

    A chunk may read pages that an earlier chunk of the same step writes, so each layer stores all
    of the step's keys and values before it attends.
    """

    page_size: int
    token_ids: Ints  # [tokens], chunk after chunk
    rows: Ints  # [chunks] the sequence's row of device state
    starts: Ints  # [chunks] the position of the chunk's first token
    counts: Ints  # [chunks]
    prompt_lens: Ints  # [chunks] as rope counts them: see `Sequence.take_as_prompt`
    pages: Ints  # every chunk's page table, end to end
    table_offsets: Ints  # [chunks] where its table begins in `pages`
    prefix_groups: list[PrefixGroup]
    copies: list[tuple[int, int]]  # (source, target) pages, copied in order before the step
    adapters: dict[int, int] = field(default_factory=dict)  # slot -> the adapter that it must hold
    adapter_slots: Ints | None = None  # [chunks] -1 for the base model; None without `adapters`
    # If not, a token also sees the rest of its chunk, which is then a whole prompt.
    causal: bool = True

    @cached_property
    def token_offsets(self) -> Ints:
        """[chunks] where each chunk begins in `token_ids`."""
        return offsets_of(self.counts)

    @cached_property
    def positions(self) -> Ints:
        """[tokens]"""
        return ranges(self.starts, self.counts)

    @cached_property
    def kv_slots(self) -> Ints:
        """[tokens] where each token's keys and values go: page x page size + place in the page."""
        page_indices, places = np.divmod(self.positions, self.page_size)
        pages = self.pages[self.table_offsets.repeat(self.counts) + page_indices]
        slots: Ints = pages * self.page_size + places
        return slots


def offsets_of(counts: Ints) -> Ints:
    """Where each run begins when runs of these lengths are laid end to end."""
    offsets: Ints = counts.cumsum(dtype=np.int32) - counts
    return offsets


def ranges(starts: Ints, counts: Ints) -> Ints:
    """range(start, start + count) for each pair, end to end."""
    shifts = (starts - offsets_of(counts)).repeat(counts)
    values: Ints = shifts + np.arange(len(shifts), dtype=np.int32)
    return values
