"""One rule: a sequence has tokens, some computed, and each step spends a budget on the gaps.

Decoding sequences take theirs first. Prompts share the rest, and those with little left go first.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from sapwood.protocol.messages import Event, FinishReason, Load
from sapwood.scheduler.adapter_slots import AdapterSlots
from sapwood.scheduler.allocator import Allocator
from sapwood.scheduler.draft import Draft
from sapwood.scheduler.hybrid import HybridAllocator
from sapwood.scheduler.pacing import HELD_SHARE, Pace, Pacer
from sapwood.scheduler.queue import Queue
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step
from sapwood.scheduler.tiers.traffic import TierTraffic

# A request waits one step for a page to copy, or a resume point, that would save this many tokens.
MIN_TOKENS_TO_WAIT_FOR = 16
# The most waiting requests that one step makes room for.
MAX_PREEMPTORS = 16
# A longer gap in an output, as after a preemption, is read as a prompt is.
MAX_DECODED_TOKENS = 16

Drafts = Mapping[Sequence, Draft]
_NO_DRAFTS: Drafts = {}


@dataclass(frozen=True)
class Policy:
    token_budget: int  # of a step
    max_running: int
    spare_pages_per_running: float = 1.0  # kept for growth when admitting another
    longest_prefix_first: bool = True
    adapter_slots: int = 0
    # Whether each prompt is one chunk, all of whose states are wanted. The cache must not share.
    # One that is over the budget has a step to itself.
    whole_prompts: bool = False
    # Whether the tokens of an image all see each other, so that no chunk may end within one.
    # One that is over the budget has a step to itself.
    bidirectional_spans: bool = False
    resume_slack: int = 32  # in tokens: see `Trail`


@dataclass
class _BegunPrompts:
    """The running sequences whose gaps are long, in the step that is being planned."""

    ends: dict[Sequence, int] = field(default_factory=dict)  # up to which each has pages
    oldest: Sequence | None = None  # for which some of the budget is held back
    num_held: int = 0


class Scheduler:
    def __init__(self, cache: RadixCache, policy: Policy, pacer: Pacer | None = None) -> None:
        self.cache = cache
        self.policy = policy
        is_hybrid = cache.shape.window_pages or cache.shape.state_pages
        self.allocator = (
            HybridAllocator(cache, policy.resume_slack) if is_hybrid else Allocator(cache)
        )
        self.pacer = pacer or Pacer()
        num_cached = self.allocator.num_reusable if policy.longest_prefix_first else None
        self.waiting = Queue(cache, num_cached, self.pacer)
        # By request id: highest priority first, then oldest first. Preemption takes the last.
        self.running: dict[int, Sequence] = {}
        self.adapter_slots = AdapterSlots(policy.adapter_slots)
        self.tiers: TierTraffic | None = None
        self._free_rows = list(reversed(range(policy.max_running)))
        self._num_steps = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def find(self, request_id: int) -> Sequence | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def next_step(self, drafts: Drafts = _NO_DRAFTS) -> Step | None:
        """None if nothing can run just now. At most one earlier step may be uncommitted.

        The budget must hold `drafts` beside all that running sequences need.
        """
        policy = self.policy
        step = Step(policy.token_budget, policy.whole_prompts, policy.bidirectional_spans)
        if self.tiers:
            self.tiers.begin_step()
        self.allocator.begin_step(step)
        num_running = len(self.running)
        self._yield_to_priority()
        reading = self._continue_running(step, drafts)
        # After a preemption there is no room, and its victim may still have a token in flight.
        step.is_closed |= len(self.running) < num_running
        if reading.ends or self.waiting:
            self._read_prompts(step, reading, drafts)
        self.allocator.end_step()
        if self.tiers:
            self.tiers.end_step(step)
        if not step.sequences:
            return None
        self._num_steps += 1
        step.adapters = self.adapter_slots.in_use()
        return step

    def commit(self, sequence: Sequence, event: Event) -> Event:
        """Records what a completed chunk gave: its sample, then any tokens that follow."""
        if self.tiers:
            self.tiers.confirm(sequence)
        sequence.extend(event)
        if sequence.num_unresumed:
            event.num_unresumed, sequence.num_unresumed = sequence.num_unresumed, 0
        if event.finish:
            self._retire(sequence)
        elif len(sequence.tokens) > sequence.max_computed:
            if sequence.row >= 0:
                self._preempt(sequence)
            sequence.take_as_prompt()
        return event

    def end(self, sequence: Sequence, finish: FinishReason, error: str | None = None) -> Event:
        """Ends a request early, wherever it is."""
        self._retire(sequence)
        return sequence.event([], finish, error)

    def preempt_last(self) -> Sequence:
        """It will be computed again, from whatever of it the cache still holds."""
        sequence = next(reversed(self.running.values()))
        self._preempt(sequence)
        return sequence

    def load(self) -> Load:
        cache = self.cache
        return Load(
            num_running=len(self.running),
            num_waiting=len(self.waiting),
            used_tokens=(cache.num_pages - cache.num_available) * cache.page_size,
            cached_tokens=(cache.num_available - len(cache.free_pages)) * cache.page_size,
            free_tokens=len(cache.free_pages) * cache.page_size,
            num_steps=self._num_steps,
        )

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.num_preemptions += 1
        self.waiting.add(sequence)

    def _yield_to_priority(self) -> None:
        """Frees rows, slots and pages for the waiting sequences that outrank running ones."""
        num_pages = 0
        for num_rows, first in enumerate(list(islice(self.waiting, MAX_PREEMPTORS)), 1):
            if not self._outranks_last(first):
                return
            if self.tiers and self.tiers.is_loading(first):
                continue  # it holds its pages already
            hit = self.allocator.find(first)
            num_pages += self.allocator.num_needed(first, hit, self.policy.token_budget)
            while self._outranks_last(first) and (
                num_rows > len(self._free_rows)
                or not self.adapter_slots.has_room(first.request.adapter)
                or num_pages + self._num_spare(len(self.running) + num_rows - 1)
                > self.cache.num_available
            ):
                self.preempt_last()

    def _outranks_last(self, sequence: Sequence) -> bool:
        last = next(reversed(self.running.values()), sequence)
        return sequence.request.priority > last.request.priority

    def _continue_running(self, step: Step, drafts: Drafts) -> _BegunPrompts:
        """Gives each its pages, oldest first, and those that decode their chunks."""
        urgency = next((each.request.priority for each in self.waiting), -math.inf)
        reading = _BegunPrompts()
        for sequence in list(self.running.values()):
            if sequence.row < 0 or step.room <= 0:
                break  # preemption takes the last, so the rest have gone too
            start, num_known = sequence.num_computed, len(sequence.tokens)
            is_outranked = sequence.request.priority < urgency
            if start < num_known:
                if (end := step.reach(sequence, start, num_known)) == start:
                    step.is_closed |= not is_outranked  # or newcomers could keep it from room
                    continue
            elif start + 1 < sequence.max_len and start < sequence.max_computed:
                end = start + 1
            else:
                continue  # the token in flight is its last, or will have it computed again
            furthest = end + sequence.num_unverified
            if furthest > sequence.capacity and not self._make_room(sequence, furthest):
                break
            if start == num_known:
                self._decode(step, sequence)
                if drafts and (draft := drafts.get(sequence)):
                    self._add_draft(step, sequence, draft)
                continue
            if start >= sequence.prompt_len and num_known - start <= MAX_DECODED_TOKENS:
                self._continue(step, sequence, end, drafts)
                continue
            reading.ends[sequence] = end
            if not (reading.oldest or is_outranked):  # so that short ones cannot starve it
                share = max(1, int(HELD_SHARE * step.room) // sequence.token_cost)
                held_end = step.reach(sequence, start, min(end, start + share))
                reading.oldest = sequence
                reading.num_held = (held_end - start) * sequence.token_cost
                step.room -= reading.num_held
        return reading

    def _read_prompts(self, step: Step, reading: _BegunPrompts, drafts: Drafts) -> None:
        self.waiting.charge(step.sequences)
        pace = Pace(self.pacer, step)
        begun = sorted(reading.ends, key=lambda each: (-each.request.priority, _gap(each)))
        if reading.oldest:
            pace.hold()
        if begun:
            self._admit_waiting(step, pace, begun, passing=begun[0])
        for sequence in begun[: len(reading.ends)]:
            if sequence is reading.oldest:
                step.room += reading.num_held
                pace.release()
            if pace.has_room:
                start = sequence.num_computed
                end = step.reach(sequence, start, pace.reach(start, reading.ends[sequence]))
                if end > start:
                    self._continue(step, sequence, end, drafts)
        self._admit_waiting(step, pace, [each for each in begun if _gap(each)])

    def _continue(self, step: Step, sequence: Sequence, end: int, drafts: Drafts) -> None:
        self._compute(step, sequence, end)
        if drafts and _gap(sequence) <= 0 and (draft := drafts.get(sequence)):
            self._add_draft(step, sequence, draft)

    def _add_draft(self, step: Step, sequence: Sequence, draft: Draft) -> None:
        """A draft takes only pages that no running sequence is about to need."""
        furthest = sequence.num_computed + sequence.num_unverified
        length = self.cache.shape.max_draft(min(draft.length, step.room))
        if furthest + length > sequence.capacity:
            num_spare = self.allocator.num_spare(len(self.running))
            self.allocator.grow(sequence, step.starts[-1], furthest + length, num_spare)
        draft.length = min(length, sequence.capacity - furthest)
        if draft.length > 0:
            step.add_draft(draft)

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Preempts the last sequences until this one fits, or is itself the last."""
        while not self.allocator.grow(sequence, sequence.num_computed, end):
            if self.preempt_last() is sequence:
                return False
        return True

    def _admit_waiting(
        self, step: Step, pace: Pace, begun: list[Sequence], passing: Sequence | None = None
    ) -> None:
        """`begun` are the prompts that are partly read. With `passing`, which is one of them, it
        takes only those that outrank that one, or have under half as much to compute."""
        candidates = self.waiting.candidates()
        while self._free_rows and pace.has_room and not step.is_closed:
            sequence = next(candidates, None)
            if sequence is None or (
                passing and sequence.request.priority < passing.request.priority
            ):
                return
            if passing and not self._may_pass(sequence, passing):
                continue
            if self.tiers and self.tiers.is_loading(sequence):
                continue
            if not self.adapter_slots.may_admit(sequence.request):
                if sequence.num_preemptions:
                    return
                continue
            hit = self.allocator.find(sequence)
            if hit.position_next_step - hit.position >= MIN_TOKENS_TO_WAIT_FOR or any(
                self._follows(sequence, each) for each in begun
            ):
                continue
            end = step.reach(sequence, hit.position, len(sequence.tokens))
            max_chunk_tokens = max(self.policy.token_budget, end - hit.position)
            num_pages = self.allocator.num_needed(sequence, hit, max_chunk_tokens)
            num_spare = self._num_spare(len(self.running))
            if end == hit.position or num_pages + num_spare > self.cache.num_available:
                return  # letting smaller requests past would starve this one
            if self.tiers and self.tiers.holds_back(sequence, hit.position, num_pages):
                continue
            end = step.reach(sequence, hit.position, pace.reach(hit.position, end))
            self.allocator.admit(sequence, hit, step, end)
            self._start_running(sequence, hit.position)
            step.admitted.append(len(step.sequences))
            self._compute(step, sequence, end)
            if _gap(sequence):
                begun.append(sequence)

    def _may_pass(self, sequence: Sequence, begun: Sequence) -> bool:
        if sequence.request.priority > begun.request.priority:
            return True
        return 2 * (len(sequence.tokens) - self.allocator.num_reusable(sequence)) < _gap(begun)

    def _follows(self, sequence: Sequence, leader: Sequence) -> bool:
        """Whether the leader is about to compute tokens that the sequence can then share."""
        start = leader.num_computed
        end = start + min(MIN_TOKENS_TO_WAIT_FOR, _gap(leader))
        return (
            self.cache.shares
            and leader.request.priority >= sequence.request.priority
            and end <= sequence.max_cached
            and sequence.key(start, end) == leader.key(start, end)
            and sequence.key(0, start) == leader.key(0, start)
        )

    def _compute(self, step: Step, sequence: Sequence, end: int) -> None:
        start, num_known = sequence.num_computed, len(sequence.tokens)
        if end > start + 1:
            end = step.reach(sequence, start, self.allocator.reach(sequence, end, self.waiting))
        step.add(sequence, end)
        # A generated token is published when it completes a page, or when its sequence leaves.
        if start < sequence.prompt_len or end > (len(sequence.path) + 1) * self.cache.page_size:
            self.allocator.publish(sequence, start, min(end, num_known), self.waiting)

    def _decode(self, step: Step, sequence: Sequence) -> None:
        """`_compute`, cut down to the token in flight, since nearly every chunk is one."""
        start = sequence.num_computed
        step.add_pending(sequence)
        if start >= (len(sequence.path) + 1) * self.cache.page_size:
            self.allocator.publish(sequence, start, start, self.waiting)

    def _start_running(self, sequence: Sequence, num_cached: int) -> None:
        if not sequence.num_preemptions:
            sequence.num_cached = min(num_cached, sequence.prompt_len)  # forced tokens hit too
        self.waiting.admit(sequence, num_cached)
        is_out_of_order = self._outranks_last(sequence)
        self.running[sequence.request.id] = sequence
        if is_out_of_order:
            ranked = sorted(self.running.values(), key=lambda each: -each.request.priority)
            self.running = {each.request.id: each for each in ranked}
        sequence.row = self._free_rows.pop()
        sequence.adapter_slot = self.adapter_slots.take(sequence.request.adapter)
        sequence.num_computed = num_cached

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self.allocator.release(sequence)
        self._free_rows.append(sequence.row)
        self.adapter_slots.give_back(sequence.request.adapter)
        sequence.row, sequence.num_computed, sequence.num_unverified = -1, 0, 0

    def _retire(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.row >= 0:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
            if self.tiers:
                self.tiers.forget(sequence)
        self.adapter_slots.forget(sequence.request)

    def _num_spare(self, num_running: int) -> int:
        return self.allocator.num_spare(self.policy.spare_pages_per_running * num_running)


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.num_computed
