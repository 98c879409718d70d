"""Describes the radix tree to a person. It changes nothing, and runs only when somebody asks.

The cache has a node for each page. A view has a *branch* for each run of tokens between two forks,
whether those fall between pages or within one.
"""

import secrets
import time
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from hashlib import blake2b
from heapq import nlargest
from itertools import groupby, islice, takewhile
from typing import NamedTuple

import msgspec

from sapwood.protocol.request import Request
from sapwood.protocol.view import QUOTED_TOKENS, Branch, Query, View
from sapwood.scheduler.allocator import Allocator
from sapwood.scheduler.points import PointsByAnchor, points_within
from sapwood.scheduler.radix import (
    NAMESPACE_BYTES,
    TOKEN_BYTES,
    BlockTable,
    Node,
    RadixCache,
    common_bytes,
)

MAX_BRANCHES = 200
MAX_FORK_WIDTH = 12
MAX_POINTS = 16  # of a branch
_MAX_RIVAL_PAGES = 1024
_ID_KEY = secrets.token_bytes(16)  # or an id would confirm a guess at the tokens


class _Bundle(NamedTuple):
    """Sibling pages, in order, whose keys agree up to `offset` and on the token there."""

    nodes: list[Node]
    offset: int

    @property
    def head(self) -> bytes:
        return self.nodes[0].key[: self.offset + TOKEN_BYTES]

    @property
    def token(self) -> int:
        return array("i", self.head[self.offset :])[0]


class _Stretch(NamedTuple):
    """A page's key from `offset` up to `end`, and so on through the only children below it."""

    node: Node
    offset: int
    end: int

    def points(self, by_anchor: PointsByAnchor) -> Iterator[int]:
        """The positions of those that follow one of its tokens."""
        node, offset, end = self
        while node.parent:
            points = points_within(by_anchor, node.parent, node.key[:end])
            yield from (each.position for each in points if len(each.key) > offset)
            if end < len(node.key):
                return
            points = points_within(by_anchor, node, node.key[:NAMESPACE_BYTES])
            yield from (each.position for each in points)
            if len(node.children) != 1:
                return
            (node,) = node.children.values()
            offset, end = NAMESPACE_BYTES, len(node.key)


def view_cache(
    allocator: Allocator, table_of: Callable[[Request], BlockTable], asked: object
) -> View:
    """`asked` is a `Query`, as plain data. The work is bounded by one visit to each page."""
    began_s = time.thread_time()
    cache, query = allocator.cache, msgspec.convert(asked, Query)
    own = table_of(query.own).namespace if query.own else None
    followed = table_of(query.followed) if query.followed else None
    trunks = _below(cache.root)
    if query.trunks is not None:
        shown = {table_of(each).namespace for each in query.trunks}
        trunks = [each for each in trunks if each.head[:NAMESPACE_BYTES] in shown]
    outline = _TreeOutline(allocator, trunks, query.quotes_all, own, followed)
    rivals = _rivals(cache, followed, query.num_cached) if followed else []
    rival = None
    if rivals and outline.may_quote(rivals[0]):
        oldest = min(rivals, key=lambda bundle: bundle.nodes[0].written_in_step)
        rival = _reading_on(oldest)
    spent_s = time.thread_time() - began_s
    return View(outline.branches, outline.num_left_out, len(rivals), rival, spent_s)


