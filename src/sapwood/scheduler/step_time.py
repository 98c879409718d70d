"""Predicts how long a step takes, and learns from how long steps took."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sapwood.protocol.plan import Ints

# Variances of logarithms. The last two set how fast a change in the device's speed is followed.
_TERM_DOUBT, _COMMON_DOUBT = 0.3, 4.0  # at first
_LEAST_DOUBT = 0.001
_NOISE = 0.01  # of a step's measured time
_MAX_DEVIATIONS = 3  # a step that is further off was held up by something else


class AttentionTimes(NamedTuple):
    """Of all the layers that have one window."""

    window: int
    pair_s: float  # for a token and a key that it sees: arithmetic
    key_s: float  # for a chunk and a key that it sees: reading


class NominalTimes(NamedTuple):
    """A model on a typical device of its kind. Only their proportions need be about right."""

    weights_s: Callable[[int], float] = lambda _: 1e-3  # reading what so many tokens need
    token_s: float = 1e-5  # the products' arithmetic
    chunk_s: float = 1e-6  # its states, its logits and its sample
    attention: tuple[AttentionTimes, ...] = ()


class StepWork(NamedTuple):
    num_tokens: int = 0
    num_chunks: int = 0
    pairs_s: float = 0.0  # these two are nominal
    keys_s: float = 0.0

    def plus(self, other: "StepWork") -> "StepWork":
        return StepWork(*(own + others for own, others in zip(self, other, strict=True)))  # type: ignore[arg-type]


class StepTimes:
    """time = hypot(reading weights, arithmetic) + attention's arithmetic + its reading + chunks

    Each term is its nominal time by a scale of its own and a common one, so that a term which no
    step has yet shown is about right. The error of a prediction is laid on the scales, by their
    shares of that step and by how little is known of them: a Kalman filter on logarithms.
    """

    def __init__(self, nominal: NominalTimes) -> None:
        self._nominal = nominal
        self._scales = [1.0] * 5  # with the common one multiplied in
        self._doubts = [_TERM_DOUBT] * 5 + [_COMMON_DOUBT]

    @property
    def token_s(self) -> float:
        """Of one in a large step, but for its attention."""
        return self._scales[1] * self._nominal.token_s

    def weights_s(self, num_tokens: int) -> float:
        return self._scales[0] * self._nominal.weights_s(num_tokens)

    def of_chunk(self, start: int, end: int) -> StepWork:
        return StepWork(end - start, 1, *self._attention(start, end))

    def of_chunks(self, starts: Ints, ends: Ints, unshared: float) -> StepWork:
        """`unshared` is the share of their keys that prefix groups leave to be read."""
        pairs_s, keys_s = map(np.sum, self._attention(starts.astype(float), ends.astype(float)))
        num_tokens = int((ends - starts).sum())
        return StepWork(num_tokens, len(starts), float(pairs_s), unshared * float(keys_s))

    def predict_s(self, work: StepWork) -> float:
        return sum(self._terms_s(work))

    def learn(self, work: StepWork, seconds: float) -> None:
        terms_s = self._terms_s(work)
        shares = [each / sum(terms_s) for each in terms_s] + [1.0]
        variance = _NOISE + sum(d * share**2 for d, share in zip(self._doubts, shares, strict=True))
        most = _MAX_DEVIATIONS * math.sqrt(variance)
        error = min(most, max(-most, math.log(seconds / sum(terms_s))))
        gains = [d * share / variance for d, share in zip(self._doubts, shares, strict=True)]
        for index, gain in enumerate(gains[:-1]):
            self._scales[index] *= math.exp((gain + gains[-1]) * error)
        for index, (gain, share) in enumerate(zip(gains, shares, strict=True)):
            self._doubts[index] = max(_LEAST_DOUBT, self._doubts[index] * (1 - gain * share))

    def _terms_s(self, work: StepWork) -> list[float]:
        """Weights are read while they are multiplied, so the larger of those two counts most."""
        weights_s, tokens_s = self.weights_s(work.num_tokens), work.num_tokens * self.token_s
        products_s = math.hypot(weights_s, tokens_s)
        _, _, pairs, keys, chunks = self._scales
        return [
            weights_s**2 / products_s,
            tokens_s**2 / products_s,
            pairs * work.pairs_s,
            keys * work.keys_s,
            chunks * work.num_chunks * self._nominal.chunk_s,
        ]

    def _attention(self, start: Any, end: Any) -> tuple[Any, Any]:
        """For numbers or arrays."""
        pairs_s = keys_s = 0.0
        for window, pair_s, key_s in self._nominal.attention:
            first, last = _at_least_0(start - window), _at_least_0(end - window)
            pairs_s += pair_s * (end**2 - start**2 - last**2 + first**2) / 2
            keys_s += key_s * (end - first)
        return pairs_s, keys_s


def _at_least_0(value: Any) -> Any:
    return (value + abs(value)) / 2
