"""Decides who drafts for each sequence, and how many tokens: as many as raise the step's yield.

It reads no clock, so the same traffic gets the same steps.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sapwood.protocol.plan import MAX_DRAFTS_PER_STEP
from sapwood.scheduler.draft import Draft
from sapwood.scheduler.sequence import Sequence
from sapwood.worker.drafts.drafter import Drafter

MAX_DRAFTING_TOKENS = 256  # of a step that has drafts, but for prompts that begin in it
_MAX_GAP = 16  # of a chunk that ends with a draft
_PRIOR_MISSES = 0.3  # how much of a record the word of others is worth
_MEMORY = 0.99  # of a record, for each step, so that a drafter that was stopped tries again
_PATIENCE = 4  # the steps for which whatever has had drafts is still looked at, without its turn


class Costs(NamedTuple):
    """In units of reading the weights that one token needs."""

    token: float  # each token of a step
    drafting: float  # any step with drafts
    host: float = 0.0  # the host's part of such a step, which overlap hides behind the device's
    host_draft: float = 0.0  # more of that, for each draft
    host_token: float = 0.0  # and for each accepted token of one that waits
    looks: float = math.inf  # not a cost: how many sequences the host can search in each step
    reads: Callable[[int], float] = lambda _: 1.0  # the weights that so many tokens need
    overlaps: bool = False  # whether the first few tokens are multiplied while those are read

    def step(self, num_tokens: float) -> float:
        times = self.reads(round(num_tokens)), num_tokens * self.token
        return math.hypot(*times) if self.overlaps else sum(times)


@dataclass(slots=True)
class _AcceptanceStats:
    """How a drafter has fared, against what it expected."""

    num_misses: float = 0.0
    num_expected: float = 0.0  # misses, beside so many accepted tokens
    step: int = 0  # at which those were last faded

    def surprise(self, step: int, prior: float = 1.0) -> float:
        kept, self.step = _MEMORY ** (step - self.step), step
        self.num_misses *= kept
        self.num_expected *= kept
        return (self.num_misses + _PRIOR_MISSES * prior) / (self.num_expected + _PRIOR_MISSES)


class DraftOffer(NamedTuple):
    """The longest draft that a drafter could make for a sequence."""

    sequence: Sequence
    drafter: Drafter
    doubts: list[float]
    chances: list[float]  # that each token is accepted. They descend.
    waits: bool  # whether its step would give up its overlap


Orders = list[tuple[DraftOffer, int]]  # with the length to draft


class Speculator:
    def __init__(self, drafters: list[Drafter], costs: Costs, max_tokens: int) -> None:
        self.drafters = drafters
        self._costs = costs
        self._max_tokens = max_tokens
        self._overall = {each: _AcceptanceStats() for each in drafters}
        self._records: dict[Drafter, dict[int, _AcceptanceStats]] = {each: {} for each in drafters}
        self._offers: WeakKeyDictionary[Draft, DraftOffer] = WeakKeyDictionary()
        self._step = 0
        self._drafted_at = -_PATIENCE
        self._found_at: dict[int, int] = {}  # by request id, the step of a search's latest draft
        self._spare_looks = 1.0
        self._num_looks = 0
        # Tokens, by the kind of drafter. Those after a draft's first miss are not tried.
        self.num_tried: Counter[str] = Counter()
        self.num_accepted: Counter[str] = Counter()

    def choose(self, running: Collection[Sequence], token_budget: int) -> Orders:
        """While nothing is drafted, only a few sequences are looked at, in turn, and speak for all:
        a small model's step waits for the host."""
        self._step += 1
        if not 0 < len(running) <= min(MAX_DRAFTS_PER_STEP, 1 / self._costs.token):
            return []
        turn = self._take_turns(running)
        is_cold = self._step - self._drafted_at > _PATIENCE
        if (is_cold and not turn) or (load := _load(running)) * self._costs.token > 1:
            return []  # a step that is bound by arithmetic has nothing to gain
        room, num_running = min(MAX_DRAFTING_TOKENS, token_budget) - load, len(running)
        if is_cold and len(turn) < num_running:
            offers = self._best_offers(turn, turn, num_running)
            if not self._take(offers, room, num_running, num_running / len(turn))[1]:
                return []
        offers = self._best_offers(running, turn, num_running)
        choices = [self._take(offers, room, num_running)]
        if 0 < len(free := [each for each in offers if not each.waits]) < len(offers):
            choices.append(self._take(free, room, num_running))
        return max(choices, key=lambda choice: choice[0])[1]

    def needs_latest(self, orders: Orders) -> bool:
        """Whether the step in flight must be committed before `draft`."""
        return any(offer.drafter.kind == "model" for offer, _ in orders)

    def draft(self, orders: Orders) -> dict[Sequence, Draft]:
        drafts = {}
        for drafter in self.drafters:
            own = {
                offer.sequence: (offer, length)
                for offer, length in orders
                if offer.drafter is drafter and offer.sequence.row >= 0
            }
            leads = {each: _lead(drafter, each) for each in own}
            made = drafter.draft({each: leads[each] + own[each][1] for each in own}) if own else {}
            for sequence, guesses in made.items():
                (offer, length), lead = own[sequence], leads[sequence]
                if guesses is not None:  # the first in flight is never part of a draft
                    length, guesses = len(guesses) - lead, guesses[bool(lead) :]
                if (length := min(length, sequence.room_to_draft)) > 0:
                    drafts[sequence] = draft = Draft(sequence, length, guesses)
                    self._offers[draft], self._drafted_at = offer, self._step
                    if drafter.kind == "search":
                        self._found_at[sequence.request.id] = self._step
        return drafts

    def learn(self, drafts: Iterable[Draft]) -> None:
        """From those that have been verified."""
        for draft in drafts:
            sequence, drafter, doubts, *_ = self._offers.pop(draft)
            self.num_tried[drafter.kind] += min(draft.num_accepted + 1, draft.length)
            self.num_accepted[drafter.kind] += draft.num_accepted
            own = self._records[drafter].get(sequence.request.id)
            for record in filter(None, (own, self._overall[drafter])):
                record.num_misses += draft.num_accepted < draft.length
                record.num_expected += sum(doubts[: draft.num_accepted])

    def forget(self, request_id: int) -> None:
        self._found_at.pop(request_id, None)
        for records in self._records.values():
            records.pop(request_id, None)

    def _take_turns(self, running: Collection[Sequence]) -> Collection[Sequence]:
        """Those that the host has time to search in this step."""
        self._spare_looks = min(self._spare_looks + self._costs.looks, len(running))
        if not (count := int(self._spare_looks)):
            return ()
        self._spare_looks -= count
        self._num_looks += count
        every = list(running)
        return dict.fromkeys(every[(self._num_looks - 1 - i) % len(every)] for i in range(count))

    def _best_offers(
        self, sequences: Collection[Sequence], turn: Container[Sequence], num_running: int
    ) -> list[DraftOffer]:
        """For each, that of the drafter who should gain it the most tokens."""
        # A head or a model that fails others will fail this one. A search goes by each text.
        priors = {
            drafter: 1.0 if drafter.kind == "search" else record.surprise(self._step)
            for drafter, record in self._overall.items()
        }
        widening = self._costs.step(2 * num_running) - self._costs.step(num_running)
        recently, best = self._step - _PATIENCE, []
        for sequence in sequences:
            found_at = self._found_at.get(sequence.request.id, -math.inf)
            is_searched = sequence in turn or found_at >= recently
            offers = [
                offer
                for drafter, prior in priors.items()
                if (is_searched or drafter.kind != "search")
                and (offer := self._offer(sequence, drafter, prior))
            ]
            if len(offers) > 1:
                offers.sort(
                    key=lambda each: -_gain(each.chances, each.drafter.token_cost + widening)
                )
            best += offers[:1]
        return best

    def _offer(self, sequence: Sequence, drafter: Drafter, prior: float) -> DraftOffer | None:
        max_tokens = min(self._max_tokens, sequence.room_to_draft)
        if max_tokens <= 0 or len(sequence.tokens) - sequence.num_computed > _MAX_GAP:
            return None
        lead = _lead(drafter, sequence) if drafter.kind == "search" else 0
        doubts = drafter.doubts(sequence, lead + max_tokens)
        if len(doubts) <= lead:
            return None
        if lead:  # the first holds only if all in flight do
            doubts = [math.prod(1 + each for each in doubts[: lead + 1]) - 1, *doubts[lead + 1 :]]
        records, request_id = self._records[drafter], sequence.request.id
        if (record := records.get(request_id)) is None:
            record = records[request_id] = _AcceptanceStats(step=self._step)
        surprise = record.surprise(self._step, prior)
        chances = list(accumulate([1 / (1 + surprise * doubt) for doubt in doubts], mul))
        waits = drafter.kind == "model" or sequence.is_steered(1)
        return DraftOffer(sequence, drafter, doubts, chances, waits)

    def _take(
        self, offers: list[DraftOffer], room: int, num_running: int, num_alike: float = 1
    ) -> tuple[float, Orders]:
        """Takes the likeliest tokens first, and stops where tokens per unit of time peak.

        Each offer stands for `num_alike`. Returns that yield too.
        """
        costs, lengths = self._costs, [0] * len(offers)
        tokens = [(-chance, i) for i, each in enumerate(offers) for chance in each.chances]
        tokens = sorted(tokens)[: max(0, room)]
        gained, best_yield, num_taken = float(num_running), num_running / costs.step(num_running), 0
        longest, added, host = dict.fromkeys(self.drafters, 0), costs.drafting, costs.host
        is_waiting = False
        for count, (minus_chance, index) in enumerate(tokens, 1):
            drafter, lengths[index] = offers[index].drafter, lengths[index] + 1
            gained -= num_alike * minus_chance
            if lengths[index] > longest[drafter]:  # one pass makes a token for every sequence
                longest[drafter] += 1
                added += drafter.token_cost
            if lengths[index] == 1:
                host += num_alike * costs.host_draft
            if offers[index].waits:
                is_waiting, host = True, host - num_alike * minus_chance * costs.host_token
            device = costs.step(num_running + num_alike * count) + added
            time = device + host if is_waiting else max(device, host)
            if gained / time > best_yield:
                best_yield, num_taken = gained / time, count
        taken = Counter(index for _, index in tokens[:num_taken])
        return best_yield, [(offers[index], length) for index, length in taken.items()]


def _load(running: Collection[Sequence]) -> int:
    return sum(max(1, len(each.tokens) - each.num_computed) for each in running)


def _lead(drafter: Drafter, sequence: Sequence) -> int:
    """The most tokens in flight, which it has to guess before its draft begins."""
    return 0 if drafter.kind == "head" else sequence.num_in_flight


def _gain(chances: list[float], token_cost: float) -> float:
    return sum(chance - token_cost for chance in chances if chance > token_cost)
