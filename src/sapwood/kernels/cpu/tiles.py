"""Cuts a step's spans of attention into pieces that occupy the threads evenly."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sapwood.kernels.key_spans import find_key_spans
from sapwood.protocol.plan import Ints, Plan

# Enough tokens to repay fetching a block of keys, and few enough that their state stays in cache.
# Spans take half as many, unless the heads alone occupy the threads evenly.
MAX_READERS = 192
# Cutting finer costs more in merging than it saves in waiting for the last thread.
_MIN_SPAN_POSITIONS = 256


class _KeySpan(NamedTuple):
    tokens: list[int]
    table_offset: int
    begin: int
    end: int


class TileArrays(NamedTuple):
    """The arrays of `Attention` in csrc/level.h."""

    spans: Ints  # [spans, (first reader, readers, table offset, begin, end)]
    readers: Ints  # [readers, (token, the first and the last position that it sees, part)]
    pages: Ints
    first_parts: Ints  # [tokens + 1]


def lay_out(
    plan: Plan, num_spans: int, window: int | None = None, wanted: Ints | None = None
) -> TileArrays:
    """Cuts long spans further, until there are about `num_spans` of similar cost.

    Tokens that are not `wanted` get none.
    """
    seen = plan.keys_seen(window)
    whole = _strips(plan, *seen, wanted, MAX_READERS // min(num_spans, 2))
    share = sum(len(span.tokens) * (span.end - span.begin) for span in whole) // num_spans + 1
    pieces = [piece for span in whole for piece in _cut(span, share, plan.page_size)]
    return _as_arrays(pieces, plan, *seen)


def lay_out_alike(plan: Plan, window: int | None = None, wanted: Ints | None = None) -> TileArrays:
    """Gives each token one span, whose blocks of keys end at the same positions in any step.

    Keys that a token cannot see add exact zeros, so its result then has the same bits whatever the
    step holds. Nothing is shared between sequences, and no span is cut to occupy more threads.
    """
    seen = plan.keys_seen(window)
    return _as_arrays(
        _strips(replace(plan, prefix_groups=[]), *seen, wanted, MAX_READERS // 2), plan, *seen
    )


def _as_arrays(spans: list[_KeySpan], plan: Plan, firsts: Ints, lasts: Ints) -> TileArrays:
    tokens = np.array([token for span in spans for token in span.tokens], np.int32)
    parts = tokens.argsort(kind="stable").argsort()  # so that each token's lie together
    first_readers = accumulate((len(span.tokens) for span in spans), initial=0)
    table = [(at, len(span.tokens), *span[1:]) for span, at in zip(spans, first_readers)]  # noqa: B905
    return TileArrays(
        np.array(table, np.int32),
        np.stack([tokens, firsts[tokens], lasts[tokens], parts], axis=1, dtype=np.int32),
        np.ascontiguousarray(plan.pages, np.int32),
        np.concatenate([[0], np.bincount(tokens, minlength=len(firsts)).cumsum()], dtype=np.int32),
    )


def _strips(
    plan: Plan, firsts: Ints, lasts: Ints, wanted: Ints | None, max_readers: int
) -> list[_KeySpan]:
    """Spans, cut across their tokens. Each keeps only the pages that its own tokens see."""
    spans, lists, _ = find_key_spans(plan, firsts)
    if wanted is not None:
        kept = np.isin(lists, wanted)
        places = np.concatenate([[0], kept.cumsum()])
        spans[:2] = places[spans[0]], places[spans[0] + spans[1]] - places[spans[0]]
        lists = lists[kept]
    tokens, strips = lists.tolist(), []
    begins, ends = (firsts - firsts % plan.page_size)[lists].tolist(), (lasts[lists] + 1).tolist()
    for first, count, table, begin, end in spans.T.tolist():
        for at in range(first, first + count, max_readers):
            own = slice(at, min(first + count, at + max_readers))
            keys = max(begin, min(begins[own])), min(end, max(ends[own]))
            if keys[0] < keys[1]:
                strips.append(_KeySpan(tokens[own], table, *keys))
    return strips


def _cut(span: _KeySpan, max_pairs: int, page_size: int) -> list[_KeySpan]:
    length = max(_MIN_SPAN_POSITIONS, max_pairs // len(span.tokens))
    length += -length % page_size
    return [
        _KeySpan(span.tokens, span.table_offset, begin, min(span.end, begin + length))
        for begin in range(span.begin, span.end, length)
    ]
