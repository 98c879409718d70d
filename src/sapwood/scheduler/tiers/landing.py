"""The pages that a load fills, and how they then enter the tree."""

from array import array

from sapwood.protocol.transfers import Entry
from sapwood.scheduler.points import PointKind, ResumePoint, ResumePoints
from sapwood.scheduler.radix import BlockTable, Mark, RadixCache
from sapwood.scheduler.tiers.keys import KeyChain
from sapwood.scheduler.tiers.saving import mark_page
from sapwood.scheduler.tiers.search import full_blocks_behind, point_keys
from sapwood.scheduler.windows import HeldBlocks


class Landing:
    """Holds pages as a sequence would that had computed `position` tokens, but runs no step."""

    def __init__(
        self,
        cache: RadixCache,
        points: ResumePoints | None,
        table: BlockTable,
        chain: KeyChain,
        position: int,
    ) -> None:
        self.table = table
        self.position = position
        self.state: array[int] | None = None
        self._cache = cache
        self._points = points
        self._windows = points.windows if points else None
        self._chain = chain
        size = cache.page_size
        self.depth = cache.match(table, position) // size  # of what the pool has
        self._num_pages = -(-position // size)
        first = full_blocks_behind(cache.shape, position).start
        self._blocks = range(first, -(-position // size)) if self._windows else range(0)

    def sizes(self) -> dict[bytes, int]:
        """Of the entries to load, in pages: those of the tree, and then any point's."""
        shape, position = self._cache.shape, self.position
        pages = range(self.depth, position // shape.page_size)
        sizes = {self._chain.page(index): 1 for index in pages}
        if self._points:
            *blocks, own = point_keys(self._chain, shape, position)
            sizes |= dict.fromkeys(blocks, shape.window_pages)
            sizes[own] = bool(position % shape.page_size) * (1 + shape.window_pages)
            sizes[own] += shape.state_pages
        return sizes

    @property
    def num_pages(self) -> int:
        """That it takes of the available ones."""
        shape = self._cache.shape
        num_pages = self._num_pages - self.table.num_held_pages()
        return num_pages + len(self._blocks) * shape.window_pages + shape.state_pages

    @property
    def spare_pages(self) -> "array[int]":
        """Those that it holds and does not fill."""
        return self.table.pages[self._num_pages :]

    def take(self, min_pages: int) -> list[Entry]:
        """It holds at least that many, so that its sequence then has room to go on."""
        cache, table, size = self._cache, self.table, self._cache.page_size
        num_spare = max(0, min_pages - self.num_pages)
        cache.acquire(table, None, self._num_pages)
        if self._windows:
            self._windows.held[table] = HeldBlocks(self._blocks.start, self._blocks.start)
            self._windows.grow(table, self._blocks.stop)
        if cache.shape.state_pages:
            self.state = cache.take(cache.shape.state_pages)
        cache.grow(table, self._num_pages + num_spare)
        blocks = self._windows.held[table].pages if self._windows else array("i")
        num_full = self.position // size
        cut = len(full_blocks_behind(cache.shape, self.position)) * cache.shape.window_pages
        pages = table.pages[self.depth : num_full] + blocks[:cut]
        pages += table.pages[num_full : self._num_pages] + blocks[cut:]
        pages.extend(self.state or ())
        entries, start = [], 0
        for key, count in self.sizes().items():
            entries.append(Entry(key, pages[start : start + count].tolist()))
            start += count
        return entries

    def end(self, num_loaded: int) -> int:
        """Publishes the first entries, lets go of all, and returns the position that they reach."""
        cache, table, size = self._cache, self.table, self._cache.page_size
        is_whole = num_loaded == len(self.sizes())
        end = (
            self.position
            if is_whole
            else min(self.depth + num_loaded, self.position // size) * size
        )
        own = table.pages[:]
        cache.publish(table, end, end)
        for index in range(self.depth, len(table.path)):
            if table.path[index].page == own[index]:
                mark_page(table.path[index], self._chain, index, size)
            table.path[index].is_wanted = True
        if table.tail:
            table.tail.mark = Mark(b"", end)
        if is_whole and self._points:
            if self._windows:
                self._windows.publish(table)
            point = ResumePoint(end, PointKind.PROMPT_END, end, state=self.state)
            point.mark = Mark(self._chain.point(end), end)
            self._points.add(table, point)
        else:
            cache.free_pages += self.state or ()
        if self._windows:
            self._windows.close(table)
        cache.release(table)
        return end if is_whole or not self._points else 0
