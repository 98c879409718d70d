"""Recurrent layers a token at a time, so that no result depends on how a step is cut."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.recurrence import Convolution, DeltaRule, LayerState, Recur, Ssd, StatePieces
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.protocol.plan import NO_STATE, Plan

_LENGTH_EPS = 1e-6
# (a token's index, the pieces of each kind in float32, which it updates) -> the token's result
_Advance = Callable[..., Tensor]


class _ChunkStates(NamedTuple):
    tokens: range  # of the step
    source: list[int] | None  # a state's pages
    stores: dict[int, list[int]]  # by the token after which they are written


class ReferenceRecurrence:
    replayable = False

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Recur:
        assert plan.states is not None
        pages, sources, stores = (each.tolist() for each in plan.states)
        chunks = zip(plan.token_offsets.tolist(), plan.counts.tolist(), sources, strict=True)
        runs = [
            _ChunkStates(
                range(first, first + count), None if source == NO_STATE else pages[source], {}
            )
            for first, count, source in chunks
        ]
        for chunk, count, target in stores:
            runs[chunk].stores[runs[chunk].tokens[count - 1]] = pages[target]
        return _ReferenceRecur(runs)


class _ReferenceRecur:
    def __init__(self, runs: list[_ChunkStates]) -> None:
        self._runs = runs

    def short_conv(self, inputs: Tensor, convolution: Convolution, state: LayerState) -> Tensor:
        def advance(token: int, history: Tensor) -> Tensor:
            b, c, x = inputs[token].chunk(3)
            return c * _convolve(b * x, convolution, history)

        return self._scan(advance, inputs, len(convolution.weight), state, 0)

    def gated_delta(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, state: LayerState
    ) -> Tensor:
        assert state.matrices is not None
        num_heads, (key_size, value_size) = len(rule.log_rates), state.matrices.pool.shape[2:]
        keys, values = rule.num_key_heads * key_size, num_heads * value_size

        def unit(x: Tensor) -> Tensor:
            x = x.float().view(-1, key_size).repeat_interleave(num_heads // rule.num_key_heads, 0)
            return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _LENGTH_EPS))[:, :, None]

        def advance(token: int, history: Tensor, matrices: Tensor) -> Tensor:
            mixed, z = inputs[token].split([2 * keys + values, values])
            q, k, v = F.silu(_convolve(mixed, rule.convolution, history)).split(
                [keys, keys, values]
            )
            (b, a), q, k = gates[token].float().chunk(2), unit(q), unit(k)
            matrices *= (-rule.log_rates.exp() * F.softplus(a + rule.step_bias)).exp()[
                :, None, None
            ]
            error = v.view(num_heads, -1) - (k * matrices).sum(1)
            matrices += k * (b.sigmoid()[:, None] * error)[:, None]
            y = ((q * matrices).sum(1) / key_size**0.5).to(inputs.dtype)
            return _norm(y, rule.norm).flatten() * F.silu(z.float())

        return self._scan(advance, inputs, values, state, num_heads)

    def ssd(self, inputs: Tensor, rule: Ssd, state: LayerState) -> Tensor:
        assert state.matrices is not None
        num_heads, (state_size, head_size) = len(rule.log_rates), state.matrices.pool.shape[2:]
        inner, shared = num_heads * head_size, rule.num_groups * state_size

        def by_head(x: Tensor) -> Tensor:
            return x.view(-1, state_size, 1).repeat_interleave(num_heads // rule.num_groups, 0)

        def advance(token: int, history: Tensor, matrices: Tensor) -> Tensor:
            z, mixed, dt = inputs[token].split([inner, inner + 2 * shared, num_heads])
            mixed = F.silu(_convolve(mixed, rule.convolution, history)).float()
            x, b, c = mixed.split([inner, shared, shared])
            x = x.view(num_heads, -1)
            step = F.softplus(dt + rule.step_bias).clamp(*rule.step_limits)
            matrices *= (-rule.log_rates.exp() * step).exp()[:, None, None]
            matrices += by_head(b) * (step[:, None] * x)[:, None]
            y: Tensor = (by_head(c) * matrices).sum(1) + rule.skip[:, None] * x
            y = (y.flatten() * F.silu(z.float())).to(inputs.dtype)
            if rule.norm is None:
                return y
            by_group = rule.norm._replace(weight=rule.norm.weight.view(rule.num_groups, -1))
            return _norm(y.view(rule.num_groups, -1), by_group).flatten()

        return self._scan(advance, inputs, inner, state, num_heads)

    def _scan(
        self, advance: _Advance, inputs: Tensor, width: int, state: LayerState, num_heads: int
    ) -> Tensor:
        out = inputs.new_zeros(len(inputs), width)
        kinds = [(kind, count) for kind, count in zip(state, (1, num_heads), strict=True) if kind]
        for tokens, source, stores in self._runs:
            held = [_load(kind, count, source) for kind, count in kinds]
            for token in tokens:
                out[token] = advance(token, *held)
                if (target := stores.get(token)) is not None:
                    for (kind, count), pieces in zip(kinds, held, strict=True):
                        kind.pool[_places(kind, count, target)] = pieces.to(kind.pool.dtype)
        return out


def _places(kind: StatePieces, count: int, pages: list[int]) -> tuple[list[int], list[int]]:
    indices, in_page = range(kind.first, kind.first + count), kind.pool.shape[1]
    return [pages[i // in_page] for i in indices], [i % in_page for i in indices]


def _load(kind: StatePieces, count: int, pages: list[int] | None) -> Tensor:
    if pages is None:
        return kind.pool.new_zeros(count, *kind.pool.shape[2:], dtype=torch.float32)
    return kind.pool[_places(kind, count, pages)].float()


def _convolve(x: Tensor, convolution: Convolution, history: Tensor) -> Tensor:
    """Of one token, which joins the history."""
    seen = torch.cat([history[0], x[None].float()])
    history[0] = seen[1:]
    y = (seen * convolution.weight[:, 0].T).sum(0)
    return (y if convolution.bias is None else y + convolution.bias).to(x.dtype)


_norm = ReferenceOps().norm
