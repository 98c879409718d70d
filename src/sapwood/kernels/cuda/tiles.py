"""Cuts a step's attention into tiles that fill the card, and packs them for one upload.

A span is cut across its tokens to fit a tile, and along its keys to fill the card.
A token that appears in several tiles gets a *part* from each, and its parts are merged.

The packed array, in which every offset counts from the array's start:

    header     for narrow, then wide tiles: how many, and their offset. Then how many programs
               share the wide ones, if those are dealt out.
    tokens     for each token: the last and the first key that it sees, its first part, its number
               of parts, the part that a tile's number counts from, and any `fused.fresh_tokens`
    lists      token indices; a tile's tokens are a run of these
    pages      the page tables
    tiles      for each: list offset, tokens, table offset, first key and end key (both at page
               bounds), and the number of its tokens' part (or WHOLE)
"""

from typing import NamedTuple

import numpy as np

from sapwood.kernels.cuda import balance
from sapwood.kernels.cuda.shapes.attention import TileShape
from sapwood.kernels.key_spans import find_key_spans
from sapwood.protocol.plan import MAX_GROUPS_PER_CHUNK, Ints, Plan, offsets_of

NUM_TILES, TILES_AT = range(KIND_INTS := 2)
NUM_PROGRAMS, HEADER_INTS = 4, 5
LAST_KEY, FIRST_KEY, FIRST_PART, NUM_PARTS, PART_ZERO, FRESH = range(TOKEN_INTS := 6)
LIST_AT, NUM_LISTED, TABLE_AT, START, END, PART = range(TILE_INTS := 6)
WHOLE = -1  # a tile that sees all of its tokens' keys, and so writes results rather than parts
# A span this small would leave a wide tile mostly empty. Its narrow ones run at the same time,
# so its keys leave memory once and reach the others from L2. Queued ones do not.
MAX_NARROW_STRIPS = 2
_MAX_QUEUED_ROUNDS = 8  # that the pieces of queued strips may take


