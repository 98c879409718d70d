"""Remembers the latest prompts, and totals for the charts."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from itertools import count

from msgspec import Struct, structs

from sapwood.engine.context import TokenIds
from sapwood.engine.delta import Finish
from sapwood.engine.job import Job
from sapwood.protocol.messages import Event
from sapwood.protocol.request import Request, Span

MAX_VISITS = 100


@dataclass(slots=True)
class Visit:
    """A prompt's first sample. It keeps what finds the prompt in the cache, and no pixels."""

    number: int
    rid: str
    replica: int
    token_ids: TokenIds
    spans: tuple[Span, ...]
    cache_salt: str
    adapter: int
    scored_from: int | None  # the first position that had to be computed, for logprobs or states
    num_cached: int | None = None  # known with the first token
    first_token_s: float | None = None
    is_finished: bool = False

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
        self._visits: deque[Visit] = deque(maxlen=MAX_VISITS)
        self._totals = Totals(time.perf_counter())
        # By request id. Later samples of a prompt have no visit.
        self._unstarted: dict[int, tuple[float, Visit | None]] = {}
        self._decoding: dict[int, Visit | None] = {}

    def visits(self) -> list[Visit]:
        """Oldest first."""
        with self._lock:
            return list(self._visits)

    def totals(self, generated_tokens: int) -> Totals:
        with self._lock:
            self._pass_time()
            return structs.replace(self._totals, generated_tokens=generated_tokens)

    def began(self, request_id: int, job: Job, index: int, replica: int) -> None:
        if not job.log_metrics:
            return
        now_s, visit = time.perf_counter(), None
        with self._lock:
            if index % job.n == 0:
                prompt = job.prompt_of(index)
                start = prompt.logprobs.prompt_start if prompt.logprobs else None
                visit = Visit(
                    next(self._numbers),
                    prompt.rids[0],
                    replica,
                    prompt.token_ids,
                    tuple(structs.replace(span, inputs={}) for span in prompt.context.spans),
                    prompt.cache_salt,
                    prompt.adapter.id if prompt.adapter else 0,
                    0 if prompt.wants_states else start,
                )
                self._visits.append(visit)
            self._unstarted[request_id] = now_s, visit

    def stepped(self, events: list[Event]) -> None:
        if unstarted := self._unstarted:
            for event in events:
                if event.request_id in unstarted and (event.token_ids or event.finish == "length"):
                    self._start(event)

    def ended(self, request_id: int, finish: Finish) -> None:
        with self._lock:
            self._pass_time()
            _, unstarted = self._unstarted.pop(request_id, (0, None))
            if visit := self._decoding.pop(request_id, unstarted):
                visit.is_finished = True

    def _start(self, event: Event) -> None:
        # What a grammar forces at its start is reported before the prompt has been read.
        if event.token_ids and event.num_jumped == len(event.token_ids):
            return
        with self._lock:
            self._pass_time()
            began_s, visit = self._unstarted.pop(event.request_id)
            self._decoding[event.request_id] = visit
            totals = self._totals
            totals.started += 1
            totals.first_token_s += totals.time_s - began_s
            if visit:
                visit.num_cached, visit.first_token_s = event.num_cached, totals.time_s - began_s
                totals.prompt_tokens += len(visit.token_ids)
                totals.cached_tokens += event.num_cached

    def _pass_time(self) -> None:
        totals, now_s = self._totals, time.perf_counter()
        totals.decoding_s += len(self._decoding) * (now_s - totals.time_s)
        totals.time_s = now_s
