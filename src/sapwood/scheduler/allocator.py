"""Gives a sequence its pages: what the cache has of it, and new ones as it grows."""

from collections.abc import Iterable
from typing import NamedTuple

from sapwood.scheduler.points import PointsByAnchor, ResumePoint
from sapwood.scheduler.radix import Node, RadixCache
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step


class CacheHit(NamedTuple):
    position: int  # at which a waiting sequence would resume
    position_next_step: int  # counting what the step being planned has yet to write
    num_matched: int  # the tokens that the tree has, whether or not they can be resumed
    source: Node | None  # the page to copy, if the position is within one
    point: ResumePoint | None = None


class Allocator:
    """For a model whose layers keep every token, so that any token is a place to resume."""

    def __init__(self, cache: RadixCache) -> None:
        self.cache = cache
        self.points_by_anchor: PointsByAnchor = {}

    def begin_step(self, step: Step) -> None:
        self.cache.step += 1

    def end_step(self) -> None:
        """Nothing more will be taken from the pool for it."""

    def num_reusable(self, sequence: Sequence) -> int:
        """Roughly, since it is asked of every waiting sequence at every step."""
        return self.cache.match(sequence, sequence.max_cached)

    def find(self, sequence: Sequence) -> CacheHit:
        start = self.cache.match(sequence, sequence.max_cached)
        source, now, next_step = self.cache.match_partial(sequence, sequence.max_cached)
        return CacheHit(start + now, start + next_step, start + next_step, source)

    def num_needed(self, sequence: Sequence, hit: CacheHit, max_chunk_tokens: int) -> int:
        """Of the available pages. All of its tokens count, so that it cannot stall halfway."""
        num_held = min(sequence.num_held_pages(), hit.position // self.cache.page_size)
        return self.pages_for(len(sequence.tokens)) - num_held

    def num_spare(self, num_growing: float) -> int:
        """The pages to leave, so that this many sequences can each go on into another."""
        return round(num_growing)

    def admit(self, sequence: Sequence, hit: CacheHit, step: Step, end: int) -> None:
        """For a first chunk that ends at `end`. The pages that it needs are available."""
        self.cache.acquire(sequence, hit.source, self.pages_for(len(sequence.tokens)))
        sequence.capacity = len(sequence.pages) * self.cache.page_size
        if hit.source is not None:
            step.copies.append((hit.source.page, sequence.pages[len(sequence.path)]))

    def grow(self, sequence: Sequence, start: int, end: int, num_spare: int = 0) -> bool:
        """Makes room for a chunk, unless fewer than `num_spare` pages would be left."""
        cache, num_pages = self.cache, self.pages_for(end)
        if max(0, num_pages - len(sequence.pages)) + num_spare > cache.num_available:
            return False
        cache.grow(sequence, num_pages)
        sequence.capacity = len(sequence.pages) * cache.page_size
        return True

    def reach(self, sequence: Sequence, end: int, waiting: Iterable[Sequence]) -> int:
        """Where a running sequence's next chunk should end, if there is room up to `end`."""
        return end

    def publish(
        self, sequence: Sequence, start: int, end: int, waiting: Iterable[Sequence]
    ) -> None:
        """Offers others the chunk that was just planned."""
        self.cache.publish(sequence, start, end, is_in_step=True)

    def release(self, sequence: Sequence) -> None:
        """Gives up every page. Those that hold computed tokens stay cached."""
        num_written = min(sequence.num_computed, len(sequence.tokens))
        self.cache.publish(sequence, num_written, num_written)
        self.cache.release(sequence)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.cache.page_size)
