"""Cuts a step's spans of attention into pieces that occupy the threads evenly."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sapwood.kernels.key_spans import find_key_spans
from sapwood.protocol.plan import Ints, Plan

# Enough tokens to repay fetching a block of keys, and few enough that their state stays in cache.
_MAX_READERS = 32
# Cutting finer costs more in merging than it saves in waiting for the last thread.
_MIN_SPAN_POSITIONS = 256
_FAR = 1 << 29  # beyond any position, and twice it fits 32 bits
_BLOCK_KEYS = 256  # `kBlockKeys` of csrc/attention.h


class _KeySpan(NamedTuple):
    tokens: list[int]
    table_offset: int
    begin: int
    end: int


class TileArrays(NamedTuple):
    """The arrays of `Attention` in csrc/level.h."""

    spans: Ints  # [spans, (first reader, readers, table offset, begin, end)]
    readers: Ints  # [readers, (token, the last position that it sees, part)]
    pages: Ints
    first_parts: Ints  # [tokens + 1]


def sight(plan: Plan, window: int | None) -> tuple[int, int]:
    """How many positions a token sees ahead of its own, and in all. Its span may end sooner."""
    behind = min(window or _FAR, _FAR)
    ahead = 0 if plan.causal else behind - 1
    return ahead, behind + ahead


def lay_out(plan: Plan, num_wanted: int, window: int | None = None) -> TileArrays:
    """Cuts long spans further, until there are about `num_wanted` of similar cost."""
    whole = _strips(plan)
    if window is not None:
        whole = _within(window, whole, plan, plan.page_size)
    share = sum(len(span.tokens) * (span.end - span.begin) for span in whole) // num_wanted + 1
    pieces = [piece for span in whole for piece in _cut(span, share, plan.page_size)]
    return _as_arrays(pieces, plan, window)


def lay_out_alike(plan: Plan, window: int | None = None) -> TileArrays:
    """Gives each token one span, whose blocks start at the same positions in any step.

    Keys that a token cannot see add exact zeros, so its result then has the same bits whatever the
    step holds. Nothing is shared between sequences, and no span is cut to occupy more threads.
    """
    spans = _strips(replace(plan, prefix_groups=[]))
    if window is not None:
        spans = _within(window, spans, plan, _BLOCK_KEYS)
    return _as_arrays(spans, plan, window)


def _as_arrays(spans: list[_KeySpan], plan: Plan, window: int | None) -> TileArrays:
    ahead, _ = sight(plan, window)
    tokens = np.array([token for span in spans for token in span.tokens])
    parts = tokens.argsort(kind="stable").argsort()  # so that each token's lie together
    first_readers = accumulate((len(span.tokens) for span in spans), initial=0)
    table = [(at, len(span.tokens), *span[1:]) for span, at in zip(spans, first_readers)]  # noqa: B905
    return TileArrays(
        np.array(table, np.int32),
        np.stack([tokens, plan.positions[tokens] + ahead, parts], axis=1, dtype=np.int32),
        np.ascontiguousarray(plan.pages, np.int32),
        np.concatenate([[0], np.bincount(tokens).cumsum()], dtype=np.int32),
    )


def _strips(plan: Plan) -> list[_KeySpan]:
    """Spans, cut across their tokens. A causal chunk's own each stop at their last token's key."""
    spans, lists, _ = find_key_spans(plan)
    tokens, strips = lists.tolist(), []
    for index, (first, count, table, begin, end) in enumerate(spans.T.tolist()):
        for before in range(0, count, _MAX_READERS):
            through = min(count, before + _MAX_READERS)
            stop = (
                end if index < len(plan.prefix_groups) or not plan.causal else end - count + through
            )
            strips.append(_KeySpan(tokens[first + before : first + through], table, begin, stop))
    return strips


def _within(window: int, spans: list[_KeySpan], plan: Plan, unit: int) -> list[_KeySpan]:
    """Drops each run of `unit` positions that none of a span's readers sees."""
    positions, trimmed = plan.positions.tolist(), []
    for span in spans:
        own = [positions[token] for token in span.tokens]
        first_seen = min(own) - window + 1
        begin, end = (
            max(span.begin, first_seen - first_seen % unit),
            min(span.end, max(own) + window),
        )
        if begin < end:
            trimmed.append(span._replace(begin=begin, end=end))
    return trimmed


def _cut(span: _KeySpan, max_pairs: int, page_size: int) -> list[_KeySpan]:
    length = max(_MIN_SPAN_POSITIONS, max_pairs // len(span.tokens))
    length += -length % page_size
    return [
        _KeySpan(span.tokens, span.table_offset, begin, min(span.end, begin + length))
        for begin in range(span.begin, span.end, length)
    ]
