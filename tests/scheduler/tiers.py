"""Pretend tiers beside the pretend pool, which copy at the worst moments that `Transfers` allows.

What they bring back is checked as all else is: by the steps that read it.
"""

from collections import Counter
from concurrent.futures import Future

from sapwood.protocol.transfers import Loaded, Tier
from sapwood.scheduler.tiers.traffic import TierTraffic


class PretendTiers:
    def __init__(
        self, sim, rng, num_host_pages=1000, store=None, faults=0.0, delay=0.5, page_copy_s=0.0
    ):
        """`store` is a dict, which may outlive the simulator. `faults` and `delay` are chances."""
        self.num_host_pages, self.has_stores = num_host_pages, store is not None
        self.page_copy_s = page_copy_s
        self.host, self.store = {}, {} if store is None else store
        self.kept_until_s, self.counts = {}, Counter()
        self.page_s = 0.0
        self._sim, self._rng, self._faults, self._delay = sim, rng, faults, delay
        self._finished = sim.pool.slots.copy()  # without the step in flight
        self._outgoing, self._loads, self._searches = [], {}, []
        self.traffic = sim.scheduler.tiers = TierTraffic(sim.scheduler.allocator, self)
        sim.tiers = self

    def before_forward(self):
        self._dispatch()
        self._finished = self._sim.pool.slots.copy()

    def after_commit(self, is_in_flight):
        if not is_in_flight:
            self._finished = self._sim.pool.slots.copy()
        self.traffic.settle(is_in_flight=is_in_flight)
        self._dispatch()
        self._outgoing = [each for each in self._outgoing if self._waits() or self._put(*each)]
        self._searches = [each for each in self._searches if self._waits() or self._answer(*each)]

    def namespace_of(self, sequence):
        return sequence.namespace

    def search(self, find, worth_s):
        future = Future()
        if self.has_stores and self._waits():
            self._searches.append((future, find))
        else:
            self._answer(future, find)
        return future

    def loaded(self):
        ended = [load_id for load_id in self._loads if not self._waits()]
        for load_id in ended:
            self._fill(load_id)
        return [Loaded(load_id, self._loads.pop(load_id)[1]) for load_id in ended]

    def load_s(self, tier, num_pages):
        return num_pages * self.page_s

    def copy_s(self, num_pages):
        return num_pages * self.page_copy_s

    def compute_s(self, start, end):
        return (end - start) * 0.01

    def now_s(self):
        return self._sim.now_s

    def _waits(self):
        return self._rng.random() < self._delay

    def _locate(self, keys):
        on_host = self.host.keys() | {x.key for tier, x in self._outgoing if tier is self.host}
        return [
            Tier.HOST if key in on_host else Tier.DISK if key in self.store else None
            for key in keys
        ]

    def _answer(self, future, find):
        if not future.cancelled():
            future.set_result(find(self._locate))

    def _dispatch(self):
        if not (transfers := self.traffic.take_transfers()):
            return
        saved = [(self.store, entry) for entries in transfers.saved for entry in entries]
        for tier, entry in [*((self.host, entry) for entry in transfers.demoted), *saved]:
            if entry.pages and self._waits():
                self._outgoing.append((tier, entry))
            else:
                self._put(tier, entry, self._finished)
        for key in transfers.spoiled:
            self.host.pop(key, None), self.store.pop(key, None)
        for load_id, entries in transfers.loads.items():
            self._reclaim({page for entry in entries for page in entry.pages})
            keys = {entry.key for entry in entries}
            for tier, entry in self._outgoing:
                if tier is self.host and entry.key in keys:
                    self._put(tier, entry)
            self._loads[load_id] = list(entries), []
            if not self._waits():
                self._fill(load_id)
        self._reclaim(set(transfers.reused))

    def _reclaim(self, pages):
        outgoing, self._outgoing = self._outgoing, []
        for tier, entry in outgoing:
            if pages.isdisjoint(entry.pages):
                self._outgoing.append((tier, entry))
            elif tier is self.host:
                self._put(tier, entry)
        for entries, _ in self._loads.values():
            if any(pages.intersection(entry.pages) for entry in entries):
                entries.clear()

    def _put(self, tier, entry, slots=None):
        tier.pop(entry.key, None)
        tier[entry.key] = (self._sim.pool.slots if slots is None else slots)[entry.pages]
        self.kept_until_s[entry.key] = entry.kept_until_s
        while tier is self.host and sum(map(len, tier.values())) > self.num_host_pages:
            del tier[next(iter(tier))]

    def _fill(self, load_id):
        entries, tiers = self._loads[load_id]
        for entry, tier in zip(entries, self._locate([x.key for x in entries]), strict=True):
            contents = (self.host if tier == Tier.HOST else self.store).get(entry.key)
            if contents is None or self._rng.random() < self._faults:
                self._sim.pool.slots[entry.pages] = -1
                self.counts["faults"] += 1
                break
            assert len(contents) == len(entry.pages)
            self._sim.pool.slots[entry.pages] = self._finished[entry.pages] = contents
            self.counts[tier] += 1
            tiers.append(tier)
        entries.clear()
