"""The lower tiers of all ranks, as the scheduler and the step loop see them."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from threading import Event

from sapwood.models.config import ModelConfig
from sapwood.protocol.messages import Load
from sapwood.protocol.transfers import Loaded, Tier
from sapwood.scheduler.scheduler import Scheduler
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.tiers.search import Found, Locate
from sapwood.scheduler.tiers.traffic import TierTraffic
from sapwood.worker.ranks.group import RankGroup
from sapwood.worker.tiers.mover import Mover
from sapwood.worker.tiers.store import RETRY_S
from sapwood.worker.tiers.threads import start

_SEARCH_WAIT_S = 0.002  # in one step, so that a quick miss costs no request its turn
_IDLE_WAIT_S = 0.002  # between looks for commands
_NUM_SEARCHERS = 2
_BUS_BYTES_PER_S = 45e9  # PCIe 5. A card on a slower bus mostly computes more slowly too.
# Stores are slow once so many searches in a row have taken this long, with their wait for a thread.
_NUM_SLOW_SEARCHES, _SLOW_SEARCH_S = 8, 0.25


class LowerTiers:
    """Only rank 0 searches. Another rank that lacks an entry cuts the load short."""

    def __init__(
        self,
        mover: Mover,
        scheduler: Scheduler,
        config: ModelConfig,
        group: RankGroup | None,
        adapter_digests: Mapping[int, str],
    ) -> None:
        self.num_host_pages = mover.host.max_pages
        self.has_stores = bool(mover.stores)
        self._mover = mover
        self._config = config
        self._group = group
        self._adapter_digests = adapter_digests
        self._page_size = scheduler.cache.page_size
        self._times = scheduler.pacer.times
        self._searchers = ThreadPoolExecutor(_NUM_SEARCHERS, "sapwood-search")
        self._patience_s = _SEARCH_WAIT_S
        self._searches_s = deque([0.0], _NUM_SLOW_SEARCHES)
        self._searched_s = 0.0  # when the last ended
        self._reports = SimpleQueue[Loaded]()
        self._by_load: defaultdict[int, list[Loaded]] = defaultdict(list)
        self._has_news = Event()
        self.traffic = scheduler.tiers = TierTraffic(scheduler.allocator, self)
        mover.report = self._report
        if group:
            group.on_loaded = self._report

    def dispatch(self) -> None:
        """Between planning a step and launching it."""
        self._patience_s = _SEARCH_WAIT_S
        if transfers := self.traffic.take_transfers():
            if self._group:
                self._group.send(transfers)
            self._mover.run(transfers)

    def settle(self, *, is_in_flight: bool) -> None:
        """After a commit, or whatever else ends sequences."""
        self.traffic.settle(is_in_flight=is_in_flight)
        self.dispatch()

    def save_all(self) -> None:
        """Without waiting for the next commit. No step follows before a flush, or the end."""
        self.settle(is_in_flight=False)

    def wait(self) -> None:
        """For a search or a load, when there is nothing else to do."""
        self._has_news.wait(_IDLE_WAIT_S)
        self._has_news.clear()

    def flush(self) -> None:
        self.traffic.flush()
        self.dispatch()

    def count(self, load: Load) -> None:
        hits = self.traffic.hit_tokens
        load.host_hit_tokens, load.disk_hit_tokens, load.remote_hit_tokens = (hits[t] for t in Tier)
        load.host_tokens = self._mover.host.num_pages * self._page_size
        load.num_store_failures = self._mover.stores.num_failures

    def _report(self, loaded: Loaded) -> None:
        """From any thread, for any rank."""
        self._reports.put(loaded)
        self._has_news.set()

    def _end_search(self, began_s: float) -> None:
        self._searched_s = time.monotonic()
        self._searches_s.append(self._searched_s - began_s)
        self._has_news.set()

    def _are_stores_slower(self, now_s: float, compute_s: float) -> bool:
        is_known = now_s < self._searched_s + RETRY_S
        return is_known and min(self._searches_s.copy()) > max(_SLOW_SEARCH_S, compute_s)

    # `Tiers`

    def namespace_of(self, sequence: Sequence) -> bytes:
        request, rope_key = sequence.request, self._config.rope.cache_key(sequence.rope_len)
        adapter = self._adapter_digests[request.adapter] if request.adapter else ""
        return json.dumps([rope_key, adapter, request.cache_salt]).encode()

    def search(self, find: Callable[[Locate], Found], worth_s: float) -> Future[Found]:
        began_s = time.monotonic()
        if not self.has_stores or self._are_stores_slower(began_s, worth_s):
            future = Future[Found]()
            future.set_result(find(self._mover.locate_near))
            return future
        future = start(self._searchers, find, self._mover.locate)
        future.add_done_callback(lambda _: self._end_search(began_s))
        if self._patience_s > 0:
            wait([future], self._patience_s)
            self._patience_s -= time.monotonic() - began_s
        return future

    def loaded(self) -> list[Loaded]:
        ended = []
        while not self._reports.empty():
            report = self._reports.get()
            self._by_load[report.id].append(report)
            if len(self._by_load[report.id]) == self._config.num_ranks:
                ended.append(min(self._by_load.pop(report.id), key=lambda each: len(each.tiers)))
        return ended

    def load_s(self, tier: Tier, num_pages: int) -> float:
        return self._mover.load_s(tier, num_pages)

    def copy_s(self, num_pages: int) -> float:
        return num_pages * self._mover.page_bytes / _BUS_BYTES_PER_S

    def compute_s(self, start: int, end: int) -> float:
        return self._times.predict_s(self._times.of_chunk(start, end))

    def now_s(self) -> float:
        return time.time()
