"""The sequences that wait, and the order in which they are admitted.

priority   a higher one always goes first
  tenant   the one that has had the fewest tokens computed
    call   they take turns; a new one may pass those that came shortly before it, if cheaper
      its sequences, with the longest cached prefix first
"""

import heapq
import math
from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile

from sapwood.scheduler.pacing import Pacer
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.sequence import Sequence

# Only about so many waiting requests compete in a step, which bounds its time on the host.
QUEUE_WINDOW = 512
# A call is passed only by those that come less than so many times its own prompt's time after it,
PATIENCE = 16
MAX_PATIENCE_S = 5.0  # and never more than this
# In a crowded pool, a prefix that nobody holds is about to be evicted. Its call may pass others
# by so many times what recomputing it would take, up to a limit.
RESCUE, MAX_RESCUE_S = 256, 10.0
_CROWDED_SHARE = 0.125  # of the pages that nobody holds: the waiting calls would evict more
# A turn takes so many samples of one prompt, which would otherwise be computed again for each.
SAMPLES_PER_TURN = 16


@dataclass(eq=False, slots=True)
class _WaitingCall:
    arrived_s: float
    sequences: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    has_had_turn: bool = False
    is_amid_turn: bool = False

    @property
    def first(self) -> Sequence:
        return next(iter(self.sequences))


@dataclass(eq=False, slots=True)
class _WaitingTenant:
    num_served: int  # tokens. It starts level with the least served, so no past counts.
    calls: OrderedDict[int, _WaitingCall] = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class _PriorityLine:
    """Of one priority. No tenant or call in it is empty."""

    by_age: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    tenants: dict[str, _WaitingTenant] = field(default_factory=dict)  # without the preempted


