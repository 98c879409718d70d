"""Decides how many tokens to draft for each sequence: as many as should raise the step's yield.

It reads no clock, so the same traffic gets the same steps.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from sapwood.scheduler.draft import Draft
from sapwood.scheduler.sequence import Sequence
from sapwood.worker.drafts.drafter import Drafter

MAX_DRAFTED_PER_STEP = 128
_PRIOR_MISSES = 0.3  # how much of a record the drafter's own word is worth
_MEMORY = 0.99  # of a sequence's record, for each look, so that one that stopped tries again
_MAX_LOOKING = 0.01  # the share of steps' time for which looks may go on finding nothing


class Costs(NamedTuple):
    """In units of a step of no tokens, which only reads the weights."""

    token: float  # each token of a step
    drafting: float  # any step with drafts: mostly the overlap that it gives up
    look: float = 0.0  # the host's search for one sequence's draft


@dataclass(slots=True)
class _AcceptanceStats:
    """How a sequence's drafts have fared, against what the drafter expected."""

    num_misses: float = 0.0
    num_expected: float = 0.0  # misses, beside so many accepted tokens
    doubts: tuple[float, ...] = ()  # of the latest draft

    @property
    def surprise(self) -> float:
        return (self.num_misses + _PRIOR_MISSES) / (self.num_expected + _PRIOR_MISSES)


class Speculator:
    def __init__(self, drafter: Drafter, costs: Costs, max_tokens: int) -> None:
        self.drafter = drafter
        self._costs = costs
        self._max_tokens = max_tokens
        self._records: dict[int, _AcceptanceStats] = {}  # by request id
        self._num_looks = 0
        self._num_vain_looks = 0  # since the last step without overlap
        self._steps_to_look = 0

    def is_promising(self, running: Collection[Sequence]) -> bool:
        """Whether to wait for the step in flight, and draft. One sequence speaks for all, in turn,
        and looks that find nothing grow rare: a small model's step waits for the host."""
        self._steps_to_look -= 1
        if self._steps_to_look > 0 or not self._has_room(running):
            return False
        self._num_looks += 1
        sequence = list(running)[self._num_looks % len(running)]
        if self._choose([sequence], MAX_DRAFTED_PER_STEP, len(running)):
            return True
        self._num_vain_looks += 1
        self._steps_to_look = min(self._num_vain_looks, round(self._costs.look / _MAX_LOOKING))
        return False

    def draft(self, running: Collection[Sequence], token_budget: int) -> dict[Sequence, list[int]]:
        """No step may be in flight."""
        if not self._has_room(running):
            return {}
        room = min(MAX_DRAFTED_PER_STEP, token_budget - self._load(running))
        self._num_vain_looks = self._steps_to_look = 0
        return self.drafter.draft(self._choose(running, room))

    def learn(self, draft: Draft) -> None:
        record = self._records[draft.sequence.request.id]
        record.num_misses += draft.num_accepted < len(draft.token_ids)
        record.num_expected += sum(record.doubts[: draft.num_accepted])

    def forget(self, request_id: int) -> None:
        self._records.pop(request_id, None)

    def _has_room(self, running: Collection[Sequence]) -> bool:
        """A step that is bound by arithmetic has nothing to gain."""
        max_load = 1 / self._costs.token
        return 0 < len(running) <= max_load / 2 and self._load(running) <= max_load

    @staticmethod
    def _load(running: Collection[Sequence]) -> int:
        return sum(max(1, len(each.tokens) - each.num_computed) for each in running)

    def _choose(
        self, sequences: Collection[Sequence], room: int, num_alike: int = 1
    ) -> dict[Sequence, int]:
        """Takes the likeliest tokens first, and stops where tokens per unit of time peak.

        Each of the sequences stands for `num_alike`.
        """
        offers = [(chance, each) for each in sequences for chance in self._chances(each)]
        offers.sort(key=lambda offer: -offer[0])
        token_cost = num_alike * self._costs.token
        num_tokens, time = float(len(sequences)), 1 + len(sequences) * token_cost
        best_yield = num_tokens / time
        time += self._costs.drafting + num_alike * len(sequences) * self._costs.look
        lengths: dict[Sequence, int] = {}
        best: dict[Sequence, int] = {}
        longest = 0
        for chance, sequence in offers[: max(0, room)]:
            length = lengths[sequence] = lengths.get(sequence, 0) + 1
            num_tokens += chance
            # A draft model's step makes a token for every sequence at once.
            time += token_cost + self.drafter.token_cost * (length > longest)
            longest = max(longest, length)
            if num_tokens / time > best_yield:
                best_yield, best = num_tokens / time, lengths.copy()
        return best

    def _chances(self, sequence: Sequence) -> list[float]:
        """That each token of the longest draft is accepted. They descend."""
        max_tokens = min(self._max_tokens, sequence.max_len - len(sequence.tokens) - 1)
        if max_tokens <= 0:
            return []
        record = self._records.setdefault(sequence.request.id, _AcceptanceStats())
        record.num_misses *= _MEMORY
        record.num_expected *= _MEMORY
        record.doubts = tuple(self.drafter.doubts(sequence, max_tokens))
        surprise = record.surprise
        return list(accumulate((1 / (1 + surprise * doubt) for doubt in record.doubts), mul))
