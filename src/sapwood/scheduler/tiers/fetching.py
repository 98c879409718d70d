"""Decides what comes back. A sequence waits in the queue while its prefix is sought and loaded."""

from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count

from sapwood.protocol.transfers import Entry, Tier
from sapwood.scheduler.points import ResumePoints
from sapwood.scheduler.radix import BlockTable, RadixCache
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.tiers.interface import Tiers
from sapwood.scheduler.tiers.keys import KeyChain
from sapwood.scheduler.tiers.landing import Landing
from sapwood.scheduler.tiers.outbox import Outbox
from sapwood.scheduler.tiers.search import Found, Locate, search

MAX_SEARCHES = 32
MAX_LOADS = 8
# A search has this long. A load has this and twice the time of computing what it brings.
PATIENCE_S = 3.0
_MAX_TRIES = 8  # since what was found or loaded may be evicted before its sequence runs


@dataclass(eq=False)
class _Search:
    table: BlockTable
    chain: KeyChain
    found: Future[Found]
    deadline_s: float


@dataclass(eq=False)
class _Fetch:
    """All that is done for one sequence before it is admitted."""

    start: int  # where the pool alone let it resume
    num_tries: int = 0
    search: _Search | None = None
    load_id: int | None = None
    reached: int = 0
    tiers: list[Tier] = field(default_factory=list)  # of the entries that have come


@dataclass(eq=False)
class Loading:
    fetch: _Fetch
    landing: Landing
    entries: list[Entry]
    deadline_s: float
    is_sent: bool = False


class Prefetcher:
    def __init__(
        self, cache: RadixCache, points: ResumePoints | None, tiers: Tiers, outbox: Outbox
    ) -> None:
        self.loads: dict[int, Loading] = {}  # by id
        self.hit_tokens = Counter[Tier]()
        self._cache = cache
        self._points = points
        self._tiers = tiers
        self._outbox = outbox
        self._fetches: dict[Sequence, _Fetch] = {}
        self._searching: list[_Search] = []
        self._loading_keys: set[bytes] = set()
        self._ids = count()

    @property
    def has_arrivals(self) -> bool:
        """Whether pages have been loaded for a sequence that does not hold them yet."""
        return any(fetch.reached for fetch in self._fetches.values())

    def is_loading(self, sequence: Sequence) -> bool:
        return (fetch := self._fetches.get(sequence)) is not None and fetch.load_id is not None

    def holds_back(self, sequence: Sequence, position: int, num_pages: int) -> bool:
        """As `TierTraffic.holds_back`. It is not loading."""
        fetch = self._fetches.get(sequence) or _Fetch(position)
        if self._goes_on(sequence, fetch, position, num_pages):
            self._fetches[sequence] = fetch
            return True
        self._fetches.pop(sequence, None)
        if fetch.tiers and not sequence.num_preemptions:
            num_gained = max(0, min(position, fetch.reached, sequence.prompt_len) - fetch.start)
            for tier, num_entries in Counter(fetch.tiers).items():
                self.hit_tokens[tier] += num_gained * num_entries // len(fetch.tiers)
        return False

    def receive(self) -> None:
        for loaded in self._tiers.loaded():
            if loaded.id in self.loads:
                self._end(loaded.id, loaded.tiers)
        for load_id, load in list(self.loads.items()):
            if self._tiers.now_s() > load.deadline_s:
                self._end(load_id, [])

    def forget(self, sequence: Sequence) -> None:
        if (fetch := self._fetches.pop(sequence, None)) and fetch.load_id is not None:
            self._end(fetch.load_id, [])

    def forget_all(self) -> None:
        for sequence in list(self._fetches):
            self.forget(sequence)

    def _goes_on(self, sequence: Sequence, fetch: _Fetch, position: int, num_pages: int) -> bool:
        if sequence.max_cached - position < self._cache.page_size or 0 < fetch.reached <= position:
            return False
        if fetch.search is None:
            if fetch.num_tries >= _MAX_TRIES:
                return False
            if not self._may_search():
                return True
            fetch.num_tries += 1
            fetch.search = self._search(sequence, position)
        sought = fetch.search
        if not sought.found.done():
            if self._tiers.now_s() < sought.deadline_s:
                return True
            sought.found.cancel()
            return False
        found = Found(0, {}) if sought.found.exception() else sought.found.result()
        if found.position - position < self._cache.page_size:
            return False
        landing = Landing(self._cache, self._points, sought.table, sought.chain, found.position)
        if not (sizes := landing.sizes()):
            return False
        if not sizes.keys() <= found.tiers.keys():  # the pool has lost some of its own since
            fetch.search = None
            return True
        compute_s = self._tiers.compute_s(position, found.position)
        if not (
            landing.num_pages <= self._cache.num_available
            and self._load_s(sizes, found) < compute_s
        ):
            return False
        if len(self.loads) < MAX_LOADS and self._loading_keys.isdisjoint(sizes):
            fetch.search, fetch.load_id = None, next(self._ids)
            deadline_s = self._tiers.now_s() + PATIENCE_S + 2 * compute_s
            self.loads[fetch.load_id] = Loading(fetch, landing, landing.take(num_pages), deadline_s)
            self._loading_keys.update(sizes)
        return True

    def _may_search(self) -> bool:
        now_s = self._tiers.now_s()
        self._searching = [
            each for each in self._searching if not each.found.done() and now_s < each.deadline_s
        ]
        return len(self._searching) < MAX_SEARCHES

    def _search(self, sequence: Sequence, position: int) -> _Search:
        shape, depth = self._cache.shape, len(sequence.path)
        table = BlockTable(sequence.tokens[:])
        table.namespace = sequence.namespace
        chain = KeyChain(sequence, self._tiers.namespace_of(sequence), shape.page_size)
        limit, leaving = sequence.max_cached, self._outbox.leaving

        def find(locate: Locate) -> Found:
            def locate_all(keys: list[bytes]) -> list[Tier | None]:
                found = zip(keys, locate(keys), strict=True)
                return [Tier.HOST if key in leaving else tier for key, tier in found]

            return search(chain, shape, depth, position, limit, locate_all)

        deadline_s = self._tiers.now_s() + PATIENCE_S
        found = self._tiers.search(find, self._tiers.compute_s(position, limit))
        self._searching.append(_Search(table, chain, found, deadline_s))
        return self._searching[-1]

    def _load_s(self, sizes: dict[bytes, int], found: Found) -> float:
        num_pages = Counter[Tier]()
        for key, size in sizes.items():
            num_pages[found.tiers[key]] += size
        return sum(self._tiers.load_s(*each) for each in num_pages.items())

    def _end(self, load_id: int, tiers: list[Tier]) -> None:
        """If it still runs, it stops once its pages are reused."""
        load = self.loads.pop(load_id)
        fetch = load.fetch
        self._loading_keys.difference_update(entry.key for entry in load.entries)
        fetch.load_id, fetch.reached = None, load.landing.end(len(tiers))
        fetch.tiers += tiers
        if len(tiers) < len(load.entries):
            fetch.num_tries = _MAX_TRIES
