"""The work that benchmarks ask for: random token ids in, a fixed number of tokens out."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    new_tokens: list[int]  # by prompt, for each of its samples; EOS is ignored
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": _TEMPERATURE})
    num_samples: int = 1  # of each prompt
    shared: list[Shared] = field(default_factory=list)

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


_BUILDERS = {
    "single": _single,
    "batch": _batch,
    "prefix": _prefix,
    "prefill": _prefill,
    "tree": _tree,
    "n16": _n16,
    "filtered": _filtered,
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
