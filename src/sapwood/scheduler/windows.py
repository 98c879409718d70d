"""The window layers' keys and values: taken a chunk at a time, and let go behind the window.

A *block* holds what those layers keep of one page's tokens. It hangs on that page's node, where
others find it, and stays there after its last holder has moved on, until its pages are wanted.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from sapwood.protocol.plan import PrefixGroup, WindowTables, offsets_of
from sapwood.scheduler.prefix_groups import within_windows
from sapwood.scheduler.radix import BlockTable, Node, RadixCache

# Of a block that no resume point claims: see `Leftovers`.
_SPARE_HASTE = 256


@dataclass(eq=False, slots=True)
class WindowBlock:
    pages: array[int]
    node: Node | None = None
    num_holders: int = 1  # running sequences
    num_claims: int = 0  # resume points


@dataclass(slots=True)
class HeldBlocks:
    """A sequence's entries from `first` on. Those before `num_published` are its path's own."""

    first: int
    num_published: int
    blocks: deque[WindowBlock] = field(default_factory=deque)
    pages: array[int] = field(default_factory=partial(array, "i"))  # of `blocks`, end to end

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def append(self, block: WindowBlock) -> None:
        self.blocks.append(block)
        self.pages += block.pages


class WindowBlocks:
    def __init__(self, cache: RadixCache) -> None:
        self.by_node: dict[Node, WindowBlock] = {}
        self.held: dict[BlockTable, HeldBlocks] = {}
        self._cache = cache
        self._size, self._window, self._width, _ = cache.shape
        cache.on_unlink.append(self._detach)

    def first_entry(self, position: int) -> int:
        """That the token at this position sees."""
        return max(0, position - self._window + 1) // self._size

    def lowest_entry(self, path: list[Node], depth: int) -> int:
        """How far back from `depth` the path has blocks, as far as a token there would see."""
        first = self.first_entry(depth * self._size)
        while depth > first and path[depth - 1] in self.by_node:
            depth -= 1
        return depth

    def behind(self, table: BlockTable, position: int) -> list[WindowBlock]:
        """The full blocks of its path that the token at this position sees."""
        nodes = table.path[self.first_entry(position) : position // self._size]
        return [self.by_node[node] for node in nodes]

    def open(self, table: BlockTable, position: int) -> None:
        """Holds what it needs of its path to go on from this position."""
        held = self.held[table] = HeldBlocks(self.first_entry(position), position // self._size)
        for block in self.behind(table, position):
            held.append(self.hold(block))

    def num_missing(self, table: BlockTable, num_entries: int) -> int:
        """In pages."""
        return max(0, num_entries - self.held[table].end) * self._width

    def grow(self, table: BlockTable, num_entries: int) -> None:
        held = self.held[table]
        for _ in range(held.end, num_entries):
            held.append(WindowBlock(self._cache.take(self._width)))

    def advance(self, table: BlockTable, position: int) -> None:
        """Lets go of what no token from this position on sees."""
        held = self.held[table]
        count = self.first_entry(position) - held.first
        for _ in range(count):
            self.let_go(held.blocks.popleft())
        del held.pages[: count * self._width]
        held.first += count

    def publish(self, table: BlockTable) -> None:
        """Follows `RadixCache.publish`. Sequences that share a page then share its block."""
        held = self.held[table]
        for entry in range(max(held.first, held.num_published), len(table.path)):
            node, index = table.path[entry], entry - held.first
            own = held.blocks[index]
            if (twin := self.by_node.setdefault(node, own)) is own:
                own.node = node
                continue
            held.blocks[index] = self.hold(twin)
            held.pages[index * self._width : (index + 1) * self._width] = twin.pages
            self.let_go(own)
        held.num_published = len(table.path)
        if table.tail:
            block = self.by_node[table.tail] = held.blocks[len(table.path) - held.first]
            block.node = table.tail

    def close(self, table: BlockTable) -> None:
        for block in self.held.pop(table).blocks:
            self.let_go(block)

    def claim(self, table: BlockTable, position: int) -> list[WindowBlock]:
        """What the token at this position sees before itself. They last until `unclaim`."""
        held, entries = self.held[table], -(-position // self._size)
        blocks = [held.blocks[i - held.first] for i in range(self.first_entry(position), entries)]
        for block in blocks:
            block.num_claims += 1
        return blocks

    def unclaim(self, blocks: list[WindowBlock]) -> None:
        for block in blocks:
            block.num_claims -= 1
            if not (block.num_claims or block.num_holders):
                self._free(block)

    def hold(self, block: WindowBlock) -> WindowBlock:
        if not block.num_holders:
            self._cache.leftovers.discard(block)
            self._cache.leftovers.num_pages -= self._width
        block.num_holders += 1
        return block

    def let_go(self, block: WindowBlock) -> None:
        block.num_holders -= 1
        if block.num_holders:
            return
        self._cache.leftovers.num_pages += self._width
        if block.num_claims:
            return
        if block.node:
            self._cache.leftovers.add(block, _SPARE_HASTE, partial(self._free, block))
        else:
            self._free(block)

    def tables(
        self, sequences: Iterable[BlockTable], starts: list[int], groups: list[PrefixGroup]
    ) -> WindowTables:
        """`groups` are those of the layers that keep every token."""
        held = [self.held[each] for each in sequences]
        firsts = [each.first for each in held]
        lengths = np.array([len(each.pages) for each in held], np.int32)
        pages = np.frombuffer(bytearray().join([each.pages for each in held]), np.int32)
        offsets = offsets_of(lengths) - np.array(firsts, np.int32) * self._width
        if groups:
            seen = np.maximum(0, np.array(starts) - self._window + 1) // self._size
            groups = within_windows(groups, seen.tolist(), self._size)
        return WindowTables(pages, offsets, self._width, groups)

    def _detach(self, node: Node) -> None:
        if block := self.by_node.pop(node, None):
            block.node = None
            if not (block.num_claims or block.num_holders):
                self._free(block)

    def _free(self, block: WindowBlock) -> None:
        if block.node:
            del self.by_node[block.node]
        self._cache.leftovers.discard(block)
        self._cache.leftovers.num_pages -= self._width
        self._cache.free_pages += block.pages
