"""Cuts a step's chunks into the runs of tokens that programs take, and packs them for one upload.

    chunk      |--------------------------------------------|
    segments   |------------------------|-------------------|    each ends at a store, or the end
    blocks     |---------|---------|----|---------|---------|    of a long chunk only
    tiles      |----|----|----|----|----|----|----|----|----|    of the convolution and the norm

The packed array, in which every offset counts from the array's start:

    header     for each of the lists below: how many runs, and their offset
    segments   for each: its first and end tokens, and the state to store there
    pages      of each state. A state is named by its offset, or is NO_STATE.
    runs       for each: first token, end token, the state to start from, and the offsets of its
               first segment and of its last one's end. Then its chunk's index in the plan, the
               state of that chunk's last store, and the length of the draft that follows it.
"""

from typing import NamedTuple

import numpy as np

from sapwood.kernels.interface import StepLimits
from sapwood.protocol.plan import MAX_STORES_PER_CHUNK, NO_STATE, Ints, Plan, offsets_of, ranges

SHORT_CHUNKS, LONG_CHUNKS, BLOCKS, TILES = range(4)
HEADER_INTS = 8
SEGMENT_INTS = 3
RUN_INTS = 8
# The source of a tile that is not its chunk's first, and so finds its history among the inputs.
# A first tile has all of the chunk's segments: one program then reads and writes the history.
EARLIER_TOKENS = -2


class RunSizes(NamedTuple):
    """In tokens."""

    tile: int
    block: int
    max_short: int  # of a chunk


class RunLayout(NamedTuple):
    packed: Ints
    num_runs: list[int]  # in each list


def lay_out_runs(plan: Plan, sizes: RunSizes) -> RunLayout:
    assert plan.states is not None
    pages, sources, stores = plan.states
    starts, counts = plan.token_offsets, plan.counts
    stops, store_ends = starts + counts, starts[stores[:, 0]] + stores[:, 1]

    ends = np.union1d(stops, store_ends)
    # One more segment, which stores nothing, serves every tile that is not a first.
    segments = np.full((len(ends) + 1, SEGMENT_INTS), (0, ends[-1], NO_STATE))
    pages_at = HEADER_INTS + segments.size
    segments[1:-1, 0], segments[:-1, 1] = ends[:-1], ends
    segments[ends.searchsorted(store_ends), 2] = pages_at + stores[:, 2] * pages.shape[1]
    sources = np.where(sources == NO_STATE, NO_STATE, pages_at + sources * pages.shape[1])
    keepers, num_drafted = np.full_like(sources, NO_STATE), np.zeros_like(counts)
    storing, num_final, targets = stores[np.diff(stores[:, 0], append=-1) != 0].T
    keepers[storing] = pages_at + targets * pages.shape[1]
    num_drafted[storing] = counts[storing] - num_final
    bounds = ends.searchsorted((starts, stops), "right")
    extras = np.arange(len(counts)), keepers, num_drafted
    segments_at = HEADER_INTS + SEGMENT_INTS * bounds
    chunks = np.array([starts, stops, sources, *segments_at, *extras]).T

    is_long = (counts > sizes.max_short) & (num_drafted == 0)  # blocks give no token's terms
    spans = np.zeros((len(ends), RUN_INTS), np.int32)
    spans[:, :2] = segments[:-1, :2]
    blocks, _ = _cut(spans[is_long.repeat(bounds[1] - bounds[0])], sizes.block)

    # Longest first, so that the short ones fill in at the end.
    chunks, num_long = chunks[np.lexsort((-counts, ~is_long))], int(is_long.sum())
    tiles, index = _cut(chunks, sizes.tile)
    tiles[index > 0, 2:5] = EARLIER_TOKENS, pages_at - SEGMENT_INTS, pages_at

    lists = chunks[num_long:], chunks[:num_long], blocks, tiles
    num_runs = [*map(len, lists)]
    offsets = pages_at + pages.size + RUN_INTS * offsets_of(np.array(num_runs))
    sections = np.array([num_runs, offsets]).T, segments, pages, *lists
    return RunLayout(np.concatenate(sections, axis=None, dtype=np.int32), num_runs)


def max_tiles(num_tokens: int, max_chunks: int, sizes: RunSizes) -> int:
    num_chunks = min(num_tokens, max_chunks)
    return num_chunks + (num_tokens - num_chunks) // sizes.tile


def max_layout_ints(limits: StepLimits, state_pages: int, sizes: RunSizes) -> int:
    # A chunk has as many states as segments, at most: its source, and one for each store.
    num_segments = (MAX_STORES_PER_CHUNK + 1) * limits.max_chunks + 1
    num_blocks = num_segments + limits.max_tokens // sizes.block
    num_tiles = max_tiles(limits.max_tokens, limits.max_chunks, sizes)
    num_runs = limits.max_chunks + num_blocks + num_tiles
    return HEADER_INTS + (SEGMENT_INTS + state_pages) * num_segments + RUN_INTS * num_runs


def _cut(runs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs of at most that size, and the place of each in the one that it came from."""
    counts = -(-(runs[:, 1] - runs[:, 0]) // size)
    parts, index = runs.repeat(counts, 0), ranges(np.zeros_like(counts), counts)
    parts[:, 0] += index * size
    parts[:, 1] = np.minimum(parts[:, 1], parts[:, 0] + size)
    return parts, index
