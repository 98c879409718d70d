"""The host's entries that were asked to be kept, within a quota that tenants share evenly."""

import math
from collections import Counter, OrderedDict
from typing import NamedTuple

from sapwood.protocol.transfers import owner_of

_EXPIRY_S = 1.0  # between looks at all of them


class _Kept(NamedTuple):
    num_pages: int
    until_s: float


class KeptLine:
    def __init__(self, max_pages: float) -> None:
        self._max_pages = max_pages
        self._lines: dict[bytes, OrderedDict[bytes, _Kept]] = {}  # by owner; none is empty
        self._num_pages = Counter[bytes]()  # likewise
        self._looked_s = -math.inf

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, key: bytes, num_pages: int, until_s: float) -> None:
        self._lines.setdefault(owner_of(key), OrderedDict())[key] = _Kept(num_pages, until_s)
        self._num_pages[owner_of(key)] += num_pages

    def discard(self, key: bytes) -> None:
        if key in (line := self._lines.get(owner := owner_of(key), OrderedDict())):
            self._num_pages[owner] -= line.pop(key).num_pages
            if not line:
                del self._lines[owner], self._num_pages[owner]

    def pop(self) -> bytes:
        """The oldest of the tenant that has the most."""
        owner = max(self._num_pages, key=self._num_pages.__getitem__)
        self.discard(key := next(iter(self._lines[owner])))
        return key

    def trim(self, now_s: float) -> list[bytes]:
        """Gives up those whose time is over, and then any that exceed the quota."""
        keys = []
        if abs(now_s - self._looked_s) >= _EXPIRY_S:
            self._looked_s, lines = now_s, self._lines.values()
            keys = [key for line in lines for key, each in line.items() if each.until_s < now_s]
            for key in keys:
                self.discard(key)
        while self._num_pages.total() > self._max_pages:
            keys.append(self.pop())
        return keys
