"""The host tier: entries in slots of one page each, in memory that grows in the background."""

import logging
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from sapwood.protocol.transfers import Entry
from sapwood.worker.device import memory_of
from sapwood.worker.tiers.access import PoolAccess
from sapwood.worker.tiers.kept import KeptLine
from sapwood.worker.tiers.slabs import new_slab, slab_of
from sapwood.worker.tiers.store import KEPT_SHARE

logger = logging.getLogger(__name__)

SLAB_BYTES = 32 << 20
NUM_GROWERS = 4
_LOOK_S = 0.001
_SHORTAGE_S = 10.0  # for which it does not try again to grow
_WATCH_S = 0.25  # between looks at the machine's memory
_SHORT_SHARE = 0.75  # of the margin. With less free, it gives memory back.


@dataclass(eq=False, slots=True)
class _Held:
    slots: list[Tensor]
    kept_until_s: float
    num_users: int = 1  # the tier itself, and each thread that reads it


class HostTier:
    """An entry is in one of three lines, each with the next to go first.

    The *spare* ones have been loaded, so the pool has them too. They go before the *recent* ones,
    and those before the *kept* ones.
    """

    def __init__(self, access: PoolAccess, max_pages: int, margin_bytes: int) -> None:
        """It leaves `margin_bytes` of the machine free, and shrinks if others take those."""
        self.max_pages = max_pages
        self.num_pages = 0  # that entries hold
        self._access = access
        self._margin_bytes = margin_bytes
        self._entries: dict[bytes, _Held] = {}
        self._spare, self._recent = OrderedDict[bytes, None](), OrderedDict[bytes, None]()
        self._kept = KeptLine(KEPT_SHARE * max_pages)
        self._free: list[Tensor] = []
        self._num_slots = 0  # made, or being made
        self._num_coming = 0
        self._num_ahead = 0
        self._short_until_s = 0.0
        self._slab_pages = max(1, SLAB_BYTES // access.page_bytes)
        self._growers = ThreadPoolExecutor(NUM_GROWERS, "sapwood-host", access.enter_thread)
        self._changed = threading.Condition()
        if max_pages:
            threading.Thread(target=_watch, args=[weakref.ref(self)], daemon=True).start()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def look_ahead(self, num_pages: int) -> None:
        with self._changed:
            self._num_ahead = num_pages
            self._grow()

    def renew(self, entry: Entry) -> bool:
        """Whether it is here."""
        with self._changed:
            if held := self._entries.get(entry.key):
                self._leave_line(entry.key)
                held.kept_until_s = max(held.kept_until_s, entry.kept_until_s)
                self._join_line(entry.key, held)
        return held is not None

    def take_slots(self, count: int, is_hurried: Callable[[], bool]) -> list[Tensor] | None:
        """For `add` or `give_back`. Unless hurried, it waits for memory rather than evict."""
        with self._changed:
            while len(self._free) < count <= self.max_pages:
                self._grow(count)
                is_growing = self._num_coming and not (is_hurried() and self._is_past_first_slab)
                if self._spare:
                    self.remove(next(iter(self._spare)))
                elif is_growing:
                    self._changed.wait(_LOOK_S)
                elif not self._evict():
                    break
            if len(self._free) < count:
                return None
            slots = [self._free.pop() for _ in range(count)]
            self._grow()
        return slots

    def give_back(self, slots: list[Tensor]) -> None:
        with self._changed:
            self._free += slots

    def add(self, entry: Entry, slots: list[Tensor]) -> None:
        with self._changed:
            self.remove(entry.key)
            held = self._entries[entry.key] = _Held(slots, entry.kept_until_s)
            self.num_pages += len(slots)
            self._join_line(entry.key, held)

    @contextmanager
    def reading(self, keys: list[bytes]) -> Iterator[list[list[Tensor]]]:
        """The slots of each, up to the first that is not here. They keep their contents."""
        found = []
        with self._changed:
            for key in keys:
                if (held := self._entries.get(key)) is None:
                    break
                held.num_users += 1
                found.append(held)
        try:
            yield [held.slots for held in found]
        finally:
            with self._changed:
                for held in found:
                    self._let_go(held)

    def spare(self, keys: list[bytes]) -> None:
        with self._changed:
            for key in keys:
                if key in self._recent and self._entries[key].slots:
                    self._spare[key] = self._recent.pop(key)

    def remove(self, key: bytes) -> None:
        with self._changed:
            if held := self._entries.pop(key, None):
                self._leave_line(key)
                self.num_pages -= len(held.slots)
                self._let_go(held)

    def clear(self) -> None:
        with self._changed:
            for key in list(self._entries):
                self.remove(key)
            self._num_ahead = 0

    def release(self) -> None:
        """Gives its memory back to the system."""
        with self._changed:
            self.clear()
            self._changed.wait_for(lambda: not self._num_coming)
            self._num_slots -= len(self._free)
            self._free = []

    def yield_memory(self) -> None:
        """Pinned memory cannot be swapped out, so the system would kill a process instead."""
        if not self._num_slots or (free_bytes := _free_bytes()) > _SHORT_SHARE * self._margin_bytes:
            return
        self._access.enter_thread()
        with self._changed:
            self._short_until_s = time.monotonic() + _SHORTAGE_S
            keys = chain(self._spare, self._recent, self._entries)
            slots = chain(self._free, *(self._entries[key].slots for key in keys))
            count = -(-(self._margin_bytes - free_bytes) // SLAB_BYTES)
            slabs = set(list(dict.fromkeys(map(slab_of, slots)))[:count])
            for key, held in list(self._entries.items()):
                if not slabs.isdisjoint(map(slab_of, held.slots)):
                    self.remove(key)
            given = [slot for slot in self._free if slab_of(slot) in slabs]
            self._free = [slot for slot in self._free if slab_of(slot) not in slabs]
            self._num_slots -= len(given)
        # They are unpinned on return, which is slow, and so without the lock.

    @property
    def _is_past_first_slab(self) -> bool:
        return self._num_slots > self._num_coming

    def _evict(self) -> bool:
        self._trim_kept()
        if not (self._recent or self._kept):
            return False
        self.remove(next(iter(self._recent)) if self._recent else self._kept.pop())
        return True

    def _join_line(self, key: bytes, held: _Held) -> None:
        if held.kept_until_s <= time.time():
            self._recent[key] = None
        else:
            self._kept.add(key, len(held.slots), held.kept_until_s)
            self._trim_kept()

    def _trim_kept(self) -> None:
        self._recent.update(dict.fromkeys(self._kept.trim(time.time())))

    def _leave_line(self, key: bytes) -> None:
        self._spare.pop(key, None)
        self._recent.pop(key, None)
        self._kept.discard(key)

    def _let_go(self, held: _Held) -> None:
        held.num_users -= 1
        if not held.num_users:
            self._free += held.slots

    def _grow(self, num_needed: int = 0) -> None:
        while (
            len(self._free) + self._num_coming < max(num_needed, self._num_ahead)
            and self._num_slots < self.max_pages
            and self._num_coming < NUM_GROWERS * self._slab_pages
            and time.monotonic() > self._short_until_s
        ):
            count = min(self._slab_pages, self.max_pages - self._num_slots)
            self._num_slots += count
            self._num_coming += count
            self._growers.submit(self._make_slab, count)

    def _make_slab(self, count: int) -> None:
        access = self._access
        num_bytes, slots = count * access.page_bytes, list[Tensor]()
        try:
            if _free_bytes() - num_bytes > self._margin_bytes:
                slab = new_slab(num_bytes, pinned=access.is_gpu, turn=access.lulls.turn())
                slots += slab.view(count, -1).unbind()
        except (OSError, MemoryError, RuntimeError) as error:
            logger.warning("The cache in host memory cannot grow: %s", error)
        with self._changed:
            self._free += slots
            self._num_coming -= count
            if not slots:
                self._num_slots -= count
                self._short_until_s = time.monotonic() + _SHORTAGE_S
            self._grow()
            self._changed.notify_all()


def _free_bytes() -> int:
    return memory_of(torch.device("cpu")).free_bytes


def _watch(tier: "weakref.ref[HostTier]") -> None:
    while host := tier():
        host.yield_memory()
        del host
        time.sleep(_WATCH_S)
