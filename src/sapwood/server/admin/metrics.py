"""Prometheus metrics, under the names that dashboards for SGLang read."""

import asyncio
import itertools
import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CollectorRegistry,
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from starlette.responses import Response

from sapwood.engine.inputs.job import Job
from sapwood.engine.replicas.supervisor import Supervisor
from sapwood.protocol.messages import ABORTED, Event, FinishReason, Load
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.catalog.model import HostedModel, State
from sapwood.server.http.call import HttpCall
from sapwood.server.http.exchange import Exchange
from sapwood.server.http.routing import Routes

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS_S = [
    float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.5, 2, 3, 5, 7.5)
]
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "cached_tokens": "Prompt tokens that came from the cache.",
    "generation_tokens": "Generated tokens.",
    "num_requests": "Requests that have ended, in any way. Each sample counts as one.",
    "num_aborted_requests": "Requests that were aborted or failed.",
}
_HISTOGRAMS = {
    "time_to_first_token": "From submission to the first token.",
    "inter_token_latency": "The wait for each later token.",
    "time_per_output_token": "A request's mean wait for its later tokens.",
    "e2e_request_latency": "From submission to the end.",
}


class _Histogram:
    """The library's own takes a lock for each value, and cannot count a step's tokens at once."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS_S) + 1)
        self._sum_s = 0.0

    def add(self, value_s: float, count: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS_S, value_s)] += count
        self._sum_s += value_s * count

    def write(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        bounds = [*map(str, _BOUNDS_S), "+Inf"]
        buckets = zip(bounds, itertools.accumulate(self._counts), strict=True)
        family.add_metric(labels, list(buckets), self._sum_s)


@dataclass(slots=True)
class _Progress:
    began_s: float
    num_prompt_tokens: int
    num_cached: int = 0
    num_tokens: int = 0
    first_token_s: float = 0.0
    last_token_s: float = 0.0


class Exporter(Collector):
    """Every model's metrics, and the routes' own."""

    def __init__(self, catalog: Catalog) -> None:
        self._models = {model: Metrics(model) for model in catalog.models}
        catalog.observe(lambda model, _: self._models[model])
        # A route's time is of no one model, unless there is only one.
        self._model_name = catalog.models[0].settings.served_model_name * catalog.is_lone
        self._by_route: dict[str, _Histogram] = defaultdict(_Histogram)
        self._responses: Counter[tuple[str, str, int]] = Counter()  # by route, method and status

    def routes(self) -> Routes:
        routes = Routes(keyless=True, inert=True)
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        @routes.add("GET", "/metrics", reply=str, reply_type="text/plain")
        async def metrics(call: HttpCall) -> Response:
            """Prometheus metrics."""
            await asyncio.gather(*(each.look() for each in self._models.values()))
            return Response(generate_latest(registry), media_type=_CONTENT_TYPE)

        return routes

    def record(self, exchange: Exchange) -> None:
        self._responses[exchange.route, exchange.method, exchange.status] += 1
        self._by_route[exchange.route].add(exchange.latency_s or 0.0)

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for family in (each for metrics in self._models.values() for each in metrics.collect()):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        latency = HistogramMetricFamily(
            "sglang:func_latency_seconds",
            "A route's time to answer.",
            labels=["model_name", "name"],
        )
        for path, histogram in self._by_route.items():
            histogram.write(latency, [self._model_name, path])
        responses = CounterMetricFamily(
            "sglang:http_responses",
            "Replies. A stream that was cut short has the status of its error.",
            labels=["endpoint", "method", "status_code"],
        )
        for (path, method, status), count in self._responses.items():
            responses.add_metric([path, method, str(status)], count)
        return [*families.values(), latency, responses]


class Metrics:
    """An `Observer` of a model's requests, whose counts outlast its being unloaded.

    It takes one lock and one reading of the clock for a step.
    """

    def __init__(self, model: HostedModel) -> None:
        self._model = model
        self._model_name = model.settings.served_model_name
        self._speculates = model.settings.speculative_algorithm != "none"
        self._num_samples = self._num_drafted = 0
        self._load: Load | None = None
        self._lock = threading.Lock()
        self._unfinished: dict[int, _Progress] = {}
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._histograms = {name: _Histogram() for name in _HISTOGRAMS}

    async def look(self) -> None:
        core = self._model.core
        self._load = await core.supervisor.recent_load() if core else None

    def began(self, request_id: int, job: Job, index: int, replica: int) -> None:
        if job.options.log_metrics:
            num_prompt_tokens = len(job.prompt_of(index).token_ids)
            self._unfinished[request_id] = _Progress(time.perf_counter(), num_prompt_tokens)

    def stepped(self, gains: Iterable[list[Event]]) -> None:
        now_s, num_tokens = time.perf_counter(), 0
        waits: dict[float, int] = defaultdict(int)  # a step's requests mostly share one
        with self._lock:
            for events in gains:
                progress = self._unfinished.get(events[0].request_id)
                if progress is None:
                    continue
                progress.num_cached = events[-1].num_cached
                if not (count := sum([len(event.token_ids) for event in events])):
                    continue
                if progress.num_tokens:
                    waits[(now_s - progress.last_token_s) / count] += count
                else:
                    progress.first_token_s = now_s
                    self._histograms["time_to_first_token"].add(now_s - progress.began_s)
                progress.num_tokens += count
                progress.last_token_s = now_s
                num_tokens += count
                self._num_samples += len(events)
                self._num_drafted += sum([event.is_drafted for event in events])
            self._counts["generation_tokens"] += num_tokens
            for wait_s, count in waits.items():
                self._histograms["inter_token_latency"].add(wait_s, count)

    def ended(self, request_id: int, finish: FinishReason) -> None:
        progress = self._unfinished.pop(request_id, None)
        if progress is None:
            return
        with self._lock:
            self._counts["num_requests"] += 1
            if progress.num_tokens or finish not in ABORTED:  # else its prompt was never read
                self._counts["prompt_tokens"] += progress.num_prompt_tokens
                self._counts["cached_tokens"] += progress.num_cached
            if finish in ABORTED:
                self._counts["num_aborted_requests"] += 1
                return
            self._histograms["e2e_request_latency"].add(time.perf_counter() - progress.began_s)
            if progress.num_tokens > 1:
                span_s = progress.last_token_s - progress.first_token_s
                self._histograms["time_per_output_token"].add(span_s / (progress.num_tokens - 1))

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(self._families())

    def _families(self) -> Iterator[Metric]:
        names, values = ["model_name"], [self._model_name]
        for name, (meaning, value) in self._gauges().items():
            gauge = GaugeMetricFamily(f"sglang:{name}", meaning, labels=names)
            gauge.add_metric(values, value)
            yield gauge
        counts = {name: (_COUNTERS[name], count) for name, count in self._counts.items()}
        counts["model_loads"] = "Times that the model was loaded.", self._model.num_loads
        if core := self._model.core:
            replicas, dispatcher = core.supervisor.replicas, core.supervisor.dispatcher
            num_restarts = sum(replica.num_restarts for replica in replicas)
            counts["worker_restarts"] = "Workers that were replaced.", num_restarts
            counts["num_retried_requests"] = "Requests that moved replica.", dispatcher.num_retries
        for name, (meaning, count) in counts.items():
            counter = CounterMetricFamily(f"sglang:{name}", meaning, labels=names)
            counter.add_metric(values, count)
            yield counter
        yield self._by_state()
        yield from self._by_replica(core.supervisor) if core else ()
        yield from self._by_tier()
        for name, meaning in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"sglang:{name}_seconds", meaning, labels=names)
            self._histograms[name].write(family, values)
            yield family

    def _by_state(self) -> Metric:
        labels = ["model_name", "state"]
        family = GaugeMetricFamily("sglang:model_state", "1 for the model's state.", labels=labels)
        for state in get_args(State):
            family.add_metric([self._model_name, state], state == self._model.state)
        return family

    def _by_replica(self, supervisor: Supervisor) -> tuple[Metric, ...]:
        labels = ["model_name", "replica"]
        up = GaugeMetricFamily("sglang:replica_up", "1 while it serves.", labels=labels)
        held = GaugeMetricFamily("sglang:replica_unfinished", "Its requests now.", labels=labels)
        sent = CounterMetricFamily("sglang:replica_requests", "Requests sent to it.", labels=labels)
        for replica in supervisor.replicas:
            values = [self._model_name, str(replica.index)]
            up.add_metric(values, replica.failure is None)
            held.add_metric(values, replica.client.num_unfinished)
            sent.add_metric(values, supervisor.dispatcher.num_routed[replica.index])
        return up, held, sent

    def _by_tier(self) -> tuple[Metric, ...]:
        """The workers count these, so they start again with a new worker."""
        if (load := self._load) is None:
            return ()
        labels, values = ["model_name"], [self._model_name]
        meaning = "Prompt tokens that came back from a lower tier of the cache."
        hits = CounterMetricFamily("sglang:tier_cached_tokens", meaning, labels=[*labels, "tier"])
        hits.add_metric([*values, "host"], load.host_hit_tokens)
        hits.add_metric([*values, "disk"], load.disk_hit_tokens)
        hits.add_metric([*values, "remote"], load.remote_hit_tokens)
        meaning = "Damaged entries, and times that the cache's folder or server failed."
        failures = CounterMetricFamily("sglang:num_store_failures", meaning, labels=labels)
        failures.add_metric(values, load.num_store_failures)
        meaning = "KV tokens that the host tier holds."
        held = GaugeMetricFamily("sglang:hicache_host_used_tokens", meaning, labels=labels)
        held.add_metric(values, load.host_tokens)
        return hits, failures, held

    def _gauges(self) -> dict[str, tuple[str, float]]:
        load, core = self._load, self._model.core
        replicas = core.supervisor.replicas if core else []
        serving = [replica for replica in replicas if not replica.failure] or replicas
        pool_tokens = sum(replica.info.max_total_tokens for replica in serving)
        num_running, used_tokens = (load.num_running, load.used_tokens) if load else (0, 0)
        # Windows and states take pages too, so these may add up to more than `pool_tokens`.
        page_tokens = used_tokens + load.cached_tokens + load.free_tokens if load else 0
        usage = used_tokens / max(page_tokens, 1)
        hit_rate = self._counts["cached_tokens"] / max(self._counts["prompt_tokens"], 1)
        tokens_per_s = core.supervisor.tokens_per_s if core and num_running else 0
        accepted = (
            self._speculates * self._num_samples / max(self._num_samples - self._num_drafted, 1)
        )
        return {
            "num_running_reqs": ("Requests that run.", num_running),
            "num_queue_reqs": ("Requests that wait.", load.num_waiting if load else 0),
            "num_load_waiting_reqs": ("Requests that wait for the model.", len(self._model.line)),
            "model_memory_bytes": ("What it may take while loaded.", self._model.memory_bytes),
            "num_used_tokens": (
                "KV tokens that running requests hold.",
                round(usage * pool_tokens),
            ),
            "max_total_num_tokens": ("The size of the KV cache.", pool_tokens),
            "token_usage": ("The share of it that is in use.", usage),
            "gen_throughput": ("Tokens generated a second.", tokens_per_s),
            "cache_hit_rate": ("The share of all prompt tokens that were cached.", hit_rate),
            "spec_accept_length": (
                "A request's samples in a step. 0 without drafts.",
                accepted,
            ),
        }
