"""One rule: a sequence has tokens, some computed, and each step spends a budget on the gaps."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sapwood.protocol.messages import Event, Finish, Load
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step

# Only the oldest waiting requests compete on cached prefix, which bounds a step's host time.
QUEUE_WINDOW = 512
# The oldest waiting request goes next once this many others have gone before it.
MAX_OVERTAKES = 64
# A request waits one step for a partly filled page if copying it would save this many tokens.
MIN_TOKENS_TO_WAIT_FOR = 16


@dataclass(frozen=True)
class Policy:
    token_budget: int  # of a step
    max_running: int
    spare_pages_per_running: float = 1.0  # kept for growth when admitting another
    longest_prefix_first: bool = True


class Scheduler:
    def __init__(self, cache: RadixCache, policy: Policy) -> None:
        self.cache = cache
        self.policy = policy
        # Both by request id, oldest first.
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        self._free_rows = list(reversed(range(policy.max_running)))
        self._num_overtakes = 0
        self._num_steps = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence

    def find(self, request_id: int) -> Sequence | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def plan(self) -> Step | None:
        """The next step, if there is work. At most one earlier step may be uncommitted."""
        self.cache.step += 1
        step = Step(self.policy.token_budget)
        num_running = len(self.running)
        self._continue_running(step)
        # After a preemption there is no room, and its victim may still have a token in flight.
        if len(self.running) == num_running:
            self._admit_waiting(step)
        if not step.sequences:
            return None
        self._num_steps += 1
        return step

    def commit(self, sequence: Sequence, token_ids: list[int]) -> Event:
        """Records the outcome of a completed chunk: its sample, then any tokens that follow."""
        event = sequence.extend(token_ids)
        if event.finish:
            self._retire(sequence)
        return event

    def end(self, sequence: Sequence, finish: Finish, error: str | None = None) -> Event:
        """Ends a request early, wherever it is."""
        self._retire(sequence)
        event = sequence.event([], finish)
        event.error = error
        return event

    def load(self) -> Load:
        cache = self.cache
        return Load(
            num_running=len(self.running),
            num_waiting=len(self.waiting),
            used_tokens=(cache.num_pages - cache.num_available) * cache.page_size,
            cached_tokens=len(cache.evictable) * cache.page_size,
            free_tokens=len(cache.free_pages) * cache.page_size,
            num_steps=self._num_steps,
        )

    def _continue_running(self, step: Step) -> None:
        page_size = self.cache.page_size
        for sequence in list(self.running.values()):
            if sequence.row < 0 or step.room <= 0:
                return  # preemption takes the youngest, so the rest have gone too
            start, num_known = sequence.num_computed, len(sequence.tokens)
            if start < num_known:
                end = step.reach(sequence)
            elif start + 1 < sequence.max_len:
                end = start + 1
            else:
                continue  # the token in flight is its last
            if end > len(sequence.pages) * page_size and not self._make_room(sequence, end):
                return
            self._compute(step, sequence, end)

    def _make_room(self, sequence: Sequence, num_tokens: int) -> bool:
        """Preempts the youngest sequences until this one fits, or is itself the youngest."""
        while not self.cache.grow(sequence, self._pages_for(num_tokens)):
            youngest = next(reversed(self.running.values()))
            self._stop_running(youngest)
            youngest.num_preemptions += 1
            self.add(youngest)
            self.waiting.move_to_end(youngest.request.id, last=False)
            if youngest is sequence:
                return False
        return True

    def _admit_waiting(self, step: Step) -> None:
        candidates = self._candidates()
        while self._free_rows and step.room > 0:
            sequence = next(candidates, None)
            if sequence is None:
                return
            num_matched = self.cache.match(sequence, sequence.max_cached)
            partial = self.cache.match_partial(sequence, sequence.max_cached)
            if partial.num_tokens_next_step - partial.num_tokens >= MIN_TOKENS_TO_WAIT_FOR:
                continue
            # All of its tokens get pages now, so that a long prompt cannot stall halfway.
            num_pages = self._pages_for(len(sequence.tokens))
            num_spare = round(self.policy.spare_pages_per_running * len(self.running))
            if not self.cache.acquire(sequence, partial.source, num_pages, num_spare):
                return  # letting smaller requests past would starve this one
            if partial.source is not None:
                step.copies.append((partial.source.page, sequence.pages[len(sequence.path)]))
            self._start_running(sequence, num_matched + partial.num_tokens)
            self._compute(step, sequence, step.reach(sequence))

    def _candidates(self) -> Iterator[Sequence]:
        """Waiting sequences, in the order in which to admit them. Preempted ones come first."""
        window = list(islice(self.waiting.values(), QUEUE_WINDOW))
        if self.policy.longest_prefix_first:
            window.sort(key=lambda s: (not s.num_preemptions, -self.cache.match(s, s.max_cached)))
        for sequence in window:
            if self._num_overtakes >= MAX_OVERTAKES and not sequence.num_preemptions:
                yield (oldest := self._oldest_unstarted())
                if oldest.row < 0:
                    return  # it waits for a page of this step, and nobody else may pass it
            if sequence.row < 0:
                yield sequence

    def _compute(self, step: Step, sequence: Sequence, end: int) -> None:
        start, num_known = sequence.num_computed, len(sequence.tokens)
        step.add(sequence, end)
        # A generated token is published when it completes a page, or when its sequence leaves.
        if start < sequence.prompt_len or end > (len(sequence.path) + 1) * self.cache.page_size:
            self.cache.publish(sequence, start, min(end, num_known))

    def _start_running(self, sequence: Sequence, num_cached: int) -> None:
        if not sequence.num_preemptions:
            is_oldest = sequence is self._oldest_unstarted()
            self._num_overtakes = 0 if is_oldest else self._num_overtakes + 1
            sequence.num_cached = num_cached
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        sequence.row = self._free_rows.pop()
        sequence.num_computed = num_cached

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self.cache.release(sequence, min(sequence.num_computed, len(sequence.tokens)))
        self._free_rows.append(sequence.row)
        sequence.row, sequence.num_computed = -1, 0

    def _retire(self, sequence: Sequence) -> None:
        if sequence.row >= 0:
            self._stop_running(sequence)
        else:
            del self.waiting[sequence.request.id]
        sequence.finished = True

    def _oldest_unstarted(self) -> Sequence:
        return next(s for s in self.waiting.values() if not s.num_preemptions)

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.cache.page_size)
