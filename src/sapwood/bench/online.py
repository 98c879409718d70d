"""Loads an OpenAI-compatible server with completions, and times what comes back."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple

import msgspec
import numpy as np

from sapwood.bench.cues import follow
from sapwood.bench.http import Endpoint, ExchangeError
from sapwood.bench.results import BenchError, Latency, OnlineResult
from sapwood.bench.stream import Stream, WholeReply
from sapwood.bench.workloads import Cue, Workload


class ServedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ServedModel]


class _Success(NamedTuple):
    start: float
    prompt_tokens: int
    stream: Stream


async def find_model(endpoint: Endpoint, name: str | None) -> ServedModel:
    """The model of that name, which the server need not list, or else the first that it lists."""
    body = bytearray()
    try:
        await endpoint.exchange(endpoint.get("/models"), body.extend)
        models = msgspec.json.decode(body, type=_ModelList).data
    except (ExchangeError, ValueError) as error:
        if name is None:
            raise BenchError(
                f"cannot list the server's models ({error}): check --url, or name the model"
            ) from error
        models = []
    if name is not None:
        return next((model for model in models if model.id == name), ServedModel(name))
    if not models:
        raise BenchError("the server lists no models: name one")
    return models[0]


async def load(
    endpoint: Endpoint,
    model: str,
    name: str,
    work: Workload,
    *,
    rate: float | None = None,
    concurrency: int | None = None,
    streams: bool = True,
) -> OnlineResult:
    """Sends `rate` requests a second, or else on their cues; at most `concurrency` at once."""
    # Encoded beforehand, so that the timed part only sends and reads.
    requests = [
        endpoint.post("/completions", _body(model, work, index, streams))
        for index in range(len(work.prompts))
    ]
    slots = asyncio.Semaphore(concurrency) if concurrency else nullcontext()
    successes: list[_Success] = []
    failures: Counter[str] = Counter()

    async def send(index: int, due: float) -> None:
        async with slots:
            # Time counts from when a request was due, so that a late client flatters nobody.
            start = perf_counter() if concurrency else min(due, perf_counter())
            stream = Stream() if streams else WholeReply()
            try:
                await endpoint.exchange(requests[index], stream.receive)
                stream.check(work.num_samples, work.new_tokens[index])
            except ExchangeError as error:
                failures[str(error)] += 1
            else:
                successes.append(_Success(start, len(work.prompts[index]), stream))

    cues = work.cues or [Cue()] * len(requests)
    if rate:  # a conversation's later turns still follow its replies
        offsets_s = iter(arrival_offsets_s(len(cues), rate))
        cues = [Cue(next(offsets_s)) if cue.after is None else cue for cue in cues]
    seconds = await follow(cues, send)
    return _summarize(name, successes, failures, seconds)


def arrival_offsets_s(num_requests: int, rate: float) -> list[float]:
    """A Poisson process that begins with an arrival, and is the same in every run."""
    generator = random.Random(0)
    gaps = (generator.expovariate(rate) for _ in range(num_requests - 1))
    return list(accumulate(gaps, initial=0.0))


def _body(model: str, work: Workload, index: int, streams: bool) -> bytes:
    return msgspec.json.encode(
        {
            "model": model,
            "prompt": work.prompts[index],
            "max_tokens": work.new_tokens[index],
            "n": work.num_samples,
            "ignore_eos": True,
            **({"stream": True, "stream_options": {"include_usage": True}} if streams else {}),
            **work.sampling,
        }
    )


def _summarize(
    name: str, successes: list[_Success], failures: Counter[str], seconds: float
) -> OnlineResult:
    first_token_s, gaps_s, per_token_s, whole_s = [], [], [], []
    for start, _, stream in successes:
        tokens_each = stream.num_tokens / len(stream.arrivals)
        for times in stream.arrivals.values():
            first_token_s.append(times[0] - start)
            whole_s.append(times[-1] - start)
            gaps_s += np.diff(times).tolist()
            if tokens_each > 1 and len(times) > 1:
                per_token_s.append((times[-1] - times[0]) / (tokens_each - 1))
    input_tokens = sum(success.prompt_tokens for success in successes)
    output_tokens = sum(success.stream.num_tokens for success in successes)
    return OnlineResult(
        workload=name,
        num_requests=len(successes) + failures.total(),
        num_failed=failures.total(),
        failures=dict(failures.most_common()),
        num_without_usage=sum(success.stream.reported_tokens is None for success in successes),
        seconds=seconds,
        input_tokens=input_tokens,
        cached_tokens=sum(success.stream.cached_tokens for success in successes),
        output_tokens=output_tokens,
        requests_per_s=len(successes) / seconds,
        output_tokens_per_s=output_tokens / seconds,
        total_tokens_per_s=(input_tokens + output_tokens) / seconds,
        first_token=_latency(first_token_s),
        between_tokens=_latency(gaps_s),
        per_token=_latency(per_token_s),
        whole_reply=_latency(whole_s),
    )


def _latency(samples_s: list[float]) -> Latency | None:
    return Latency(*np.percentile(samples_s, [50, 99, 100]).tolist()) if samples_s else None
