"""--enable-trace: OpenTelemetry spans for each request that reaches a model or is refused.

While a request runs, only times and counts are noted. Its spans are made once the reply has gone,
and a thread sends them. They hold nothing that a client wrote, but for its request and trace ids.
"""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sapwood.engine.inputs.job import Job
from sapwood.protocol.messages import Event, FinishReason
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.http.exchange import Exchange, current_exchange
from sapwood.version import __version__

_FLUSH_S = 2  # the longest that a stopping server waits for its collector
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")


@dataclass(slots=True)
class _Work:
    """What a model did for one HTTP request, over all of its prompts and samples."""

    model_name: str
    submitted_s: float
    first_s: float | None = None
    last_s: float | None = None
    num_prompt_tokens: int = 0
    num_tokens: int = 0
    jobs: list[Job] = field(default_factory=list)
    num_cached: dict[int, int] = field(default_factory=dict)  # by prompt
    finishes: set[str] = field(default_factory=set)


class Tracing:
    def __init__(self, exporter: SpanExporter, catalog: Catalog) -> None:
        ours = Resource({SERVICE_NAME: "sapwood", SERVICE_VERSION: __version__})
        given = Resource.create()  # from the environment
        is_named = not str(given.attributes[SERVICE_NAME]).startswith("unknown_service")
        resource = ours.merge(given) if is_named else given.merge(ours)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # Its queue is bounded, and drops spans rather than wait.
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("sapwood", __version__)
        self._works: dict[Exchange, _Work] = {}
        logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # or a line for each retry
        catalog.observe(lambda model, _: _WorkObserver(model.name, self._works))

    def record(self, exchange: Exchange) -> None:
        """Probes, scrapes and the live page's polling would be most of the traces."""
        work = self._works.pop(exchange, None)
        if not work and exchange.status < 400:
            return
        now_s, now_ns = time.perf_counter(), time.time_ns()

        def ns(moment_s: float | None) -> int:
            return now_ns - round(1e9 * (now_s - (moment_s or now_s)))

        headers = exchange.scope["headers"]
        carrier = {k.decode(): v.decode("latin-1") for k, v in headers if k in _CONTEXT_HEADERS}
        method = "HTTP" if exchange.method == "_OTHER" else exchange.method
        span = self._tracer.start_span(
            f"{method} {exchange.route}" if "route" in exchange.scope else method,
            TraceContextTextMapPropagator().extract(carrier),
            SpanKind.SERVER,
            _of_http(exchange) | (_of_work(work) if work else {}),
            start_time=ns(exchange.began_s),
        )
        if exchange.status >= 500:
            span.set_status(StatusCode.ERROR)
        if work and span.is_recording():
            within = set_span_in_context(span)
            stages = [
                ("tokenize", exchange.began_s, work.submitted_s),
                ("prefill_forward", work.submitted_s, work.first_s or work.last_s),
                *[("decode_loop", work.first_s, work.last_s)] * (work.num_tokens > 1),
            ]
            for name, began_s, ended_s in stages:
                self._tracer.start_span(name, within, start_time=ns(began_s)).end(ns(ended_s))
        span.end(now_ns)

    def close(self) -> None:
        """Blocks."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_S)


class _WorkObserver:
    """An `Observer` of one model."""

    def __init__(self, model_name: str, works: dict[Exchange, _Work]) -> None:
        self._model_name = model_name
        self._works = works
        self._unfinished: dict[int, tuple[_Work, int]] = {}  # each with its prompt's identity

    def began(self, request_id: int, job: Job, index: int, replica: int) -> None:
        if not (job.options.log_metrics and (work := self._work_for(job))):
            return
        prompt = job.prompt_of(index)
        if id(prompt) not in work.num_cached:
            work.num_cached[id(prompt)] = 0
            work.num_prompt_tokens += len(prompt.token_ids)
        self._unfinished[request_id] = work, 0 if index % job.n else id(prompt)

    def stepped(self, gains: Iterable[list[Event]]) -> None:
        for events in gains:
            if found := self._unfinished.get(events[0].request_id):
                work, prompt = found
                work.first_s = work.first_s or time.perf_counter()
                for event in events:
                    work.num_tokens += len(event.token_ids)
                if prompt:  # its other samples find it cached
                    work.num_cached[prompt] = events[-1].num_cached

    def ended(self, request_id: int, finish: FinishReason) -> None:
        if found := self._unfinished.pop(request_id, None):
            found[0].last_s = time.perf_counter()
            found[0].finishes.add(finish)

    def _work_for(self, job: Job) -> _Work | None:
        exchange = current_exchange()
        if exchange is None:  # a stored batch's, or one that moves here from a lost replica
            works = [*self._works.values()]
            return next((x for x in works if any(own is job for own in x.jobs)), None)
        work = self._works.setdefault(exchange, _Work(self._model_name, time.perf_counter()))
        if not (work.jobs and work.jobs[-1] is job):
            work.jobs.append(job)
        if exchange.latency_s is not None:  # its client has left meanwhile
            self._works.pop(exchange, None)
        return work


def _of_http(exchange: Exchange) -> dict[str, Any]:
    attributes = {
        "http.request.method": exchange.method,
        "http.response.status_code": exchange.status,
        "http.request.header.x-request-id": [exchange.id],
        "url.scheme": exchange.scope.get("scheme", "http"),
    }
    if "route" in exchange.scope:
        attributes["http.route"] = exchange.route
    return attributes | ({"error.type": str(exchange.status)} if exchange.status >= 500 else {})


def _of_work(work: _Work) -> dict[str, Any]:
    attributes = {
        "gen_ai.response.model": work.model_name,
        "gen_ai.response.finish_reasons": sorted(work.finishes),
        "gen_ai.usage.input_tokens": work.num_prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": sum(work.num_cached.values()),
        "gen_ai.usage.output_tokens": work.num_tokens,
    }
    if work.first_s:
        attributes["gen_ai.latency.time_to_first_token"] = work.first_s - work.submitted_s
    return attributes
