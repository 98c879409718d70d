"""Names prefixes by their contents, so that a name means the same in every process."""

from array import array
from bisect import bisect_right

from sapwood.protocol.transfers import derived_key, first_key
from sapwood.scheduler.sequence import Sequence


class KeyChain:
    """A page's key is the SHA-256 of the key before it, its tokens and the spans that it meets."""

    def __init__(self, sequence: Sequence, namespace: bytes, page_size: int) -> None:
        """`namespace` names all else that a request has to say about its keys and values."""
        self._size = page_size
        self._spans = sequence.request.spans
        self._positions = sequence.rope_positions
        self._span_ends = [span.start + span.length for span in self._spans]
        self._tokens = sequence.tokens[:]  # its own, since another thread may search by them
        for span in self._spans:  # an alias lasts only as long as the process
            self._tokens[span.start : span.start + span.length] = array("i", [-1]) * span.length
        request = sequence.request
        has_own_cache = request.tenant in request.cache_salt  # unless tenants share one
        self._keys = [first_key(namespace, request.tenant if has_own_cache else "")]  # by depth
        for index, node in enumerate(sequence.path):
            if node.digest:
                self._keys.append(node.digest)
            else:
                node.digest = self.page(index)

    def page(self, index: int) -> bytes:
        while (depth := len(self._keys)) <= index + 1:
            self._keys.append(self._after(depth - 1, depth * self._size, b"page"))
        return self._keys[index + 1]

    def point(self, position: int) -> bytes:
        """Of what is needed to resume there, beside full pages and their blocks."""
        depth = position // self._size
        self.page(depth - 1)
        return self._after(depth, position, b"rest")

    def _after(self, depth: int, end: int, kind: bytes) -> bytes:
        start = depth * self._size
        parts = [kind, b"%d:" % end, self._tokens[start:end].tobytes()]
        for index in range(bisect_right(self._span_ends, start), len(self._spans)):
            if (span := self._spans[index]).start >= end:
                break
            parts += b"%d+%d:" % (span.start, span.length), span.digest
            if self._positions is not None:  # those of the text follow from them
                first, last = max(start, span.start), min(end, span.start + span.length)
                parts.append(self._positions[:, first:last].tobytes())
        return derived_key(self._keys[depth], b"".join(parts))


def block_key(page_key: bytes) -> bytes:
    """Of the window layers' block for that page."""
    return derived_key(page_key, b"block")


def sign_key(page_key: bytes) -> bytes:
    """Of an empty entry, which tells a search that a point follows within the next page."""
    return derived_key(page_key, b"sign")