class TileKind(NamedTuple):
    shape: TileShape
    max_tokens: int  # in one tile; 0 if narrow ones are not to be used
    num_programs: int  # that fill the card
    num_kv: int  # a tile runs once for each

    @property
    def num_wanted(self) -> int:
        """The tiles that fill the card."""
        return max(1, self.num_programs // self.num_kv)

    @property
    def max_strips(self) -> int:
        """Of a span that stays narrow."""
        return 1 if self.shape.is_queued else MAX_NARROW_STRIPS

    @property
    def max_cuts(self) -> int:
        """The most tiles that cutting along keys adds."""
        if self.shape.is_relayed:
            return balance.MAX_CUT_ROUNDS * self.num_programs // self.num_kv
        if self.shape.is_queued:
            return _MAX_QUEUED_ROUNDS * self.num_programs // self.num_kv
        return self.num_wanted


class TileLayout(NamedTuple):
    packed: Ints
    num_tiles: list[int]  # narrow, wide
    num_parts: int
    tokens: Ints  # a view of `packed`. Nothing else depends on a key's place in its page.


def lay_out(
    plan: Plan, seen: tuple[Ints, Ints], num_tokens: int, narrow: TileKind, wide: TileKind | None
) -> TileLayout:
    """`seen` is the first and the last key that each token may see."""
    num_real, num_groups = len(plan.token_ids), len(plan.prefix_groups)
    first_keys, last_keys = seen
    spans, lists, parents = find_key_spans(plan, first_keys)
    firsts, counts, tables, key_starts, key_ends = spans

    # Across tokens. In a chunk's own span, each strip keeps only the pages that its tokens see.
    is_wide = counts > (narrow.max_strips * narrow.max_tokens if wide else num_real)
    capacities = np.where(is_wide, (wide or narrow).max_tokens, narrow.max_tokens)
    span, index = _enumerate(-(-counts // capacities))
    num_before = index * capacities[span]
    sizes = np.minimum(capacities[span], counts[span] - num_before)
    listed, own, is_wide = firsts[span] + num_before, span >= num_groups, is_wide[span]
    first_pages = np.maximum(key_starts[span], first_keys[lists[listed]] * own) // plan.page_size
    ends = np.where(own, last_keys[lists[listed + sizes - 1]] + 1, key_ends[span])
    lengths = -(-ends // plan.page_size) - first_pages

    # Along keys, into nearly equal pieces.
    narrow_lengths, num_programs = lengths[~is_wide], 1
    num_pieces = np.ones_like(lengths)
    if narrow.shape.is_queued:
        num_pieces[~is_wide] = _cut_queued(narrow_lengths, own[~is_wide], narrow, plan.page_size)
    else:
        num_pieces[~is_wide] = _cut_narrow(narrow_lengths, narrow, plan.page_size)
    if wide and len(narrow_lengths) < len(lengths):
        # A group's tokens must all have the same number of parts from it.
        ties = np.where(own, -1 - np.arange(len(span)), span)[is_wide]
        num_pieces[is_wide], num_programs = _cut_wide(
            lengths[is_wide], ties, narrow_lengths, wide, plan.page_size
        )
    strip, piece = _enumerate(num_pieces)
    cuts = np.add.outer((0, 1), piece) * lengths[strip] // num_pieces[strip]
    bounds = (first_pages[strip] + cuts) * plan.page_size

    # A span's parts follow those of the groups above it. The extra last entry is "no group".
    parts_before, num_missed = np.zeros(len(counts), np.int32), np.zeros_like(plan.counts)
    if num_groups:
        parts_through = [0] * (num_groups + 1)
        group_pieces = num_pieces[index == 0].tolist()
        for group, parent in enumerate(parents[:num_groups].tolist()):
            parts_through[group] = parts_through[parent] + group_pieces[group]
        parts_before = np.array(parts_through)[parents]
        if parts_before[:num_groups].any():  # a window may keep a member out of the groups above
            for group in reversed(range(num_groups)):
                num_missed[plan.prefix_groups[group].members] = parts_before[group]
    missed = num_missed[span[own] - num_groups]
    own_parts = (parts_before[span] + num_pieces)[own] - missed
    is_whole = own.copy()
    is_whole[own] = own_parts == 1
    token_parts = own_parts.repeat(sizes[own])

    tokens = np.zeros((num_tokens, TOKEN_INTS), np.int32)
    stored_parts = token_parts * (token_parts > 1)
    first_parts = offsets_of(stored_parts)
    part_zeros = first_parts - missed.repeat(sizes[own])
    tokens[:num_real].T[:FRESH] = last_keys, first_keys, first_parts, token_parts, part_zeros
    lists_at = HEADER_INTS + tokens.size
    pages_at = lists_at + len(lists)
    tiles_at = pages_at + len(plan.pages)
    tiles = np.array(
        [
            lists_at + listed[strip],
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
    header = num_narrow, tiles_at, num_wide, tiles_at + num_narrow * TILE_INTS, num_programs
    sections = header, tokens.ravel(), lists, plan.pages, tiles.ravel()
    packed = np.concatenate(sections, dtype=np.int32)
    real = packed[HEADER_INTS:lists_at].reshape(tokens.shape)[:num_real]
    return TileLayout(packed, [num_narrow, num_wide], int(stored_parts.sum()), real)


def max_parts(num_tokens: int, kinds: list[TileKind]) -> int:
    """A token has a part for each of its spans, and one more for each cut along their keys."""
    num_cut = sum(kind.max_cuts * min(num_tokens, kind.max_tokens) for kind in kinds)
    return (MAX_GROUPS_PER_CHUNK + 1) * num_tokens + num_cut


def max_packed_ints(num_tokens: int, num_pages: int, kinds: list[TileKind]) -> int:
    num_listed = (MAX_GROUPS_PER_CHUNK + 1) * num_tokens
    num_tiles = num_listed + sum(kind.max_cuts for kind in kinds)
    return HEADER_INTS + TOKEN_INTS * num_tokens + num_listed + num_pages + TILE_INTS * num_tiles


def _enumerate(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(i, j) for every j below counts[i]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _cut_narrow(lengths: np.ndarray, kind: TileKind, page_size: int) -> np.ndarray:
    """Each strip's number of pieces. A few tiles beyond those that fill the card would run last,
    and too few to keep memory busy, so pieces grow by up to a third if that makes them fit.
    """
    limit = _max_length(lengths, kind, page_size)
    pieces: np.ndarray = -(-lengths // limit)
    if len(lengths) < kind.num_wanted < pieces.sum():
        for ninths in 10, 11, 12:
            fewer: np.ndarray = -(-lengths // -(-limit * ninths // 9))
            if fewer.sum() <= kind.num_wanted:
                return fewer
    return pieces


def _cut_queued(
    lengths: np.ndarray, are_own: np.ndarray, kind: TileKind, page_size: int
) -> np.ndarray:
    """Each strip's number of pieces. They shrink as the queue does, so that all end together."""
    order, per_round = np.argsort(lengths, kind="stable"), kind.num_programs / kind.num_kv
    left, fair_share = np.empty(len(lengths)), int(lengths.sum()) / per_round
    left[order] = lengths[order].cumsum() / per_round  # for each program, when its turn comes
    left[~are_own] = fair_share  # a group's strips must be cut alike
    least = min(kind.shape.min_split_keys // page_size, max(2, fair_share))
    limits = np.maximum(left / 2, max(least, fair_share / _MAX_QUEUED_ROUNDS))
    pieces: np.ndarray = np.maximum(lengths > 0, lengths // limits)
    return pieces


def _cut_wide(
    lengths: np.ndarray,
    ties: np.ndarray,
    narrow_lengths: np.ndarray,
    kind: TileKind,
    page_size: int,
) -> tuple[np.ndarray, int]:
    """Each strip's number of pieces, and the programs that take them beside the narrow tiles."""
    if not kind.shape.is_relayed:
        if narrow_lengths.any():  # which get half of each processor
            kind = kind._replace(num_programs=-(-kind.num_wanted // 2) * kind.num_kv)
        return -(-lengths // _max_length(lengths, kind, page_size)), kind.num_programs
    num_programs = balance.num_programs(kind.num_programs, lengths, narrow_lengths)
    least = kind.shape.min_split_keys // page_size
    pieces = balance.num_pieces(lengths, ties, num_programs, kind.num_kv, least)
    return pieces * (lengths > 0), num_programs


def _max_length(lengths: np.ndarray, kind: TileKind, page_size: int) -> int:
    """In pages. It cuts fewer than `kind.num_wanted` new tiles."""
    total = int(lengths.sum())
    fair_share = -(-total // kind.num_wanted)
    if 2 * total > kind.num_wanted:  # so many parts of one page would cost more than they save
        fair_share = max(2, fair_share)
    return max(fair_share, kind.shape.min_split_keys // page_size, 1)
