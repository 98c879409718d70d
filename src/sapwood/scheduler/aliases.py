"""Stand-ins for the tokens of a span, so that the radix tree tells one image from another."""

from collections import OrderedDict
from itertools import count

from sapwood.protocol.plan import PENDING

MAX_REMEMBERED = 1 << 16


class Aliases:
    """Gives each digest a negative id. An id is never reused, so no two spans can collide."""

    def __init__(self) -> None:
        self._unused = count(PENDING - 1, -1)
        self._by_digest: OrderedDict[bytes, int] = OrderedDict()  # oldest use first

    def of(self, digest: bytes) -> int:
        alias = self._by_digest[digest] = self._by_digest.pop(digest, 0) or next(self._unused)
        if len(self._by_digest) > MAX_REMEMBERED:
            self._by_digest.popitem(last=False)  # which costs that span a cache miss
        return alias
