"""A tier outside the process, and the checks that make any fault of one a plain miss."""

import logging
import math
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from sapwood.protocol.transfers import Tier

logger = logging.getLogger(__name__)

FORMAT = 1  # of keys and values. Entries of another are left alone.
KEPT_SHARE = 0.5  # of any tier: the most that entries may hold because they were asked to be kept
CHECK_BYTES = 4
RETRY_S = 5.0
_STUCK_S = 2.0
_WARNING_S = 300.0

T = TypeVar("T")


class PrefixStore(Protocol):
    """Bytes by key, for any number of threads and processes. Each method may raise OSError.

    `used_s` orders entries for eviction. Both times are by the wall clock.
    """

    tier: Tier

    def has(self, keys: list[bytes]) -> list[bool]: ...

    def renew(self, uses: list[tuple[bytes, float, float]]) -> list[bool]:
        """Takes a key, `used_s` and `kept_until_s` for each, and says whether it is there."""

    def read(self, key: bytes, buffer: memoryview) -> bool:
        """Whether it is there, and of just this length."""

    def write(self, key: bytes, data: memoryview, used_s: float, kept_until_s: float) -> None: ...

    def remove(self, keys: Iterable[bytes]) -> None: ...

    def clear(self) -> None: ...


class CheckedStore:
    """Raises nothing. A value ends with a checksum of its key and the rest.

    After a failure it seems empty, until a `renew` succeeds. No request waits for one of those.
    """

    def __init__(self, store: PrefixStore) -> None:
        self.store = store
        self.tier = store.tier
        self.num_failures = 0
        self._is_down = False
        self._writes_resume_s = 0.0
        self._warned_s = -math.inf
        self._asked_s: dict[int, float] = {}  # by thread, when its unanswered question was put

    def has(self, keys: list[bytes]) -> list[bool]:
        now_s, thread, nothing = time.monotonic(), threading.get_ident(), [False] * len(keys)
        if self._is_down or now_s - min(list(self._asked_s.values()), default=now_s) > _STUCK_S:
            return nothing
        self._asked_s[thread] = now_s
        try:
            return self._attempt(lambda: self.store.has(keys)) or nothing
        finally:
            del self._asked_s[thread]

    def lacks(self, uses: list[tuple[bytes, float, float]]) -> list[bool]:
        """`PrefixStore.renew`. Says which to write."""
        if time.monotonic() >= self._writes_resume_s:
            found = self._attempt(lambda: self.store.renew(uses))
            if found is not None:
                self._is_down = False
                return [not each for each in found]
        return [False] * len(uses)

    def read(self, key: bytes, buffer: memoryview) -> bool:
        """The buffer has `CHECK_BYTES` to spare, as has that of `write`."""
        is_there = None if self._is_down else self._attempt(lambda: self.store.read(key, buffer))
        if is_there and buffer[-CHECK_BYTES:] == _checksum(key, buffer):
            return True
        if is_there is not None and self.has([key])[0]:
            self._note("holds a damaged entry, which is dropped")
            self.remove([key])
        return False

    def write(self, key: bytes, buffer: memoryview, used_s: float, kept_until_s: float) -> None:
        if time.monotonic() < self._writes_resume_s:
            return
        buffer[-CHECK_BYTES:] = _checksum(key, buffer)
        try:
            self.store.write(key, buffer, used_s, kept_until_s)
        except OSError as error:  # one that is full can still be read
            self._writes_resume_s = time.monotonic() + RETRY_S
            self._note(f"takes no more for now ({error.strerror or error})")

    def remove(self, keys: list[bytes]) -> None:
        self._attempt(lambda: self.store.remove(keys))

    def _attempt(self, call: Callable[[], T]) -> T | None:
        try:
            return call()
        except OSError as error:
            self._is_down, self._writes_resume_s = True, time.monotonic() + RETRY_S
            self._note(f"is out of use until it answers again ({error.strerror or error})")
            return None

    def _note(self, problem: str) -> None:
        """No key is logged, since one would confirm a guess at a prompt."""
        self.num_failures += 1
        if (now_s := time.monotonic()) - self._warned_s >= _WARNING_S:
            self._warned_s = now_s
            logger.warning("The %s cache %s", self.tier.name.lower(), problem)


def _checksum(key: bytes, buffer: memoryview) -> bytes:
    return zlib.crc32(buffer[:-CHECK_BYTES], zlib.crc32(key)).to_bytes(CHECK_BYTES)
