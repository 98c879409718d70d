"""The scheduler's one door to the lower tiers."""

from collections import Counter
from collections.abc import Iterable

from sapwood.protocol.transfers import Tier, Transfers
from sapwood.scheduler.allocator import Allocator
from sapwood.scheduler.hybrid import HybridAllocator
from sapwood.scheduler.radix import BlockTable
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step
from sapwood.scheduler.tiers.fetching import Prefetcher
from sapwood.scheduler.tiers.interface import Tiers
from sapwood.scheduler.tiers.outbox import Outbox
from sapwood.scheduler.tiers.saving import Saver
from sapwood.scheduler.tiers.worth import Worth

# Pages are evicted this far ahead of need, so that no step waits for them to reach the host.
_MAX_RESERVE_TOKENS = 1 << 16
_RESERVE_SHARE = 8  # or one part in this many of the pool
_BATCH_PAGES = 16


class TierTraffic:
    """Gathers `Transfers`, which must be carried out before the step that was planned last."""

    def __init__(self, allocator: Allocator, tiers: Tiers) -> None:
        self._cache = cache = allocator.cache
        points = allocator.points if isinstance(allocator, HybridAllocator) else None
        self._outbox = Outbox()
        self._saver = Saver(cache, points, tiers, self._outbox)
        self.fetcher = Prefetcher(cache, points, tiers, self._outbox)
        self._has_host = bool(tiers.num_host_pages)
        self._worth = Worth(tiers, cache.page_size)
        self._num_reserved = min(
            _MAX_RESERVE_TOKENS // cache.page_size,
            cache.num_pages // _RESERVE_SHARE,
            tiers.num_host_pages // _RESERVE_SHARE,
        )
        self._num_ahead = 0
        # By running sequence: the tokens from which it has had a finite result.
        self._num_checked: dict[BlockTable, int] = {}
        self._unsaved: list[Sequence] = []  # which have just had their first
        self._taken: set[int] = set()
        self._unreached: set[int] = set()  # taken for a prompt whose chunks are still far from them
        cache.on_take.append(self._taken.update)
        cache.on_release.append(self._leave)
        cache.on_flush += self.fetcher.forget_all, self._worth.forget_all

    @property
    def hit_tokens(self) -> Counter[Tier]:
        return self.fetcher.hit_tokens

    def begin_step(self) -> None:
        self.fetcher.receive()

    def is_loading(self, sequence: Sequence) -> bool:
        return self.fetcher.is_loading(sequence)

    def holds_back(self, sequence: Sequence, position: int, num_pages: int) -> bool:
        """Whether to wait while more of its prefix is sought or loaded.

        It could run now, from this position, and would take that many of the available pages.
        """
        return self.fetcher.holds_back(sequence, position, num_pages)

    def end_step(self, step: Step) -> None:
        for sequence in self._unsaved:  # only now are their last resume points in the tree
            if num_checked := self._num_checked.get(sequence):
                self._save(sequence, num_checked)
        self._unsaved = []
        if self._has_host and self._worth.expects_any:
            self._look_ahead()
        if self.fetcher.loads:
            self._send_loads(source for source, _ in step.copies)
        if self._taken or self._unreached:
            self._spare_unreached(step)

    def confirm(self, sequence: Sequence) -> None:
        """Before a result is committed, which was finite."""
        if sequence.row >= 0:
            if self._saver.saves_early and sequence not in self._num_checked:
                self._unsaved.append(sequence)
            self._num_checked[sequence] = len(sequence.tokens)

    def settle(self, *, is_in_flight: bool) -> None:
        """Every step has been committed, but perhaps the one that was planned last."""
        self._saver.settle(self._cache.step - is_in_flight)

    def spoil(self, sequence: Sequence) -> None:
        """Before it is ended, for a result that was not finite."""
        self._num_checked.pop(sequence, None)
        self._saver.spoil(sequence)

    def forget(self, sequence: Sequence) -> None:
        self.fetcher.forget(sequence)

    def flush(self) -> None:
        """After the pool's own."""
        self._outbox.transfers.flushes = True

    def take_transfers(self) -> Transfers | None:
        self._outbox.transfers.reused += self._taken
        self._taken.clear()
        return self._outbox.take()

    def _leave(self, table: BlockTable) -> None:
        if num_checked := self._num_checked.pop(table, 0):
            assert isinstance(table, Sequence)
            self._save(table, num_checked)
            self._worth.remember(table)

    def _save(self, sequence: Sequence, num_checked: int) -> None:
        self._saver.save(sequence, num_checked)
        self._worth.judge(sequence)

    def _look_ahead(self) -> None:
        """The host takes memory only once the pool is half full, and then stays well ahead."""
        cache = self._cache
        most = max(cache.num_pages // 2, _MAX_RESERVE_TOKENS // cache.page_size)
        num_ahead = min(most, max(0, cache.num_pages - 2 * len(cache.free_pages)))
        if abs(num_ahead - self._num_ahead) * 32 > cache.num_pages:
            self._outbox.transfers.num_pages_ahead = self._num_ahead = num_ahead
        num_wanted = min(self._num_reserved, cache.num_available // 2)
        num_missing = num_wanted - len(cache.free_pages)
        if num_missing >= max(1, min(_BATCH_PAGES, num_wanted)) and not self.fetcher.has_arrivals:
            cache.free_up(num_wanted)

    def _send_loads(self, sources: Iterable[int]) -> None:
        """A step may copy from a page that has been evicted since. A load into that one waits."""
        copied = set(sources)
        for load_id, load in self.fetcher.loads.items():
            if load.is_sent:
                continue
            pages = [page for entry in load.entries for page in entry.pages]
            self._taken.difference_update(pages, load.landing.spare_pages)
            self._unreached.difference_update(pages, load.landing.spare_pages)
            if copied.isdisjoint(pages):
                self._outbox.transfers.loads[load_id], load.is_sent = load.entries, True

    def _spare_unreached(self, step: Step) -> None:
        """A long prompt takes all its pages at once, but need wait only for those of its chunk."""
        self._taken |= self._unreached
        self._unreached = set()
        for sequence, end in zip(step.sequences, step.ends, strict=True):
            if end < sequence.prompt_len:
                later = sequence.pages[end // self._cache.page_size + 2 :]
                self._unreached |= self._taken.intersection(later)
        self._taken -= self._unreached
