"""One step's work, as integers: all that the device needs to know of the scheduler."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

PENDING = -1  # stands for the token that the previous step sampled, which is still on the device
MAX_GROUPS_PER_CHUNK = 4
MAX_STORES_PER_CHUNK = 8
MAX_PENDING_TOKENS = 7  # that a recurrent state can take back, and so the longest draft on one
MAX_DRAFTS_PER_STEP = 128
BY_HEAD = -1  # a draft that the model's draft head is to make
NO_STATE = -1  # before a sequence's first token, where a state is all zeros
_FAR = 1 << 30  # beyond any position, and a sum of the two fits 32 bits


class CacheShape(NamedTuple):
    """What a model keeps of a sequence, counted in the pool's pages, which are all alike.

    The layers that keep every token take one page for each `page_size` tokens.
    """

    page_size: int
    window: int = 0  # the positions that a token sees in the window layers, its own included
    window_pages: int = 0  # that `page_size` tokens take in those layers
    state_pages: int = 0  # that hold one state of all the recurrent layers

    def max_draft(self, num_wanted: int) -> int:
        """How many of so many drafted tokens could be taken back."""
        return min(num_wanted, MAX_PENDING_TOKENS) if self.state_pages else num_wanted


class PrefixGroup(NamedTuple):
    """Chunks whose sequences hold the same pages from `first_page` up to `end_page`.

    Those pages lie wholly before every member's first token. A chunk's groups, in the order
    listed, cover its pages from 0 without a gap.
    """

    members: list[int]
    first_page: int
    end_page: int


class WindowTables(NamedTuple):
    """The window layers' page tables, which have `width` pages for each `page_size` tokens.

    A chunk's table need only begin at the entry of the first key that its first token sees.
    So a group may begin above 0. A chunk's groups, in the order listed, cover its entries without
    a gap, from that one or an earlier one. Only a group's *first* member is sure to hold all of
    its entries. Each of the others holds the same pages, from the first entry that it sees, and
    is in some of the first member's earlier groups: the last ones, or none. A chunk that begins
    later, by `Plan.max_shifts`, may turn out to see nothing of a group.
    """

    pages: Ints  # every chunk's table, end to end
    offsets: Ints  # [chunks] where the entry of position 0 would lie, which may be before `pages`
    width: int
    prefix_groups: list[PrefixGroup]


class StateTables(NamedTuple):
    """Where each chunk finds its recurrent state, and where it leaves it.

    A chunk may store into its own source, and several may read one source, but no chunk reads or
    writes a state that another chunk of the step writes.

    The tokens past a chunk's last store are its draft, of `MAX_PENDING_TOKENS` at most. They stay
    *pending* in that store's state, from which a chunk may then start at any position from the
    store's to the draft's end. So a rejection needs no undoing.
    """

    pages: Ints  # [states, `CacheShape.state_pages`]
    sources: Ints  # [chunks] a row of `pages`, or NO_STATE
    # [stores, 3]: a chunk, a number of its tokens above 0, and the row of `pages` that takes the
    # state after those tokens. They are sorted, and no two share both the chunk and the number.
    stores: Ints


class DraftTables(NamedTuple):
    """The drafts with which some chunks end. In `Plan.token_ids` they are PENDING."""

    chunks: Ints  # [drafts] ascending
    lengths: Ints  # [drafts]
    # [drafts] where each begins in `guesses`, and as much later as its chunk does; or BY_HEAD, and
    # then it follows its chunk's only other token.
    offsets: Ints
    guesses: Ints


@dataclass
class Plan:
    """A step computes one chunk of consecutive tokens for each of some sequences.

    A chunk may read pages that an earlier chunk of the same step writes, so each layer stores all
    of the step's keys and values before it attends. Such pages are the last before the chunk, which
    then starts a page. So a kernel may fetch all other keys before any of the step's exist.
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
    # [tokens] the last position that each sees, which is in its own chunk: the end of its span, or
    # else its own. None if no token sees past itself.
    last_seen: Ints | None = None
    second_starts: Ints | None = None  # [chunks] as in `Request`, where prompts are whole
    table_width: int = 1  # the pages in an entry of a table. A layer uses one column of them.
    windows: WindowTables | None = None
    states: StateTables | None = None
    # [chunks] how much later than `starts` each may truly begin: by as many tokens as the device
    # accepts of the previous step's draft. Its tables reach that far. None if all are exact.
    max_shifts: Ints | None = None
    drafts: DraftTables | None = None
    admitted: list[int] = field(default_factory=list)  # the chunks that are the first in their rows
    first_key: int = 0  # no window reaches before this position
    # Promises chunks of one token, and no prefix groups. A graph of such a plan replays no others.
    is_flat: bool = False

    @cached_property
    def windowed(self) -> "Plan":
        """The same step, as the window layers see it."""
        assert self.windows is not None
        pages, offsets, width, groups = self.windows
        return replace(
            self, pages=pages, table_offsets=offsets, table_width=width, prefix_groups=groups
        )

    @cached_property
    def widened(self) -> "Plan":
        """With every position that a chunk may turn out to have."""
        assert self.max_shifts is not None
        return replace(self, counts=self.counts + self.max_shifts)

    @cached_property
    def token_offsets(self) -> Ints:
        """[chunks] where each chunk begins in `token_ids`."""
        return offsets_of(self.counts)

    @cached_property
    def positions(self) -> Ints:
        """[tokens]"""
        return ranges(self.starts, self.counts)

    @property
    def token_types(self) -> Ints:
        """[tokens] 1 in a pair's second text, and otherwise 0."""
        if self.second_starts is None:
            return np.zeros_like(self.token_ids)
        starts = self.second_starts.repeat(self.counts)
        types: Ints = ((starts > 0) & (self.positions >= starts)).astype(np.int32)
        return types

    @cached_property
    def kv_slots(self) -> Ints:
        """[table width, tokens] where keys and values go: page x page size + place in the page."""
        indices, places = np.divmod(self.positions, self.page_size)
        entries = self.table_offsets.repeat(self.counts) + indices * self.table_width
        pages = self.pages[entries + np.arange(self.table_width)[:, None]]
        slots: Ints = pages * self.page_size + places
        return slots

    def keys_seen(self, window: int | None) -> tuple[Ints, Ints]:
        """[tokens] each: the first and the last position that a token sees. Neither falls along a
        chunk. A window counts the token itself and, unless `causal`, reaches as far ahead.
        """
        positions = self.positions
        lasts = positions if self.last_seen is None else self.last_seen
        if not self.causal:
            lasts = (self.starts + self.counts - 1).repeat(self.counts)
        if window is None:
            return np.zeros_like(positions), lasts
        reach = min(window - 1, _FAR)
        firsts = np.maximum(positions - reach, self.first_key)
        return firsts, lasts if self.causal else np.minimum(lasts, positions + reach)


def offsets_of(counts: Ints) -> Ints:
    """Where each run begins when runs of these lengths are laid end to end."""
    offsets: Ints = np.add.accumulate(counts, dtype=np.int32) - counts
    return offsets


def ranges(starts: Ints, counts: Ints) -> Ints:
    """range(start, start + count) for each pair, end to end."""
    shifts = (starts - offsets_of(counts)).repeat(counts)
    values: Ints = shifts + np.arange(len(shifts), dtype=np.int32)
    return values
