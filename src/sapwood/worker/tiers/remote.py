"""The remote tier: a value for each entry, in Valkey or Redis."""

import errno
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import valkey

from sapwood.protocol.transfers import Tier
from sapwood.worker.tiers.store import FORMAT

LIFETIME_S = 3600  # after its last use, unless it is to be kept longer
MAX_VALUE_BYTES = 512 << 20  # the server's own default limit
_PREFIX = b"sapwood:prefixes:v%d:" % FORMAT
_TIMEOUT_S = 2.0
_KEYS_PER_CALL = 1000


class RemoteStore:
    tier = Tier.REMOTE

    def __init__(self, url: str, max_bytes: int) -> None:
        """Connects when it is first used. `max_bytes` holds if the server has no `maxmemory`."""
        self._client: Any = valkey.Valkey.from_url(
            url, socket_timeout=_TIMEOUT_S, socket_connect_timeout=_TIMEOUT_S
        )
        self._max_bytes = max_bytes
        self._room_bytes: float = 0

    def has(self, keys: list[bytes]) -> list[bool]:
        with _as_os_errors(), self._client.pipeline(transaction=False) as batch:
            for key in keys:
                batch.exists(_name(key))
            return [bool(each) for each in batch.execute()]

    def renew(self, uses: list[tuple[bytes, float, float]]) -> list[bool]:
        with _as_os_errors(), self._client.pipeline(transaction=False) as batch:
            batch.info("memory")
            for key, _, kept_until_s in reversed(uses):  # so that a prefix's start goes last
                batch.expire(_name(key), _lifetime_s(kept_until_s), gt=True)
                batch.exists(_name(key))
            memory, *answers = batch.execute()
        is_bounded = memory.get("maxmemory")
        self._room_bytes = float("inf") if is_bounded else self._max_bytes - memory["used_memory"]
        return [bool(each) for each in answers[::-2]]

    def read(self, key: bytes, buffer: memoryview) -> bool:
        with _as_os_errors():
            value = self._client.get(_name(key))
        if value is None or len(value) != len(buffer):
            return False
        buffer[:] = value
        return True

    def write(self, key: bytes, data: memoryview, used_s: float, kept_until_s: float) -> None:
        if len(data) > min(self._room_bytes, MAX_VALUE_BYTES):
            raise OSError(errno.ENOSPC, "it is at --max-cache-gb: give the server a maxmemory")
        self._room_bytes -= len(data)
        with _as_os_errors():
            self._client.set(_name(key), data, ex=_lifetime_s(kept_until_s))

    def remove(self, keys: Iterable[bytes]) -> None:
        self._unlink(map(_name, keys))

    def clear(self) -> None:
        self._unlink(self._client.scan_iter(_PREFIX + b"*", _KEYS_PER_CALL))

    def _unlink(self, names: Iterator[bytes]) -> None:
        with _as_os_errors():
            while some := list(islice(names, _KEYS_PER_CALL)):
                self._client.unlink(*some)


def _name(key: bytes) -> bytes:
    return _PREFIX + key.hex().encode()


def _lifetime_s(kept_until_s: float) -> int:
    return max(LIFETIME_S, int(kept_until_s - time.time()) + 1)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except valkey.ValkeyError as error:
        # A pipeline's error quotes its command, and so a key.
        raise OSError(str(error).rpartition("caused error: ")[2]) from None
