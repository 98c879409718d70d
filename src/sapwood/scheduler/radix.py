"""The KV pool's pages, and the tree that remembers which tokens they hold.

A page is in exactly one place: the free list, a node of the tree, the private end of one sequence's
`BlockTable`, a window's block or a state. The device runs steps in order, so a page may be given
away as soon as no *later* step needs it, even while a step that uses it is still in flight.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from sapwood.protocol.plan import CacheShape
from sapwood.scheduler.leftovers import Leftovers

TOKEN_BYTES = array("i").itemsize
NAMESPACE_BYTES = sha256().digest_size
_LONG_AGO = -(1 << 60)
_MAX_FORKS = 8  # that `following` looks at
_KEEPING_STEP_S = 1.0  # so that a prefix that many keep is not offered anew for each


@dataclass(eq=False, slots=True)
class Mark:
    """Says that a page or a resume point is sound, and so may go to a lower tier."""

    key: bytes  # there. A page that is sound only in part has none.
    end: int  # the position up to which it is sound
    kept_until_s: float = 0.0
    offered_s: float = -math.inf  # when the stores last heard of it

    def keep_until(self, time_s: float) -> None:
        if time_s > self.kept_until_s:
            self.kept_until_s, self.offered_s = time_s + _KEEPING_STEP_S, -math.inf


@dataclass(eq=False, slots=True)
class Node:
    """One page. A page that is not full is a leaf, and is shared by copying only."""

    key: bytes  # the namespace, then the page's tokens
    page: int
    parent: Node | None  # None for the root, and once evicted
    written_in_step: int = -1
    num_holders: int = 0
    children: dict[bytes, Node] = field(default_factory=dict)
    # Sorted, so that the child that agrees longest with any key is next to that key's place.
    child_keys: list[bytes] = field(default_factory=list)
    mark: Mark | None = None
    digest: bytes = b""  # of its whole prefix, once `KeyChain` has worked that out
    is_wanted: bool = False  # on the host, once it is evicted: see `Worth`


class BlockTable:
    """A sequence's tokens and the pages that hold them.

    | full pages in the tree | `tail`, if published | private pages |
    0                    len(path)                             len(pages)

    A table without pages holds nothing: its `path` is just the latest match.
    """

    __slots__ = ("namespace", "pages", "path", "tail", "tokens", "traded_in_step")

    def __init__(self, tokens: array[int], shaped_by: bytes = b"") -> None:
        self.tokens = tokens
        self.pages = array("i")
        self.path: list[Node] = []
        self.tail: Node | None = None
        self.traded_in_step = _LONG_AGO  # when it last gave up a page for a twin
        self.rename(shaped_by)

    def rename(self, shaped_by: bytes) -> None:
        """`shaped_by` names everything but the tokens that the KV depends on."""
        assert not self.pages
        self.namespace, self.path = sha256(shaped_by).digest(), []

    def key(self, start: int, end: int) -> bytes:
        return self.namespace + self.tokens[start:end].tobytes()

    def num_held_pages(self) -> int:
        """Of its path, by anyone. Whoever holds a node holds its ancestors."""
        return bisect_left(self.path, True, key=lambda node: not node.num_holders)


class PartialMatch(NamedTuple):
    """How far a match goes into the page after its last full one."""

    source: Node | None  # the page to copy
    num_tokens: int
    num_tokens_next_step: int  # counting pages that the step being planned has yet to write


class RadixCache:
    def __init__(self, num_pages: int, shape: CacheShape, *, share: bool = True) -> None:
        self.num_pages = num_pages
        self.shape = shape
        self.page_size = shape.page_size
        self.step = 0  # the one being planned
        self.root = Node(b"", -1, None)
        # Low pages go first, so that a pool in host memory is committed only as it fills.
        self.free_pages = list(reversed(range(num_pages)))
        # Nodes without holders, least recently used first. A child always precedes its parent,
        # because whoever holds a node holds its ancestors, and lets go from the leaf upwards.
        # With each, `Leftovers.clock` as it was then.
        self.evictable: OrderedDict[Node, int] = OrderedDict()
        self.leftovers = Leftovers()
        self.on_unlink: list[Callable[[Node], None]] = []  # for whatever hangs on a node
        # For the lower tiers. Each is called beforehand, and a flush evicts without a word.
        self.on_evict: list[Callable[[Node], None]] = []
        self.on_release: list[Callable[[BlockTable], None]] = []
        self.on_take: list[Callable[[Iterable[int]], None]] = []
        self.on_flush: list[Callable[[], None]] = []
        self.is_flushing = False
        self.shares = share
        self._matched: tuple[array[int], list[Node]] = array("i"), []  # the latest, and its path

    @property
    def num_available(self) -> int:
        return len(self.free_pages) + len(self.evictable) + self.leftovers.num_pages

    def match(self, table: BlockTable, max_tokens: int) -> int:
        """Updates a waiting table's `path`, and returns its length in tokens."""
        path, size = table.path, self.page_size
        if not path:
            self._follow_latest(table)
        while path and (path[-1].parent is None or len(path) * size > max_tokens):
            path.pop()
        node = path[-1] if path else self.root
        for start in range(len(path) * size, max_tokens - size + 1, size):
            child = node.children.get(table.key(start, start + size))
            if child is None:
                break
            path.append(node := child)
        if path:
            self._matched = table.tokens, path
        return len(path) * size

    def match_partial(
        self,
        table: BlockTable,
        max_tokens: int,
        depth: int | None = None,
        among: Container[Node] | None = None,
    ) -> PartialMatch:
        """Continues `match`, or its first `depth` pages, into the next page but not to its end."""
        depth = len(table.path) if depth is None else depth
        parent, start = table.path[depth - 1] if depth else self.root, depth * self.page_size
        key = table.key(start, min(start + self.page_size - 1, max_tokens))
        keys = parent.child_keys
        place = bisect_left(keys, key)
        source, best, best_next_step = None, 0, 0
        for side in (range(place - 1, -1, -1), range(place, len(keys))):
            for index in side:
                length = (common_bytes(key, keys[index]) - len(table.namespace)) // TOKEN_BYTES
                if length <= best:
                    break
                node = parent.children[keys[index]]
                if among is not None and node not in among:
                    continue
                best_next_step = max(best_next_step, length)
                if node.written_in_step != self.step:
                    source, best = node, length
        return PartialMatch(source, best, best_next_step)

    def goes_on(self, table: BlockTable, position: int) -> bool:
        """Whether the tree has any token after this many of the table's, which it has matched."""
        depth = position // self.page_size
        keys = (table.path[depth - 1] if depth else self.root).child_keys
        key = table.key(depth * self.page_size, position)
        place = bisect_right(keys, key)
        return place < len(keys) and keys[place].startswith(key)

    def following(self, table: BlockTable, max_tokens: int) -> list[int]:
        """Tokens that the tree holds after all of the table's. At a fork, those of a full page."""
        node, size = table.path[-1] if table.path else self.root, self.page_size
        start = len(table.tokens) // size * size
        for first in range(len(table.path) * size, start, size):
            if (child := node.children.get(table.key(first, first + size))) is None:
                return []
            node = child
        key, found = table.key(start, start + size), array("i")
        while len(found) < max_tokens:
            place = bisect_right(node.child_keys, key)
            longer = [k for k in node.child_keys[place : place + _MAX_FORKS] if k.startswith(key)]
            if not longer:
                break
            node = node.children[max(longer, key=len)]
            found.frombytes(node.key[len(key) :])
            key = table.namespace
        return found[:max_tokens].tolist()

    def acquire(self, table: BlockTable, source: Node | None, num_pages: int) -> None:
        """Takes the matched path, and new pages up to `num_pages`."""
        for node in table.path:
            self._hold(node)
            table.pages.append(node.page)
        if source is not None and source in self.evictable:
            self.evictable[source] = self.leftovers.clock
            self.evictable.move_to_end(source)
        self.grow(table, num_pages)

    def grow(self, table: BlockTable, num_pages: int) -> None:
        """Adds private pages up to `num_pages`."""
        if num_pages > len(table.pages):
            table.pages += self.take(num_pages - len(table.pages))

    def take(self, count: int) -> array[int]:
        """That many must be available."""
        self.leftovers.clock += count
        if len(self.free_pages) < count:
            self.free_up(count)
        pages = array("i", self.free_pages[: -count - 1 : -1])
        del self.free_pages[len(self.free_pages) - count :]
        for notify in self.on_take:
            notify(pages)
        return pages

    def free_up(self, count: int) -> None:
        """Evicts until that many are free. They are taken last, as they may be leaving still."""
        free, num_old = self.free_pages, len(self.free_pages)
        while len(free) < count:
            self._evict()
        free[:] = free[num_old:][::-1] + free[:num_old]

    def publish(
        self, table: BlockTable, num_written: int, num_planned: int, *, is_in_step: bool = False
    ) -> None:
        """Offers the first `num_planned` tokens to others.

        Earlier steps write `num_written` of them, and the step being planned the rest. Full pages
        can be shared within that very step, which is how requests share a prefix in flight.
        A table that `is_in_step` takes no twin that the step writes: see `Plan`.
        """
        if not self.shares:
            return
        if table.tail is not None:
            self._unlink(table.tail)
            table.tail = None
        for start in range(len(table.path) * self.page_size, num_planned, self.page_size):
            index, end = len(table.path), min(start + self.page_size, num_planned)
            parent = table.path[-1] if table.path else self.root
            key = table.key(start, end)
            step = self.step if end > num_written else -1
            if end - start < self.page_size:
                if not _has_child_starting_with(parent, key):
                    table.tail = self._link(parent, key, table.pages[index], step)
            elif (twin := parent.children.get(key)) is None:
                table.path.append(self._link(parent, key, table.pages[index], step))
            elif end <= num_written and not (is_in_step and twin.written_in_step == self.step):
                self.free_pages.append(table.pages[index])
                table.pages[index], table.traded_in_step = twin.page, self.step
                table.path.append(self._hold(twin))
            else:
                return  # this step writes one of the two, so a later one trades ours for the twin

    def release(self, table: BlockTable) -> None:
        """Gives up every page. Those that it has published stay cached."""
        for notify in self.on_release:
            notify(table)
        nodes = table.path if table.tail is None else [*table.path, table.tail]
        self.free_pages.extend(reversed(table.pages[len(nodes) :]))
        for node in reversed(nodes):
            node.num_holders -= 1
            if not node.num_holders:
                self.evictable[node] = self.leftovers.clock
        table.pages, table.path, table.tail = array("i"), [], None

    def condemn(self, nodes: list[Node]) -> None:
        """They go before all else. Nobody holds them, and all their children follow them here."""
        for node in nodes:
            self.evictable[node] = _LONG_AGO
            self.evictable.move_to_end(node, last=False)

    def flush(self) -> None:
        """Forgets every page that nobody holds."""
        for notify in self.on_flush:
            notify()
        self.is_flushing = True
        while self.evictable or self.leftovers:
            self._evict()
        self.is_flushing = False
        self.free_pages.sort(reverse=True)

    def _follow_latest(self, table: BlockTable) -> None:
        """Requests come in runs with one prefix, and comparing it is far quicker than walking."""
        tokens, path = self._matched
        if path and path[0].key == table.key(0, self.page_size):
            length = min(len(path) * self.page_size, len(table.tokens))
            own = np.frombuffer(table.tokens, np.int32, length)
            same = own == np.frombuffer(tokens, np.int32, length)
            table.path += path[: (length if same.all() else same.argmin()) // self.page_size]

    def _hold(self, node: Node) -> Node:
        if not node.num_holders:
            del self.evictable[node]
        node.num_holders += 1
        return node

    def _evict(self) -> None:
        if leftovers := self.leftovers:
            since = next(iter(self.evictable.values()), None)
            if leftovers.drop_stalest(0 if since is None else leftovers.clock - since + 1):
                return
        node, _ = self.evictable.popitem(last=False)
        for notify in () if self.is_flushing else self.on_evict:
            notify(node)
        self._unlink(node)
        self.free_pages.append(node.page)

    @staticmethod
    def _link(parent: Node, key: bytes, page: int, step: int) -> Node:
        node = parent.children[key] = Node(key, page, parent, step, num_holders=1)
        insort(parent.child_keys, key)
        return node

    def _unlink(self, node: Node) -> None:
        for forget in self.on_unlink:
            forget(node)
        parent, node.parent = node.parent, None
        assert parent is not None and not node.children
        del parent.children[node.key]
        del parent.child_keys[bisect_left(parent.child_keys, node.key)]


def _has_child_starting_with(parent: Node, key: bytes) -> bool:
    place = bisect_left(parent.child_keys, key)
    return place < len(parent.child_keys) and parent.child_keys[place].startswith(key)


def common_bytes(a: bytes, b: bytes) -> int:
    length = min(len(a), len(b))
    differing_bits = int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])
    return length - (differing_bits.bit_length() + 7) // 8
