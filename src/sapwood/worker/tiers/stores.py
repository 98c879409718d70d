"""One rank's stores as one: what is saved goes to all, and comes back from the nearest."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from torch import Tensor
from torch.cuda import Event

from sapwood.protocol.transfers import WRITING_S, Entry, Tier
from sapwood.worker.tiers.access import PoolAccess, Ticket, copy_on_host
from sapwood.worker.tiers.host import HostTier
from sapwood.worker.tiers.identity import Identity, Source
from sapwood.worker.tiers.slabs import new_slab
from sapwood.worker.tiers.store import CHECK_BYTES, CheckedStore
from sapwood.worker.tiers.threads import start

MAX_PENDING_PREFIXES = 4096
_NUM_WRITERS, _NUM_READERS = 2, 4
_TICK_S = 1e-6  # by which an entry is older than the one before it, so that leaves go first


class Stores:
    """What waits to be written stays in the pool, or else in the host tier, and takes no memory.
    If both have lost it by its turn, it is not written.
    """

    def __init__(
        self,
        stores: list[CheckedStore],
        access: PoolAccess,
        host: HostTier,
        identify: Callable[[Source | None], Identity],
    ) -> None:
        self._stores = stores
        self._access = access
        self._host = host
        self._identify = identify
        self._identity: Identity | None = None
        self._writers, self._readers = (
            ThreadPoolExecutor(count, "sapwood-store", access.enter_thread)
            for count in (_NUM_WRITERS, _NUM_READERS)
        )
        self._pending: set[Future[None]] = set()
        self._local = threading.local()

    def __bool__(self) -> bool:
        return bool(self._stores)

    @property
    def num_failures(self) -> int:
        return sum(store.num_failures for store in self._stores)

    def follow(self, source: Source | None) -> None:
        """The weights now come from there, or from no files. The pool and the host hold nothing."""
        if self._stores:
            self._identity = self._identify(source)

    def locate(self, keys: list[bytes], tiers: list[Tier | None]) -> None:
        """Fills in the tiers that are None."""
        if not ((identity := self._identity) and identity.is_known()):
            return
        for store in self._stores:
            if unknown := [index for index, tier in enumerate(tiers) if tier is None]:
                found = store.has(identity.scoped(keys[index] for index in unknown))
                for index, is_there in zip(unknown, found, strict=True):
                    tiers[index] = store.tier if is_there else None

    def save(self, entries: list[Entry]) -> None:
        if self._identity and len(self._pending) < MAX_PENDING_PREFIXES:
            tickets, launched = self._access.open(entries), self._access.after_launched_steps()
            self._queue(self._save, self._identity, tickets, launched, time.time())

    def remove(self, keys: list[bytes]) -> None:
        if self._identity:
            self._queue(self._remove, self._identity, keys, list(self._pending))

    def load(self, tickets: list[Ticket]) -> list[Tier]:
        """As `Loaded.tiers`."""
        if not ((identity := self._identity) and identity.is_known()):
            return []
        keys, tiers = identity.scoped(ticket.entry.key for ticket in tickets), []
        for index, tier in enumerate(self._readers.map(self._load, tickets, keys)):
            if tier is None:
                self._access.close(tickets[index:])
                self._access.wait(tickets[index:])
                break
            tiers.append(tier)
        return tiers

    def finish_writes(self) -> None:
        wait(list(self._pending), WRITING_S)

    def clear(self) -> None:
        """Of every model. Raises OSError."""
        self.finish_writes()
        for store in self._stores:
            store.store.clear()

    def _queue(self, work: Callable[..., None], *arguments: object) -> None:
        self._pending.add(future := start(self._writers, work, *arguments))
        future.add_done_callback(self._pending.discard)

    def _save(
        self, identity: Identity, tickets: list[Ticket], launched: Event | None, now_s: float
    ) -> None:
        try:
            if launched:
                launched.synchronize()
            keys = identity.scoped(ticket.entry.key for ticket in tickets)
            uses = [
                (key, now_s - index * _TICK_S, max(0, ticket.entry.kept_until_s - index * _TICK_S))
                for index, (key, ticket) in enumerate(zip(keys, tickets, strict=True))
            ]
            lacking = zip(*(store.lacks(uses) for store in self._stores), strict=True)
            for ticket, (key, *times), lacks in zip(tickets, uses, lacking, strict=True):
                if not any(lacks):
                    continue
                pages, buffer = self._buffer(ticket)
                if not (self._copy_out(ticket, pages) and identity is self._identity):
                    return  # what follows is of no use without it
                for store, is_lacking in zip(self._stores, lacks, strict=True):
                    if is_lacking:
                        store.write(key, buffer, *times)
        finally:
            self._access.close(tickets)

    def _copy_out(self, ticket: Ticket, pages: list[Tensor]) -> bool:
        with self._access.copying([ticket]) as valid:
            if valid:
                self._access.read(valid, pages)
                return True
        with self._host.reading([ticket.entry.key]) as found:
            if found:
                copy_on_host(pages, found[0])
            return bool(found)

    def _remove(self, identity: Identity, keys: list[bytes], earlier: list[Future[None]]) -> None:
        wait(earlier)
        for store in self._stores:
            store.remove(identity.scoped(keys))

    def _load(self, ticket: Ticket, key: bytes) -> Tier | None:
        pages, buffer = self._buffer(ticket)
        for store in self._stores:
            if ticket.is_open and store.read(key, buffer):
                with self._access.copying([ticket]) as valid:
                    self._access.write(valid, pages if valid else [])
                return store.tier if valid else None
        return None

    def _buffer(self, ticket: Ticket) -> tuple[list[Tensor], memoryview]:
        """This thread's own, as an entry's pages and as its value."""
        size, own = self._access.page_bytes, vars(self._local)
        num_bytes = len(ticket.entry.pages) * size
        if len(own.get("slab", ())) < num_bytes + CHECK_BYTES:
            own["slab"] = new_slab(num_bytes + CHECK_BYTES, pinned=self._access.is_gpu)
        slab = own["slab"][: num_bytes + CHECK_BYTES]
        return [
            slab[start : start + size] for start in range(0, num_bytes, size)
        ], slab.numpy().data
