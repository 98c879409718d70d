"""Cuts a step's attention into tiles that fill the card, and packs them for one upload.

A span is cut across its tokens to fit a tile, and along its keys to fill the card.
A token that appears in several tiles gets a *part* from each, and its parts are merged.

The packed array, in which every offset counts from the array's start:

    header     for narrow, then wide tiles: how many, and their offset
    tokens     for each token: its position, its first part, its number of parts
    lists      token indices; a tile's tokens are a run of these
    pages      the page tables
    tiles      for each: list offset, tokens, table offset, first key and end key (both at page
               bounds, but for a chunk's end if it is not causal), and which of its tokens' parts
               it is (or WHOLE)
"""

from typing import NamedTuple

import numpy as np

from sapwood.kernels.cuda.shapes import TileShape
from sapwood.kernels.key_spans import find_key_spans
from sapwood.protocol.plan import MAX_GROUPS_PER_CHUNK, Ints, Plan, offsets_of

HEADER_INTS = 4
TOKEN_INTS = 3
TILE_INTS = 6
WHOLE = -1  # a tile that sees all of its tokens' keys, and so writes results rather than parts
# A span this small would leave a wide tile mostly empty. Its narrow ones run at the same time,
# so its keys leave memory once and reach the others from L2.
MAX_NARROW_STRIPS = 2


class TileKind(NamedTuple):
    shape: TileShape
    max_tokens: int  # in one tile
    num_wanted: int  # this many tiles, each run for every KV head, fill the card


class TileLayout(NamedTuple):
    packed: Ints
    num_tiles: list[int]  # narrow, wide
    num_parts: int
    positions: Ints  # a view of `packed`: nothing else depends on a token's place in its page


def lay_out(plan: Plan, num_tokens: int, narrow: TileKind, wide: TileKind | None) -> TileLayout:
    num_real, num_groups = len(plan.token_ids), len(plan.prefix_groups)
    spans, lists, parents = find_key_spans(plan)
    firsts, counts, tables, key_starts, key_ends = spans

    # Across tokens. In a causal chunk's own span, each strip stops at its last token's key.
    is_wide = counts > (MAX_NARROW_STRIPS * narrow.max_tokens if wide else num_real)
    capacities = np.where(is_wide, (wide or narrow).max_tokens, narrow.max_tokens)
    span, index = _enumerate(-(-counts // capacities))
    num_before = index * capacities[span]
    sizes = np.minimum(capacities[span], counts[span] - num_before)
    num_after = (counts[span] - num_before - sizes) * ((span >= num_groups) & plan.causal)
    ends, is_wide = key_ends[span] - num_after, is_wide[span]
    lengths = -(-(ends - key_starts[span]) // plan.page_size)  # in pages

    # Along keys, into nearly equal pieces.
    max_lengths = _max_length(lengths[~is_wide], narrow, plan.page_size)
    if wide:
        if not is_wide.all():
            # Narrow tiles run alongside, and get half of each processor.
            wide = wide._replace(num_wanted=-(-wide.num_wanted // 2))
        max_wide = _max_length(lengths[is_wide], wide, plan.page_size)
        max_lengths = np.where(is_wide, max_wide, max_lengths)
    num_pieces = -(-lengths // max_lengths)
    strip, piece = _enumerate(num_pieces)
    bounds = (np.add.outer((0, 1), piece) * lengths[strip] // num_pieces[strip]) * plan.page_size
    bounds += key_starts[span[strip]]
    if not plan.causal:
        bounds[1] = np.minimum(bounds[1], ends[strip])

    # A span's parts follow those of the groups above it. The extra last entry is "no group".
    parts_before = np.zeros(len(counts), np.int32)
    if num_groups:
        parts_through = [0] * (num_groups + 1)
        group_pieces = num_pieces[index == 0].tolist()
        for group, parent in enumerate(parents[:num_groups].tolist()):
            parts_through[group] = parts_through[parent] + group_pieces[group]
        parts_before = np.array(parts_through)[parents]
    own = span >= num_groups
    parts_through_strip = parts_before[span] + num_pieces
    is_whole = own & (parts_through_strip == 1)
    token_parts = parts_through_strip[own].repeat(sizes[own])

    tokens = np.zeros((num_tokens, TOKEN_INTS), np.int32)
    stored_parts = token_parts * (token_parts > 1)
    tokens[:num_real, 0] = plan.positions
    tokens[:num_real, 1] = offsets_of(stored_parts)
    tokens[:num_real, 2] = token_parts
    lists_at = HEADER_INTS + tokens.size
    pages_at = lists_at + len(lists)
    tiles_at = pages_at + len(plan.pages)
    tiles = np.array(
        [
            (lists_at + firsts[span] + num_before)[strip],
            sizes[strip],
            pages_at + tables[span[strip]],
            *bounds,
            np.where(is_whole[strip], WHOLE, parts_before[span[strip]] + piece),
        ]
    )
    # Longest first, so that the short ones fill in at the end.
    tiles = tiles.T[np.lexsort((bounds[0] - bounds[1], is_wide[strip]))]
    num_wide = int(num_pieces[is_wide].sum())
    num_narrow = len(tiles) - num_wide
    header = num_narrow, tiles_at, num_wide, tiles_at + num_narrow * TILE_INTS
    sections = header, tokens.ravel(), lists, plan.pages, tiles.ravel()
    packed = np.concatenate(sections, dtype=np.int32)
    positions = packed[HEADER_INTS::TOKEN_INTS][:num_real]
    return TileLayout(packed, [num_narrow, num_wide], int(stored_parts.sum()), positions)


def max_parts(num_tokens: int, kinds: list[TileKind]) -> int:
    """A token has a part for each of its spans, and one more for each cut along their keys."""
    num_cut = sum(kind.num_wanted * min(num_tokens, kind.max_tokens) for kind in kinds)
    return (MAX_GROUPS_PER_CHUNK + 1) * num_tokens + num_cut


def max_packed_ints(num_tokens: int, num_pages: int, kinds: list[TileKind]) -> int:
    num_listed = (MAX_GROUPS_PER_CHUNK + 1) * num_tokens
    num_tiles = num_listed + sum(kind.num_wanted for kind in kinds)
    return HEADER_INTS + TOKEN_INTS * num_tokens + num_listed + num_pages + TILE_INTS * num_tiles


def _enumerate(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(i, j) for every j below counts[i]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _max_length(lengths: np.ndarray, kind: TileKind, page_size: int) -> int | np.ndarray:
    """In pages. It cuts fewer than `kind.num_wanted` new tiles."""
    fair_share = -(-int(lengths.sum()) // kind.num_wanted)
    return max(fair_share, kind.shape.min_split_keys // page_size, 1)
