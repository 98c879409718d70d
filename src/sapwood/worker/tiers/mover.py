"""Carries out `Transfers` on one rank. Threads do the copying, so that steps go on beside it."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import torch
from torch import Tensor

from sapwood.protocol.transfers import Entry, Loaded, Tier, Transfers
from sapwood.worker.calls import Calls
from sapwood.worker.tiers.access import PoolAccess, Ticket
from sapwood.worker.tiers.host import HostTier
from sapwood.worker.tiers.stores import Stores
from sapwood.worker.tiers.threads import start

# Of one call. A step's own small copies may have to wait behind that much.
DEMOTED_BYTES = 32 << 20
LOADED_BYTES = 128 << 20
# A card may stand idle for this share of its time while pages leave, and this long at once.
_IDLE_SHARE = 0.005
MAX_IDLE_S = 0.03
_LOOK_S = 0.0005
_MIN_TIMED_BYTES = 32 << 20
_RATE_LIFETIME_S = 60.0  # after which a tier that was too slow is tried again


class Mover:
    report: Callable[[Loaded], None]  # set before the first load, and called on any thread

    def __init__(self, access: PoolAccess, host: HostTier, stores: Stores) -> None:
        self.host = host
        self.stores = stores
        self.page_bytes = access.page_bytes
        self._access = access
        self._demoter, self._host_loader, self._store_loaders = (
            ThreadPoolExecutor(count, "sapwood-mover", access.enter_thread) for count in (1, 1, 2)
        )
        self._demoting: dict[bytes, Ticket] = {}  # by key, the latest
        self._lock = threading.Lock()
        self._holds_up_step = threading.Event()
        self._held_up_loads: set[int] = set()
        self._allowance_s, self._waited_s = MAX_IDLE_S, 0.0
        self._rates: dict[Tier, tuple[float, float]] = {}  # bytes a second, and when

    def calls(self) -> Calls:
        return {"finish_writes": self.stores.finish_writes, "clear_stores": self.stores.clear}

    def run(self, transfers: Transfers) -> None:
        """Returns once the next step may be launched."""
        access = self._access
        if transfers.demoted:
            demoted = access.open(transfers.demoted, is_awaited=True)
            with self._lock:
                self._demoting.update((ticket.entry.key, ticket) for ticket in demoted)
            start(self._demoter, self._demote, demoted)
        for entries in transfers.saved:
            self.stores.save(entries)
        if transfers.spoiled:
            start(self._demoter, self._spoil, transfers.spoiled)
            self.stores.remove(transfers.spoiled)
        for load_id, entries in transfers.loads.items():
            self._start_load(load_id, entries)
        if transfers.num_pages_ahead is not None:
            self.host.look_ahead(transfers.num_pages_ahead)
        if tickets := access.reclaim(transfers.reused):
            access.lulls.begin()
            self._holds_up_step.set()
            self._wait_within_allowance(tickets)
            self._holds_up_step.clear()
        if transfers.flushes:
            self.flush()

    def flush(self) -> None:
        self._access.lulls.begin()
        self.stores.finish_writes()
        self._access.drop_all()
        self._demoter.submit(self.host.clear).result()

    def release(self) -> None:
        self.flush()
        self.host.release()

    def locate_near(self, keys: list[bytes]) -> list[Tier | None]:
        return [Tier.HOST if self._is_near(key) else None for key in keys]

    def locate(self, keys: list[bytes]) -> list[Tier | None]:
        self.stores.locate(keys, tiers := self.locate_near(keys))
        return tiers

    def load_s(self, tier: Tier, num_pages: int) -> float:
        """As recent loads went. 0 for a tier that has had none, so that it is tried."""
        num_bytes = num_pages * self.page_bytes
        rate, when_s = self._rates.get(tier, (0.0, 0.0))
        is_known = rate and time.monotonic() < when_s + _RATE_LIFETIME_S
        return num_bytes / rate if is_known else 0.0

    def _wait_within_allowance(self, tickets: set[Ticket]) -> None:
        """Waiting is free while the card has a step to run. A small model can fill pages faster
        than they can leave, and then loses some of them rather than its speed."""
        access = self._access
        if launched := access.after_launched_steps():
            while not (launched.query() or access.wait(tickets, _LOOK_S)):
                pass
            began_s = time.monotonic()
            earned_s = (began_s - self._waited_s) * _IDLE_SHARE
            allowance_s = min(MAX_IDLE_S, self._allowance_s + earned_s)
            access.wait(tickets, max(0.0, allowance_s))
            access.close(tickets)
            access.wait(tickets)
            self._waited_s = time.monotonic()
            self._allowance_s = allowance_s - (self._waited_s - began_s)
        access.wait(tickets)

    def _demote(self, tickets: list[Ticket]) -> None:
        access, host = self._access, self.host
        try:
            for batch in self._batches(tickets, DEMOTED_BYTES):
                slots: dict[Ticket, list[Tensor]] = {}
                for ticket in batch:
                    if ticket.is_open and not host.renew(ticket.entry):
                        count = len(ticket.entry.pages)
                        if (taken := host.take_slots(count, self._is_hurried)) is not None:
                            slots[ticket] = taken
                with access.copying(list(slots)) as valid:
                    access.read(valid, [slot for ticket in valid for slot in slots[ticket]])
                    for ticket in valid:
                        host.add(ticket.entry, slots.pop(ticket))
                host.give_back([slot for unused in slots.values() for slot in unused])
                access.close(batch)
        finally:
            access.close(tickets)
            with self._lock:
                for ticket in tickets:
                    if self._demoting.get(ticket.entry.key) is ticket:
                        del self._demoting[ticket.entry.key]

    def _is_hurried(self) -> bool:
        return self._holds_up_step.is_set() or bool(self._held_up_loads)

    def _is_near(self, key: bytes) -> bool:
        return key in self._demoting or key in self.host  # in the order that it moves

    def _spoil(self, keys: list[bytes]) -> None:
        for key in keys:
            self.host.remove(key)

    def _start_load(self, load_id: int, entries: list[Entry]) -> None:
        access = self._access
        leaving = [*filter(None, (self._demoting.get(entry.key) for entry in entries))]
        is_near = all(self._is_near(entry.key) for entry in entries)
        arguments = load_id, access.open_to_write(entries), leaving, access.after_launched_steps()
        start(self._host_loader if is_near else self._store_loaders, self._load, *arguments)

    def _load(
        self,
        load_id: int,
        tickets: list[Ticket],
        leaving: list[Ticket],
        launched: torch.cuda.Event | None,
    ) -> None:
        tiers: list[Tier] = []
        try:
            if launched:
                launched.synchronize()
            self._held_up_loads.add(load_id)
            self._access.wait(leaving)
            self._held_up_loads.remove(load_id)
            while rest := tickets[len(tiers) :]:
                began_s = time.monotonic()
                if rest[0].entry.key in self.host:
                    came = self._from_host(rest)
                else:
                    far = takewhile(lambda ticket: ticket.entry.key not in self.host, rest)
                    came = self.stores.load(list(far))
                if not came:
                    break
                self._time(max(came), rest[: len(came)], time.monotonic() - began_s)
                tiers += came
        finally:
            self._access.close(tickets)
            self.report(Loaded(load_id, tiers))

    def _from_host(self, tickets: list[Ticket]) -> list[Tier]:
        access, count = self._access, 0
        keys = [ticket.entry.key for ticket in tickets]
        with self.host.reading(keys) as found:
            for batch in self._batches(tickets[: len(found)], LOADED_BYTES):
                with access.copying(batch) as valid:
                    if valid != batch:
                        break
                    access.write(batch, [x for each in found[count:][: len(batch)] for x in each])
                count += len(batch)
        self.host.spare(keys[:count][::-1])
        return [Tier.HOST] * count

    def _time(self, tier: Tier, tickets: list[Ticket], spent_s: float) -> None:
        num_bytes = self.page_bytes * sum(len(each.entry.pages) for each in tickets)
        if num_bytes >= _MIN_TIMED_BYTES:
            rate = num_bytes / spent_s
            earlier, _ = self._rates.get(tier, (rate, 0.0))
            self._rates[tier] = (earlier + rate) / 2, time.monotonic()

    def _batches(self, tickets: list[Ticket], max_bytes: int) -> Iterator[list[Ticket]]:
        max_pages = min(max_bytes // self.page_bytes, self.host.max_pages // 8)
        batch, num_pages = [], 0
        for ticket in tickets:
            batch.append(ticket)
            if (num_pages := num_pages + len(ticket.entry.pages)) >= max_pages:
                yield batch
                batch, num_pages = [], 0
        if batch:
            yield batch