class _TreeOutline:
    """Breadth first, so that what is left out lies furthest from the root."""

    def __init__(
        self,
        allocator: Allocator,
        trunks: list[_Bundle],
        quotes_all: bool,
        own: bytes | None,
        followed: BlockTable | None,
    ) -> None:
        self.branches: list[Branch] = []
        self._quotes_all, self._own, self._followed = quotes_all, own, followed
        self._num_matched = _num_matched(allocator.cache, followed) if followed else 0
        self._points = allocator.points_by_anchor
        self._room = MAX_BRANCHES
        self._waiting: deque[tuple[_Bundle, int | None, int, bool]] = deque()
        self.num_left_out = self._fork(trunks, None, 0, followed is not None)
        while self._waiting:
            self._add(*self._waiting.popleft())

    def may_quote(self, bundle: _Bundle) -> bool:
        return self._quotes_all or self._is_own(bundle)

    def _is_own(self, bundle: _Bundle) -> bool:
        return bundle.head[:NAMESPACE_BYTES] == self._own

    def _add(self, bundle: _Bundle, parent: int | None, start: int, is_followed: bool) -> None:
        num_tokens, children, stretches = _run(bundle)
        points = (
            [each for part in stretches for each in part.points(self._points)]
            if self._points
            else []
        )
        above = bundle.nodes[0].parent
        assert above is not None
        branch = Branch(
            id=blake2b(b"%d" % above.page + bundle.head, key=_ID_KEY, digest_size=6).hexdigest(),
            parent=parent,
            start=start,
            num_tokens=num_tokens,
            num_running=sum(node.num_holders for node in bundle.nodes),
            num_followed=min(num_tokens, self._num_matched - start) if is_followed else 0,
            quote=_reading_on(bundle)[:num_tokens] if self.may_quote(bundle) else None,
            resume_points=sorted(points)[-MAX_POINTS:],
        )
        branch.num_left_out = self._fork(
            children, len(self.branches), start + num_tokens, is_followed
        )
        self.branches.append(branch)

    def _fork(self, bundles: list[_Bundle], parent: int | None, start: int, leads: bool) -> int:
        """Keeps the followed one, then the viewer's own, the busy and the new. Counts the rest."""

        def is_followed(bundle: _Bundle) -> bool:
            table = self._followed
            if not (table and leads and start < self._num_matched):
                return False
            return bundle.head.startswith(table.namespace) and bundle.token == table.tokens[start]

        def rank(bundle: _Bundle) -> tuple[bool, bool, int, int, int]:
            first, num_pages = bundle.nodes[0], len(bundle.nodes)
            newness = first.num_holders, num_pages, first.written_in_step
            return is_followed(bundle), self._is_own(bundle), *newness

        width = max(min(MAX_FORK_WIDTH, self._room), leads)
        kept = nlargest(width, bundles, rank) if len(bundles) > width else bundles
        self._room -= len(kept)
        self._waiting += ((each, parent, start, is_followed(each)) for each in kept)
        return len(bundles) - len(kept)


def _bundles(nodes: list[Node], offset: int) -> list[_Bundle]:
    """A page that ends at `offset` adds nothing to those that go on."""
    longer = (node for node in nodes if len(node.key) > offset)
    groups = groupby(longer, lambda node: node.key[: offset + TOKEN_BYTES])
    return [_Bundle(list(group), offset) for _, group in groups]


def _below(node: Node) -> list[_Bundle]:
    return _bundles([node.children[key] for key in node.child_keys], NAMESPACE_BYTES)


def _run(bundle: _Bundle) -> tuple[int, list[_Bundle], list[_Stretch]]:
    """The number of tokens up to the next fork, what follows that, and where those tokens are."""
    num_bytes, following, stretches = 0, [bundle], []
    while len(following) == 1:
        nodes, offset = following[0]
        if len(nodes) > 1:
            end = common_bytes(nodes[0].key, nodes[-1].key) // TOKEN_BYTES * TOKEN_BYTES
            num_bytes, following = num_bytes + end - offset, _bundles(nodes, end)
            stretches.append(_Stretch(nodes[-1], offset, end))
            continue
        node = nodes[0]
        stretches.append(_Stretch(node, offset, len(node.key)))
        num_bytes += len(node.key) - offset
        while len(node.children) == 1:  # most of a tree
            (node,) = node.children.values()
            num_bytes += len(node.key) - NAMESPACE_BYTES
        following = _below(node)
    return num_bytes // TOKEN_BYTES, following, stretches


def _reading_on(bundle: _Bundle) -> list[int]:
    """Of a page and one that goes on from it, the longer sorts later."""
    node = bundle.nodes[-1]
    data = node.key[bundle.offset :]
    while node.children and len(data) < QUOTED_TOKENS * TOKEN_BYTES:
        node = node.children[node.child_keys[-1]]
        data += node.key[NAMESPACE_BYTES:]
    return array("i", data)[:QUOTED_TOKENS].tolist()


def _num_matched(cache: RadixCache, table: BlockTable) -> int:
    length = len(table.tokens)
    return cache.match(table, length) + cache.match_partial(table, length).num_tokens_next_step


def _rivals(cache: RadixCache, table: BlockTable, position: int) -> list[_Bundle]:
    """What has the table's tokens up to `position`, and another one there."""
    start = cache.match(table, position)
    if position - start >= cache.page_size or position >= len(table.tokens):
        return []  # what it found has been evicted since
    parent = table.path[-1] if table.path else cache.root
    shared = table.key(start, position)
    later = islice(parent.child_keys, bisect_left(parent.child_keys, shared), None)
    keys = islice(takewhile(lambda key: key.startswith(shared), later), _MAX_RIVAL_PAGES)
    bundles = _bundles([parent.children[key] for key in keys], len(shared))
    return [bundle for bundle in bundles if bundle.token != table.tokens[position]]
