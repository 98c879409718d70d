"""Times workloads through the public `Engine`, with all requests at once or each on its cue."""

import asyncio
import gc
import statistics
import time
from typing import Any

from sapwood import Engine
from sapwood.bench.ceilings import Ceilings
from sapwood.bench.cues import follow
from sapwood.bench.results import BenchError, DeviceUse, Kernel, OfflineResult, Skipped
from sapwood.bench.roofline import roofline_s
from sapwood.bench.workloads import Workload, build
from sapwood.models.config import ModelConfig
from sapwood.protocol.settings import ServerArgs

_NUM_TOP_KERNELS = 25


def start_engine(settings: ServerArgs) -> tuple[Engine, float]:
    """Also returns the seconds from the start to the first reply."""
    start = time.perf_counter()
    engine = Engine(server_args=settings)
    try:
        _generate(engine, Workload([[0]], [2]))
    except BaseException:
        engine.shutdown()
        raise
    return engine, time.perf_counter() - start


def measure(
    engine: Engine,
    name: str,
    config: ModelConfig,
    ceilings: Ceilings,
    *,
    runs: int = 3,
    profile: bool = False,
) -> OfflineResult | Skipped:
    work = build(name, config.vocab_size)
    limit = engine.get_server_info()["max_req_input_len"] + 1  # a prompt leaves room for a token
    if work.longest > limit:
        return Skipped.too_long(name, work.longest, limit)
    if work.times_streams:
        return Skipped(name, "it times streams: start a server, and give its --url")
    runs_s, cached_tokens = zip(*(cold_run(engine, work) for _ in range(runs)), strict=True)
    seconds = statistics.median(runs_s)
    least_s = None if work.cues else roofline_s(work, config, ceilings)
    return OfflineResult(
        workload=name,
        input_tokens=work.input_tokens,
        cached_tokens=cached_tokens[-1],
        output_tokens=work.output_tokens,
        seconds=seconds,
        runs_s=list(runs_s),
        output_tokens_per_s=work.output_tokens / seconds,
        total_tokens_per_s=(work.input_tokens + work.output_tokens) / seconds,
        roofline_s=least_s,
        roofline_share=least_s and least_s / seconds,
        profile=profile_run(engine, work, seconds) if profile else None,
    )


def time_run(engine: Engine, work: Workload) -> float:
    """Seconds for the whole workload, from a cold cache."""
    return cold_run(engine, work)[0]


def cold_run(engine: Engine, work: Workload) -> tuple[float, int]:
    """Those seconds, and the prompts' tokens that the cache had."""
    _reset(engine)
    return _generate(engine, work)


def profile_run(engine: Engine, work: Workload, plain_s: float) -> DeviceUse:
    """The profiler slows the host, so the span is capped at the time of a run without it."""
    _reset(engine)
    engine.start_profile()
    try:
        _generate(engine, work)
    finally:
        profile = engine.stop_profile()
    span_s = max(profile.busy_s, min(profile.span_s, plain_s))
    return DeviceUse(
        span_s=span_s,
        idle_share=1 - profile.busy_s / span_s if span_s else None,
        kernels=[Kernel(*kernel) for kernel in profile.kernels[:_NUM_TOP_KERNELS]],
    )


def _reset(engine: Engine) -> None:
    gc.collect()  # so that one run does not pay for another's garbage
    if not engine.flush_cache():
        raise BenchError("the cache cannot be flushed while the engine has other requests")


def _generate(engine: Engine, work: Workload) -> tuple[float, int]:
    common = {**work.sampling, "n": work.num_samples, "ignore_eos": True}
    sampling = [common | {"max_new_tokens": count} for count in work.new_tokens]
    replies: Any = [None] * len(work.prompts)

    async def send(index: int, _: float) -> None:
        replies[index] = await engine.async_generate(
            input_ids=work.prompts[index], sampling_params=sampling[index]
        )

    if work.cues:
        seconds = asyncio.run(follow(work.cues, send))
    else:
        start = time.perf_counter()
        replies = engine.generate(
            input_ids=work.prompts, sampling_params=sampling, progress_bar=False
        )
        seconds = time.perf_counter() - start

    expected = [count for count in work.new_tokens for _ in range(work.num_samples)]
    if len(replies) != len(expected):
        raise BenchError(f"the engine gave {len(replies)} replies, not {len(expected)}")
    for reply, count in zip(replies, expected, strict=True):
        if len(reply["output_ids"]) != count:
            raise BenchError(
                f"a reply has {len(reply['output_ids'])} tokens, not {count}: "
                f"it ended with {reply['meta_info']['finish_reason']}"
            )
    firsts = replies[:: work.num_samples]  # a prompt counts once, as in `input_tokens`
    return seconds, sum(reply["meta_info"]["cached_tokens"] for reply in firsts)
