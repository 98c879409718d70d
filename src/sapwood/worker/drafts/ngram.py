"""Drafts what followed the same tokens before: in the sequence itself, or in the radix tree."""

from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.sequence import Sequence
from sapwood.worker.drafts.drafter import DrafterKind

MIN_MATCH = 2
MAX_MATCH = 32  # a longer one says little more
MAX_CANDIDATES = 64  # the latest places that end in the same `MIN_MATCH` tokens
# After m tokens that repeat, the odds against the next one doing so are about this many to m.
_BREAKS = 3


class Match(NamedTuple):
    length: int  # of what repeats
    following: list[int]


class NgramDrafter:
    kind: DrafterKind = "search"
    token_cost = 0.0

    def __init__(self, cache: RadixCache) -> None:
        self._cache = cache

    def doubts(self, sequence: Sequence, max_tokens: int) -> list[float]:
        length, following = self._find(sequence, max_tokens)
        return [_BREAKS / (length + index) for index in range(len(following))]

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {each: self._find(each, length).following for each, length in lengths.items()}

    def _find(self, sequence: Sequence, max_tokens: int) -> Match:
        matches = self._in_tree(sequence, max_tokens), _in_itself(sequence, max_tokens)
        length, following = max(matches, key=lambda match: match.length)
        # A negative id stands for an image, which is never sampled.
        return Match(length, list(takewhile((-1).__lt__, following)))

    def _in_tree(self, sequence: Sequence, max_tokens: int) -> Match:
        if not (following := self._cache.following(sequence, max_tokens)):
            return Match(0, [])
        # That the prompts agree says nothing of how two random samples will.
        is_random = sequence.request.sampling.temperature > 0
        length = len(sequence.tokens) - is_random * sequence.prompt_len
        return Match(min(max(length, 1), MAX_MATCH), following)


def _in_itself(sequence: Sequence, max_tokens: int) -> Match:
    """The longest earlier run that ends as the sequence does; of equals, the latest."""
    raw, size = sequence.tokens.tobytes(), sequence.tokens.itemsize
    if raw[-size * MIN_MATCH :] not in raw[:-size]:  # the usual case, which needs no arrays
        return Match(0, [])
    tokens = np.frombuffer(sequence.tokens, np.int32)
    ends = np.flatnonzero(tokens[MIN_MATCH - 1 : -1] == tokens[-1]) + MIN_MATCH - 1
    for back in range(1, min(MIN_MATCH, len(tokens))):
        ends = ends[tokens[ends - back] == tokens[-1 - back]]
    if not len(ends):
        return Match(0, [])
    ends = ends[::-1][:MAX_CANDIDATES]
    suffix = tokens[::-1][:MAX_MATCH]
    places = ends[:, None] - np.arange(len(suffix))
    lengths = np.logical_and.accumulate((tokens[places] == suffix) & (places >= 0), 1).sum(1)
    best = lengths.argmax()
    start = ends[best] + 1
    # A run that overlaps the end is a cycle, and goes round again.
    following = np.resize(tokens[start : start + max_tokens], max_tokens)
    return Match(int(lengths[best]), following.tolist())