class Queue:
    def __init__(
        self, cache: RadixCache, num_cached: Callable[[Sequence], int] | None, pacer: Pacer
    ) -> None:
        """Without `num_cached`, calls and their sequences go by age alone."""
        self._cache = cache
        self._num_cached = num_cached
        self._pacer = pacer
        self._by_id: dict[int, Sequence] = {}
        self._lines: dict[int, _PriorityLine] = {}  # by priority; none is empty
        self._priorities: list[int] = []  # ascending

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Sequence]:
        """By priority, and then by age."""
        for priority in reversed(self._priorities):
            yield from self._lines[priority].by_age

    def get(self, request_id: int) -> Sequence | None:
        return self._by_id.get(request_id)

    def add(self, sequence: Sequence) -> None:
        """A preempted sequence goes to the front of its line."""
        request = sequence.request
        self._by_id[request.id] = sequence
        if (line := self._lines.get(request.priority)) is None:
            line = self._lines[request.priority] = _PriorityLine()
            insort(self._priorities, request.priority)
        line.by_age[sequence] = None
        if sequence.num_preemptions:
            line.by_age.move_to_end(sequence, last=False)
            return
        if (tenant := line.tenants.get(request.tenant)) is None:
            level = min((each.num_served for each in line.tenants.values()), default=0)
            tenant = line.tenants[request.tenant] = _WaitingTenant(level)
        if (call := tenant.calls.get(request.call)) is None:
            call = tenant.calls[request.call] = _WaitingCall(self._pacer.clock())
        call.sequences[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        request = sequence.request
        line = self._lines[request.priority]
        del self._by_id[request.id], line.by_age[sequence]
        if not line.by_age:
            del self._lines[request.priority]
            self._priorities.remove(request.priority)
        if not sequence.num_preemptions:
            calls = line.tenants[request.tenant].calls
            del calls[request.call].sequences[sequence]
            if not calls[request.call].sequences:
                del calls[request.call]
            if not calls:
                del line.tenants[request.tenant]

    def admit(self, sequence: Sequence, num_cached: int) -> None:
        request = sequence.request
        tenant = self._lines[request.priority].tenants.get(request.tenant)
        self.remove(sequence)
        if tenant and not sequence.num_preemptions:
            tenant.num_served += len(sequence.tokens) - num_cached
            if call := tenant.calls.get(request.call):
                place = request.sampling.sample_index % SAMPLES_PER_TURN
                call.is_amid_turn = (
                    call.first.request.sampling.sample_index % SAMPLES_PER_TURN == place + 1
                )
                call.has_had_turn = not call.is_amid_turn
                tenant.calls.move_to_end(request.call, last=call.has_had_turn)

    def charge(self, decoding: Iterable[Sequence]) -> None:
        """Counts a token for each, where tenants compete."""
        line = self._lines[self._priorities[-1]] if self._priorities else None
        if line and len(line.tenants) > 1:
            for sequence in decoding:
                if tenant := line.tenants.get(sequence.request.tenant):
                    tenant.num_served += 1

    def candidates(self) -> Iterator[Sequence]:
        """The caller admits each before it takes the next, or else passes it over for this step."""
        while self._priorities:
            line = self._lines[self._priorities[-1]]
            yield from list(takewhile(lambda each: each.num_preemptions, line.by_age))
            yield from self._by_tenant(list(line.tenants.values()))
            if line.by_age:
                return

    def _by_tenant(self, tenants: list[_WaitingTenant]) -> Iterator[Sequence]:
        width = -(-QUEUE_WINDOW // max(1, len(tenants)))
        heap = [
            (tenant.num_served, age, islice(self._by_call(tenant, width), width))
            for age, tenant in enumerate(tenants)
        ]
        heapq.heapify(heap)
        while heap:
            _, age, sequences = heapq.heappop(heap)
            if sequence := next(sequences, None):
                yield sequence
                heapq.heappush(heap, (tenants[age].num_served, age, sequences))

    def _by_call(self, tenant: _WaitingTenant, width: int) -> Iterator[Sequence]:
        calls = list(islice(tenant.calls.values(), width))
        if self._num_cached and len(calls) > 1:
            calls.sort(key=self._due_times(calls, self._num_cached).__getitem__)
        turns = deque((call, self._by_prefix(call, width // len(calls))) for call in calls)
        while turns:
            call, sequences = turn = turns.popleft()
            if sequence := next(sequences, None):
                yield sequence
                goes_on = sequence.row >= 0 and call.is_amid_turn
                turns.insert(0 if goes_on else len(turns), turn)

    def _due_times(
        self, calls: list[_WaitingCall], num_cached: Callable[[Sequence], int]
    ) -> dict[_WaitingCall, float]:
        cache, token_s = self._cache, self._pacer.times.token_s
        firsts = [call.first for call in calls]
        uncached = [len(first.tokens) - num_cached(first) for first in firsts]
        num_evicted = sum(uncached) / cache.page_size - len(cache.free_pages)
        is_crowded = num_evicted > _CROWDED_SHARE * (cache.num_available - len(cache.free_pages))
        due_s, latest_s = {}, -math.inf
        for call, first, num_uncached in zip(calls, firsts, uncached, strict=True):
            patience_s = PATIENCE * num_uncached * token_s
            own_s = call.arrived_s + patience_s * MAX_PATIENCE_S / (patience_s + MAX_PATIENCE_S)
            if is_crowded:
                num_held = first.num_held_pages()
                num_at_risk = len(first.tokens) - num_uncached - num_held * cache.page_size
                own_s -= min(MAX_RESCUE_S, RESCUE * max(0, num_at_risk) * token_s)
            due_s[call] = latest_s if call.has_had_turn else own_s  # which then passes nobody
            latest_s = max(latest_s, due_s[call])
        return due_s

    def _by_prefix(self, call: _WaitingCall, width: int) -> Iterator[Sequence]:
        window = list(islice(call.sequences, max(width, SAMPLES_PER_TURN)))
        if (num_cached := self._num_cached) and len(window) > 1:
            window[:width] = sorted(window[:width], key=num_cached, reverse=True)
        yield from window
