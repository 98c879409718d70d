"""Remembers the latest prompts, and totals for the charts."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, count

from msgspec import Struct, structs

from sapwood.engine.inputs.job import Job, Prompt
from sapwood.engine.inputs.token_ids import TokenIds
from sapwood.protocol.messages import Event, FinishReason
from sapwood.protocol.request import Request, Span

# More than are listed: on a busy server, one must outlast the time it takes to click on it.
MAX_VISITS = 2000
MAX_TOKENS = 1 << 22


@dataclass(frozen=True, slots=True)
class Visit:
    """A prompt that has been read. It keeps what finds the prompt in the cache, and no pixels."""

    number: int
    tenant: str
    rid: str
    replica: int
    token_ids: TokenIds
    spans: tuple[Span, ...]
    cache_salt: str
    adapter: int
    scored_from: int | None  # the first position that had to be computed, for logprobs or states
    num_cached: int
    num_matched: int  # at least as many: a model with states or windows cannot resume everywhere
    first_token_s: float

    def request(self) -> Request:
        prompt = self.token_ids.tobytes()
        return Request(
            0, prompt, 0, cache_salt=self.cache_salt, spans=self.spans, adapter=self.adapter
        )


class Totals(Struct):
    """Since the server started."""

    time_s: float
    generated_tokens: int = 0
    started: int = 0  # samples that have had their first token
    first_token_s: float = 0.0  # their waits for it
    decoding_s: float = 0.0  # their time since then, until each ended
    prompt_tokens: int = 0  # these two count each prompt once
    cached_tokens: int = 0


class Recent:
    """An `Observer`. Its work is for each request: of a token, it only looks up the id."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._visits: deque[Visit] = deque()
        self._num_tokens = 0
        self._totals = Totals(time.perf_counter())
        # By request id: when it began, its replica and tenant, and a first sample's prompt.
        self._unstarted: dict[int, tuple[float, int, str, Prompt | None]] = {}
        self._decoding: set[int] = set()

    def visits(self) -> list[Visit]:
        """Oldest first."""
        with self._lock:
            return list(self._visits)

    def totals(self, generated_tokens: int) -> Totals:
        with self._lock:
            self._pass_time()
            return structs.replace(self._totals, generated_tokens=generated_tokens)

    def began(self, request_id: int, job: Job, index: int, replica: int) -> None:
        if job.options.log_metrics:
            prompt = None if index % job.n else job.prompt_of(index)
            self._unstarted[request_id] = time.perf_counter(), replica, job.options.tenant, prompt

    def stepped(self, gains: Iterable[list[Event]]) -> None:
        if unstarted := self._unstarted:
            for event in chain(*gains):
                if event.request_id in unstarted and _follows_prompt(event):
                    self._start(event)

    def ended(self, request_id: int, finish: FinishReason) -> None:
        self._unstarted.pop(request_id, None)
        with self._lock:
            self._pass_time()
            self._decoding.discard(request_id)

    def _start(self, event: Event) -> None:
        began_s, replica, tenant, prompt = self._unstarted.pop(event.request_id)
        with self._lock:
            self._pass_time()
            self._decoding.add(event.request_id)
            wait_s = self._totals.time_s - began_s
            self._totals.started += 1
            self._totals.first_token_s += wait_s
            if prompt:
                self._add(prompt, tenant, replica, event, wait_s)

    def _add(self, prompt: Prompt, tenant: str, replica: int, event: Event, wait_s: float) -> None:
        request = prompt.request
        logprob_start = request.logprobs.prompt_start if request.logprobs else None
        visit = Visit(
            number=next(self._numbers),
            tenant=tenant,
            rid=prompt.rid_of(0),
            replica=replica,
            token_ids=prompt.token_ids.copy(),  # a view would keep all that it was cut from
            spans=tuple(structs.replace(span, inputs={}) for span in request.spans),
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            scored_from=0 if request.wants_states else logprob_start,
            num_cached=event.num_cached,
            num_matched=event.num_cached + event.num_unresumed,
            first_token_s=wait_s,
        )
        self._totals.prompt_tokens += len(visit.token_ids)
        self._totals.cached_tokens += event.num_cached
        self._visits.append(visit)
        self._num_tokens += len(visit.token_ids)
        while len(self._visits) > MAX_VISITS or self._num_tokens > MAX_TOKENS:
            self._num_tokens -= len(self._visits.popleft().token_ids)

    def _pass_time(self) -> None:
        totals, now_s = self._totals, time.perf_counter()
        totals.decoding_s += len(self._decoding) * (now_s - totals.time_s)
        totals.time_s = now_s


def _follows_prompt(event: Event) -> bool:
    """What a grammar forces at its start is reported before the prompt has been read."""
    if event.token_ids:
        return len(event.token_ids) > event.num_jumped
    return event.finish == "length"  # it asked for no token
