"""Resume points: the places in the tree from which a model with windows or states can go on."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

from sapwood.scheduler.radix import NAMESPACE_BYTES, TOKEN_BYTES, BlockTable, Mark, Node, RadixCache
from sapwood.scheduler.windows import WindowBlock, WindowBlocks


class PointKind(IntEnum):
    """Why a point is kept, from the likeliest to be used to the least."""

    FORK = 0  # several requests share what is before it
    PROMPT_END = 1
    PREEMPTED = 2
    HINT = 3
    REPLY_END = 4
    PASSED = 5  # its conversation has later ones
    INTERVAL = 6  # in case a second request shares part of a long prompt


_HASTES = {
    PointKind.HINT: 4,
    PointKind.REPLY_END: 4,
    PointKind.PASSED: 32,
    PointKind.INTERVAL: 64,
}
_MAX_HASTE = 256
# A point may have this many pages for each of the tree's whose tokens it saves, and last as long
# as those do. They are of no use without it.
_FAIR_PAGES = 4


@dataclass(eq=False, slots=True)
class ResumePoint:
    position: int
    kind: PointKind
    num_saved: int  # tokens, beside the point that would otherwise be used
    turn: int = 0  # how many requests led here, each going on from the one before
    num_uses: int = 0
    is_guarded: bool = False  # see `ResumePoints.guard`
    state: array[int] | None = None
    blocks: list[WindowBlock] = field(default_factory=list)
    anchor: Node | None = None  # the last full page before it, while it is in the tree
    key: bytes = b""  # the namespace, then the tokens after that page
    mark: Mark | None = None


# By key. A system prompt's last page may have thousands, so nothing goes through them all.
PointsByAnchor = dict[Node, dict[bytes, ResumePoint]]


def points_within(by_anchor: PointsByAnchor, anchor: Node, key: bytes) -> list[ResumePoint]:
    """Those whose keys begin this one; deepest first."""
    points, ends = by_anchor.get(anchor, {}), range(len(key), NAMESPACE_BYTES - 1, -TOKEN_BYTES)
    if len(points) < len(ends):
        return [points[each] for each in sorted(points, reverse=True) if key.startswith(each)]
    return [point for end in ends if (point := points.get(key[:end]))]


class ResumePoints:
    def __init__(self, cache: RadixCache, windows: WindowBlocks | None) -> None:
        self.by_anchor: PointsByAnchor = {}
        self.pinned: set[ResumePoint] = set()  # which the step being planned reads
        self.num_guarded = 0
        self.windows = windows
        self.on_evict: list[Callable[[ResumePoint], None]] = []  # as `RadixCache.on_evict`
        self._cache = cache
        cache.on_unlink.append(self._drop_at)

    def along(self, table: BlockTable, limit: int) -> Iterator[ResumePoint]:
        """Those on its path, up to this position; deepest first."""
        size, path = self._cache.page_size, table.path
        for depth in range(min(len(path), limit // size), -1, -1):
            if (anchor := path[depth - 1] if depth else self._cache.root) in self.by_anchor:
                key = table.key(depth * size, min(limit, (depth + 1) * size))
                yield from points_within(self.by_anchor, anchor, key)

    def add(self, table: BlockTable, point: ResumePoint) -> ResumePoint:
        """The table has published the point's tokens. Returns the one that is kept there."""
        cache = self._cache
        depth = point.position // cache.page_size
        anchor = table.path[depth - 1] if depth else cache.root
        point.key = table.key(depth * cache.page_size, point.position)
        twin = self.by_anchor.setdefault(anchor, {}).setdefault(point.key, point)
        if twin is not point:
            cache.free_pages += point.state or ()
            self.renew(twin, point.kind, point.num_saved)
            return twin
        point.anchor = anchor
        if self.windows:
            point.blocks = self.windows.claim(table, point.position)
        cache.leftovers.num_pages += cache.shape.state_pages
        self._queue(point)
        return point

    def renew(self, point: ResumePoint, kind: PointKind, num_saved: int = 0) -> None:
        """It is now wanted for this reason too."""
        point.kind, point.num_saved = min(point.kind, kind), max(point.num_saved, num_saved)
        self._queue(point)

    def demote(self, point: ResumePoint, kind: PointKind) -> None:
        if kind > point.kind:
            point.kind = kind
            self._queue(point)

    def guard(self, point: ResumePoint) -> bool:
        """Has it evicted last until `unguard`, if its state is no larger than the pages it saves.

        Those are held by its sequence. A busy pool would otherwise evict nothing but such points.
        """
        size, _, _, state_pages = self._cache.shape
        if point.is_guarded or state_pages * size > point.num_saved or self.cost(point) > 1:
            return False
        point.is_guarded, self.num_guarded = True, self.num_guarded + 1
        self._queue(point)
        return True

    def unguard(self, point: ResumePoint) -> None:
        self.num_guarded -= point.is_guarded
        point.is_guarded = False
        self._queue(point)

    def pin(self, point: ResumePoint) -> None:
        if point not in self.pinned:
            self.pinned.add(point)
            self._cache.leftovers.discard(point)
            self._cache.leftovers.num_pages -= self._cache.shape.state_pages

    def unpin_all(self) -> None:
        pinned, self.pinned = self.pinned, set()
        for point in sorted(pinned, key=lambda each: (each.position, each.key)):
            self._cache.leftovers.num_pages += self._cache.shape.state_pages
            self._queue(point)

    def _queue(self, point: ResumePoint) -> None:
        if point.anchor is None or point in self.pinned:
            return
        haste = self.cost(point) * _HASTES.get(point.kind, 1)
        haste = 0 if point.is_guarded else min(_MAX_HASTE, haste)
        self._cache.leftovers.add(point, haste, partial(self._evict, point))

    def cost(self, point: ResumePoint) -> int:
        """Its pages for the tokens that it saves, in fair shares: a power of two."""
        size, _, window_pages, state_pages = self._cache.shape
        num_blocks = min(len(point.blocks), point.num_saved // size + 1)
        num_pages = state_pages + num_blocks * window_pages
        return 1 << max(0, (num_pages * size // point.num_saved // _FAIR_PAGES).bit_length() - 1)

    def _evict(self, point: ResumePoint) -> None:
        """Pages that only it could use go next. A few may stay, to show a later request a fork."""
        anchor, shape = point.anchor, self._cache.shape
        assert anchor is not None
        num_pages = shape.state_pages + len(point.blocks) * shape.window_pages
        for notify in () if self._cache.is_flushing else self.on_evict:
            notify(point)
        self._drop(point)
        if len(dead := self._dead_branch(anchor)) * _FAIR_PAGES >= num_pages:
            self._cache.condemn(dead)

    def _dead_branch(self, node: Node) -> list[Node]:
        """The pages about this one that lead to no point and no holder; parents first."""
        below = [node]
        for each in below:
            if each.num_holders or each in self.by_anchor or each.parent is None:
                return []
            below += each.children.values()
        above = []
        while (parent := node.parent) and parent.parent and len(parent.children) == 1:
            if parent.num_holders or parent in self.by_anchor:
                break
            above.append(node := parent)
        return above[::-1] + below

    def _drop_at(self, node: Node) -> None:
        for point in list(self.by_anchor.get(node, {}).values()):
            self._drop(point)

    def _drop(self, point: ResumePoint) -> None:
        anchor, point.anchor, cache = point.anchor, None, self._cache
        assert anchor is not None
        self.unguard(point)
        del self.by_anchor[anchor][point.key]
        if not self.by_anchor[anchor]:
            del self.by_anchor[anchor]
        cache.leftovers.discard(point)
        cache.leftovers.num_pages -= cache.shape.state_pages
        cache.free_pages += point.state or ()
        if self.windows:
            self.windows.unclaim(point.blocks)
        point.state, point.blocks = None, []
