"""The work that benchmarks ask for: random token ids in, a fixed number of tokens out."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

DEFAULT_NAMES = ("single", "batch", "prefix", "prefill")
MAX_VOCAB_SIZE = 10_000  # ids stay below this, so any real model gets the same prompts
_NUM_SPECIAL = 10  # the lowest ids often have a special meaning
_TEMPERATURE = 0.6
_FILTERS = {
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.02,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "repetition_penalty": 1.1,
}

Tokens = Callable[[int], list[int]]


class Shared(NamedTuple):
    """Prompts that are the same up to `end`. Wider groups account for what lies before `start`."""

    prompts: range
    start: int
    end: int


class Cue(NamedTuple):
    """When a prompt is sent: so long after the start, or after the reply to an earlier one."""

    wait_s: float = 0.0
    after: int | None = None


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    new_tokens: list[int]  # by prompt, for each of its samples; EOS is ignored
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": _TEMPERATURE})
    num_samples: int = 1  # of each prompt
    shared: list[Shared] = field(default_factory=list)
    cues: list[Cue] | None = None  # by prompt; without them, all are sent at once
    times_streams: bool = False  # its point is its latencies, which only a server shows

    @property
    def input_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def output_tokens(self) -> int:
        return self.num_samples * sum(self.new_tokens)

    @property
    def longest(self) -> int:
        """The context that it needs."""
        return max(len(ids) + new for ids, new in zip(self.prompts, self.new_tokens, strict=True))


def _single(tokens: Tokens) -> Workload:
    return Workload([tokens(128)], [512], {"temperature": 0.0})


def _batch(tokens: Tokens) -> Workload:
    generator = random.Random(0)
    lengths = [generator.randint(100, 1024) for _ in range(512)]
    return Workload([tokens(length) for length in lengths[:256]], lengths[256:])


def _prefix(tokens: Tokens) -> Workload:
    return _forest(tokens, [(1, 4096), (256, 64)], new_tokens=256)


def _prefill(tokens: Tokens) -> Workload:
    return replace(_forest(tokens, [(32, 4096)], new_tokens=1), sampling={"temperature": 0.0})


def _tree(tokens: Tokens) -> Workload:
    """System prompts, documents under each, and questions on each document."""
    return _forest(tokens, [(4, 2048), (8, 1024), (8, 64)], new_tokens=128)


def _n16(tokens: Tokens) -> Workload:
    return replace(_forest(tokens, [(16, 1024)], new_tokens=256), num_samples=16)


def _filtered(tokens: Tokens) -> Workload:
    return replace(_batch(tokens), sampling={"temperature": _TEMPERATURE} | _FILTERS)


def _few(tokens: Tokens) -> Workload:
    return _forest(tokens, [(16, 512)], new_tokens=256)


def _long(tokens: Tokens) -> Workload:
    return Workload([tokens(100_000)], [64], {"temperature": 0.0})


def _chat(tokens: Tokens) -> Workload:
    """Poisson arrivals, with lengths that have long tails."""
    generator, now_s = random.Random(1), 0.0
    prompts, new_tokens, cues = [], [], []
    for _ in range(300):
        cues.append(Cue(now_s := now_s + generator.expovariate(18)))
        prompts.append(tokens(min(8000, 20 + int(generator.lognormvariate(6.5, 1)))))
        new_tokens.append(min(500, 8 + int(generator.lognormvariate(5, 0.7))))
    return Workload(prompts, new_tokens, cues=cues, times_streams=True)


def _stall(tokens: Tokens) -> Workload:
    """Streams, a very long prompt that comes among them, and short requests that come after it."""
    requests = [(0.0, 128, 512)] * 16 + [(0.5, 100_000, 8)]
    requests += [(1 + index / 4, 64, 8) for index in range(24)]
    return Workload(
        [tokens(length) for _, length, _ in requests],
        [count for *_, count in requests],
        cues=[Cue(wait_s) for wait_s, *_ in requests],
        times_streams=True,
    )


def _agents(tokens: Tokens, num_agents: int = 16, pause_s: float = 0.0) -> Workload:
    """Conversations on one system prompt. Each turn's prompt goes on from the last turn's."""
    system = tokens(3000)
    prompts: list[list[int]] = []
    cues = []
    for _ in range(num_agents):
        for turn in range(6):
            cues.append(Cue(pause_s, len(prompts) - 1) if turn else Cue())
            prompts.append((prompts[-1] if turn else system) + tokens(2000))
    return Workload(prompts, [48] * len(prompts), cues=cues)


_BUILDERS: dict[str, Callable[[Tokens], Workload]] = {
    "single": _single,
    "batch": _batch,
    "prefix": _prefix,
    "prefill": _prefill,
    "tree": _tree,
    "n16": _n16,
    "filtered": _filtered,
    "few": _few,
    "long": _long,
    "chat": _chat,
    "stall": _stall,
    "agents": _agents,
    "crowd": partial(_agents, num_agents=64, pause_s=1.0),
}
NAMES = tuple(_BUILDERS)


def build(name: str, vocab_size: int = MAX_VOCAB_SIZE, seed: int = 0) -> Workload:
    """One of `NAMES`, or `uniform_name(...)`. The seed changes token ids, and never lengths."""
    generator = random.Random(f"{name}/{seed}")
    ids = range(
        _NUM_SPECIAL if vocab_size > 2 * _NUM_SPECIAL else 0, min(vocab_size, MAX_VOCAB_SIZE)
    )

    def tokens(count: int) -> list[int]:
        return [generator.choice(ids) for _ in range(count)]

    if name in _BUILDERS:
        return _BUILDERS[name](tokens)
    num_requests, input_len, output_len = _sizes(name)
    return _forest(tokens, [(num_requests, input_len)], output_len)


def uniform_name(num_requests: int, input_len: int, output_len: int) -> str:
    """Names the workload of that many unrelated requests, all of one size."""
    return f"{num_requests}x{input_len}+{output_len}"


def check_name(name: str) -> None:
    if name not in _BUILDERS:
        _sizes(name)


def _sizes(name: str) -> list[int]:
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)\+([1-9]\d*)", name):
        return [int(size) for size in match.groups()]
    raise ValueError(
        f"unknown workload {name!r}: choose from {', '.join(NAMES)}, "
        "or give sizes such as 64x512+128 (requests x input + output)"
    )


def _forest(tokens: Tokens, levels: list[tuple[int, int]], new_tokens: int) -> Workload:
    """At each level, given as (branches, length), every prompt so far grows that many endings."""
    num_prompts = math.prod(branches for branches, _ in levels)
    prompts: list[list[int]] = [[]]
    shared = []
    for branches, length in levels:
        start = len(prompts[0])
        prompts = [prompt + tokens(length) for prompt in prompts for _ in range(branches)]
        if (width := num_prompts // len(prompts)) > 1:
            shared += [
                Shared(range(first, first + width), start, start + length)
                for first in range(0, num_prompts, width)
            ]
    return Workload(prompts, [new_tokens] * num_prompts, shared=shared)
