"""Cuts a step's attention into spans: a run of positions, and the tokens that read it together."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sapwood.protocol.plan import Group, Ints, Plan

# Enough tokens to repay fetching a block of keys, and few enough that their state stays in cache.
_MAX_READERS = 32
# Cutting finer costs more in merging than it saves in waiting for the last thread.
_MIN_SPAN_POSITIONS = 256
_BLOCK_KEYS = 256  # `kBlockKeys` of csrc/attention.h


class _Span(NamedTuple):
    tokens: list[int]
    table_offset: int
    begin: int
    end: int


class Layout(NamedTuple):
    """The arrays of `Attention` in csrc/level.h."""

    spans: Ints  # [spans, (first reader, readers, table offset, begin, end)]
    readers: Ints  # [readers, (token, position, part)]
    pages: Ints
    first_parts: Ints  # [tokens + 1]


def lay_out(plan: Plan, num_wanted: int, window: int | None = None) -> Layout:
    """Cuts long spans further, until there are about `num_wanted` of similar cost."""
    whole = _find_spans(plan, plan.groups)
    if window is not None:
        whole = _within(window, whole, plan, plan.page_size)
    share = sum(len(span.tokens) * (span.end - span.begin) for span in whole) // num_wanted + 1
    return _as_arrays(
        [piece for span in whole for piece in _cut(span, share, plan.page_size)], plan
    )


def lay_out_alike(plan: Plan, window: int | None = None) -> Layout:
    """Gives each token one span, whose blocks start at the same positions in any step.

    Keys that a token cannot see add exact zeros, so its result then has the same bits whatever the
    step holds. Nothing is shared between sequences, and no span is cut to occupy more threads.
    """
    spans = _find_spans(plan, [])
    return _as_arrays(spans if window is None else _within(window, spans, plan, _BLOCK_KEYS), plan)


def _as_arrays(spans: list[_Span], plan: Plan) -> Layout:
    tokens = np.array([token for span in spans for token in span.tokens])
    parts = tokens.argsort(kind="stable").argsort()  # so that each token's lie together
    first_readers = accumulate((len(span.tokens) for span in spans), initial=0)
    table = [(at, len(span.tokens), *span[1:]) for span, at in zip(spans, first_readers)]  # noqa: B905
    return Layout(
        np.array(table, np.int32),
        np.stack([tokens, plan.positions[tokens], parts], axis=1, dtype=np.int32),
        np.ascontiguousarray(plan.pages, np.int32),
        np.concatenate([[0], np.bincount(tokens).cumsum()], dtype=np.int32),
    )


def _find_spans(plan: Plan, groups: Sequence[Group]) -> list[_Span]:
    tables, starts = plan.table_offsets.tolist(), plan.starts.tolist()
    columns = plan.token_offsets.tolist(), plan.counts.tolist()
    tokens = [list(range(first, first + count)) for first, count in zip(*columns, strict=True)]
    spans, covered = [], [0] * len(starts)
    for members, first_page, end_page in groups:
        begin, end = first_page * plan.page_size, end_page * plan.page_size
        readers = [token for chunk in members for token in tokens[chunk]]
        for first in range(0, len(readers), _MAX_READERS):
            strip = readers[first : first + _MAX_READERS]
            spans.append(_Span(strip, tables[members[0]], begin, end))
        for chunk in members:
            covered[chunk] = end
    for readers, table, begin, start in zip(tokens, tables, covered, starts, strict=True):
        for first in range(0, len(readers), _MAX_READERS):
            strip = readers[first : first + _MAX_READERS]
            spans.append(_Span(strip, table, begin, start + first + len(strip)))
    return spans


def _within(window: int, spans: list[_Span], plan: Plan, unit: int) -> list[_Span]:
    """Drops each run of `unit` positions that none of a span's readers sees."""
    positions, trimmed = plan.positions.tolist(), []
    for span in spans:
        first_seen = min(positions[token] for token in span.tokens) - window + 1
        begin = max(span.begin, first_seen - first_seen % unit)
        if begin < span.end:
            trimmed.append(span._replace(begin=begin))
    return trimmed


def _cut(span: _Span, max_pairs: int, page_size: int) -> list[_Span]:
    length = max(_MIN_SPAN_POSITIONS, max_pairs // len(span.tokens))
    length += -length % page_size
    return [
        _Span(span.tokens, span.table_offset, begin, min(span.end, begin + length))
        for begin in range(span.begin, span.end, length)
    ]
