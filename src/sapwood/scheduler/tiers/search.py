"""Finds how far the lower tiers would take a sequence. It may run on any thread."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from sapwood.protocol.plan import CacheShape
from sapwood.protocol.transfers import Tier
from sapwood.scheduler.tiers.keys import KeyChain, block_key, sign_key

Locate = Callable[[list[bytes]], list[Tier | None]]  # the nearest tier that has each

_FIRST_PROBE_PAGES = 4  # most searches find nothing, and so should hash and ask little
_MAX_SIGNS = 4


class Found(NamedTuple):
    position: int  # at which the sequence could resume
    tiers: dict[bytes, Tier]  # of the entries that this needs


def search(
    chain: KeyChain, shape: CacheShape, depth: int, past: int, limit: int, locate: Locate
) -> Found:
    """For a position above `past` and up to `limit`. The pool has the first `depth` pages."""
    size, tiers = shape.page_size, dict[bytes, Tier]()

    def count_present(keys: list[bytes]) -> int:
        for index, tier in enumerate(locate(keys)):
            if tier is None:
                return index
            tiers[keys[index]] = tier
        return len(keys)

    def deepest_first(keys: dict[int, bytes]) -> list[int]:
        located = zip(keys, locate(list(keys.values())), strict=True)
        return sorted((place for place, tier in located if tier is not None), reverse=True)

    count = _FIRST_PROBE_PAGES
    while wanted := range(depth, min(depth + count, limit // size)):
        depth += count_present([chain.page(index) for index in wanted])
        if depth < wanted.stop:
            break
        count *= 8
    if not (shape.window_pages or shape.state_pages):
        return Found(depth * size, tiers)
    signs = {at: sign_key(chain.page(at - 1)) for at in range(max(1, past // size), depth + 1)}
    for at in islice(deepest_first(signs), _MAX_SIGNS):
        positions = range(max(at * size, past + 1), min((at + 1) * size, limit + 1))
        for position in deepest_first({each: chain.point(each) for each in positions}):
            if count_present(keys := point_keys(chain, shape, position)) == len(keys):
                return Found(position, tiers)
    return Found(0, {})


def point_keys(chain: KeyChain, shape: CacheShape, position: int) -> list[bytes]:
    """Those of the full blocks that the token there sees, and then the point's own."""
    blocks = full_blocks_behind(shape, position)
    return [*(block_key(chain.page(index)) for index in blocks), chain.point(position)]


def full_blocks_behind(shape: CacheShape, position: int) -> range:
    first = max(0, position - shape.window + 1) // shape.page_size
    return range(first, position // shape.page_size) if shape.window_pages else range(0)
