"""Decides what goes down: to the stores once it is computed, and to the host as it is evicted.

Only what has a `Mark` goes. That is given once a sequence has had finite results from it, so
nothing that a failed step wrote ever leaves the pool.
"""

from bisect import bisect_left
from collections import deque
from itertools import takewhile
from typing import NamedTuple

from sapwood.protocol.request import Retention
from sapwood.protocol.transfers import Entry
from sapwood.scheduler.points import PointKind, ResumePoint, ResumePoints, points_within
from sapwood.scheduler.radix import Mark, Node, RadixCache
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.tiers.interface import Tiers
from sapwood.scheduler.tiers.keys import KeyChain, block_key, sign_key
from sapwood.scheduler.tiers.outbox import Outbox
from sapwood.scheduler.tiers.search import full_blocks_behind

_RENEWAL_S = 1.0  # the stores hear no more often that a prefix is still in use
_MAX_POINT_COST = 4  # see `ResumePoints.cost`
_MAX_SOURCES = 8  # that are looked at for a point's last page


class _Prefix(NamedTuple):
    step: int  # the last that had been planned
    chain: KeyChain
    end: int
    nodes: list[Node]
    points: list[ResumePoint]
    retention: Retention


class Saver:
    def __init__(
        self, cache: RadixCache, points: ResumePoints | None, tiers: Tiers, outbox: Outbox
    ) -> None:
        # Whether anything may be wanted of a prompt before its sequence leaves.
        self.saves_early = tiers.has_stores or points is not None
        self._cache = cache
        self._points = points
        self._tiers = tiers
        self._outbox = outbox
        self._pending: deque[_Prefix] = deque()
        cache.on_flush.append(self._pending.clear)
        if tiers.num_host_pages:
            cache.on_evict.append(self._demote_node)
            if points:
                points.on_evict.append(self._demote_point)

    def save(self, sequence: Sequence, num_checked: int) -> None:
        """It is running, and has had a finite result from that many tokens.

        The pages that it read are marked at once. All else waits for the steps in flight, which
        may yet have to write a twin that it has traded for, a point, or its own last token.
        """
        cache, size = self._cache, self._cache.page_size
        end = min(num_checked + 1, sequence.num_computed, len(sequence.tokens))
        if end < size or not cache.shares:
            return
        chain = KeyChain(sequence, self._tiers.namespace_of(sequence), size)
        has_traded = sequence.traded_in_step >= cache.step - 1
        nodes = [*sequence.path, *filter(None, [sequence.tail])]
        if not has_traded:
            _mark_pages(nodes, chain, min(end, num_checked), size)
        retention = sequence.request.retention
        if has_traded or self.saves_early or retention.duration_s:
            points = [each for each in self._along(sequence, end) if each.position >= size]
            self._pending.append(_Prefix(cache.step, chain, end, nodes, points, retention))

    def settle(self, step: int) -> None:
        """That one has been committed."""
        while self._pending and self._pending[0].step <= step:
            self._mark(self._pending.popleft())

    def _mark(self, prefix: _Prefix) -> None:
        size, now_s = self._cache.page_size, self._tiers.now_s()
        _, chain, end, nodes, points, retention = prefix
        nodes = list(takewhile(lambda node: node.parent, nodes))
        marks = _mark_pages(nodes, chain, end, size)
        for point in (points := [each for each in points if each.anchor]):
            point.mark = point.mark or Mark(chain.point(point.position), point.position)
            marks.append(point.mark)
        for mark in marks if retention.duration_s else ():
            mark.keep_until(now_s + retention.duration_s)
        if self._tiers.has_stores and not retention.in_memory:
            self._offer(nodes[: end // size], points, now_s)

    def spoil(self, sequence: Sequence) -> None:
        """Its results were not finite, and whatever it read may be the cause."""
        marks = [node.mark for node in sequence.path]
        marks += [point.mark for point in self._along(sequence, len(sequence.tokens))]
        keys = [mark.key for mark in marks if mark and mark.key]
        self._outbox.transfers.spoiled += keys + [block_key(key) for key in keys]

    def _along(self, sequence: Sequence, limit: int) -> list[ResumePoint]:
        return list(self._points.along(sequence, limit)) if self._points else []

    def _offer(self, nodes: list[Node], points: list[ResumePoint], now_s: float) -> None:
        def is_due(mark: Mark) -> bool:
            return not 0 <= now_s - mark.offered_s < _RENEWAL_S

        entries = []
        for node in nodes:
            if node.mark and is_due(node.mark):
                node.mark.offered_s = now_s
                entries.append(Entry(node.mark.key, [node.page], node.mark.kept_until_s))
        for point in reversed(points):
            if point.mark and is_due(point.mark) and (own := self._entries_of(point)):
                point.mark.offered_s = now_s
                entries += own
        if entries:
            self._outbox.transfers.saved.append(entries)

    def _demote_node(self, node: Node) -> None:
        """With the points that are of no use without it."""
        if self._points and node.parent:
            by_anchor = self._points.by_anchor
            within = points_within(by_anchor, node.parent, node.key)
            for point in *by_anchor.get(node, {}).values(), *within:
                self._demote_point(point)
        if node.is_wanted and node.mark and node.mark.key:
            self._outbox.demote([Entry(node.mark.key, [node.page], node.mark.kept_until_s)])

    def _demote_point(self, point: ResumePoint) -> None:
        if point.anchor and point.anchor.is_wanted:
            self._outbox.demote(self._entries_of(point))

    def _entries_of(self, point: ResumePoint) -> list[Entry]:
        """As `point_keys`, and then its sign. None if it is not worth them, or lacks a part."""
        mark, node, shape = point.mark, point.anchor, self._cache.shape
        assert self._points is not None and node is not None
        if not (mark and node.mark and node.mark.key):
            return []
        is_dear = self._points.cost(point) > _MAX_POINT_COST and not mark.kept_until_s
        if is_dear or point.kind >= PointKind.PASSED:
            return []
        num_full, pages = len(full_blocks_behind(shape, point.position)), []
        if point.position % shape.page_size:
            if (source := _source_of(point, node)) is None:
                return []
            pages = [
                source.page,
                *(page for each in point.blocks[num_full:] for page in each.pages),
            ]
        backwards = [(sign_key(node.mark.key), []), (mark.key, [*pages, *(point.state or ())])]
        for block in reversed(point.blocks[:num_full]):
            if not (node and node.mark and node.mark.key):
                return []
            backwards.append((block_key(node.mark.key), block.pages.tolist()))
            node = node.parent
        return [Entry(key, pages, mark.kept_until_s) for key, pages in reversed(backwards)]


def mark_page(node: Node, chain: KeyChain, index: int, page_size: int) -> Mark:
    """All of it is sound."""
    if not (node.mark and node.mark.key):
        node.mark = Mark(chain.page(index), (index + 1) * page_size)
    return node.mark


def _mark_pages(nodes: list[Node], chain: KeyChain, end: int, page_size: int) -> list[Mark]:
    """Up to that position. Returns the marks of the full pages."""
    num_full = end // page_size
    for node in nodes[num_full : -(-end // page_size)]:
        if not (node.mark and node.mark.end >= end):
            node.mark = Mark(b"", end)
    return [mark_page(x, chain, index, page_size) for index, x in enumerate(nodes[:num_full])]


def _source_of(point: ResumePoint, anchor: Node) -> Node | None:
    """A page whose first tokens are the point's last."""
    first = bisect_left(anchor.child_keys, point.key)
    for key in anchor.child_keys[first : first + _MAX_SOURCES]:
        node = anchor.children[key]
        if key.startswith(point.key) and node.mark and node.mark.end >= point.position:
            return node
    return None
