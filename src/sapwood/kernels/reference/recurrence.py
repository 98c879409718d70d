"""Recurrent layers a token at a time, so that no result depends on how a step is cut."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.recurrence import Convolution, DeltaRule, LayerState, Recur, Ssd, StatePieces
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.protocol.plan import MAX_PENDING_TOKENS, NO_STATE, Plan

_LENGTH_EPS = 1e-6


class _ChunkStates(NamedTuple):
    tokens: range  # of the step
    source: list[int] | None  # a state's pages
    stores: dict[int, list[int]]  # by the token after which they are written


class ReferenceRecurrence:
    replayable = False

    def prepare(
        self, plan: Plan, num_tokens: int, starts: Tensor, *, replayed: bool = False
    ) -> Recur:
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
        return _ReferenceRecur(runs, starts)


class _LoadedState:
    """One layer's state of one sequence, in float32. Only a draft is left pending.

    A row of terms is | key | value | decay |, and the first row's last number is the position.
    """

    def __init__(
        self, layer: LayerState, num_heads: int, pages: list[int] | None, position: int
    ) -> None:
        self._layer, self._num_heads, self._position = layer, num_heads, position
        ring = _load(layer.history, 1, pages)[0]
        self._history = ring[self._rows(len(ring) - MAX_PENDING_TOKENS)]
        if layer.matrices and layer.terms:
            self.matrices = _load(layer.matrices, num_heads, pages)
            terms, sizes = _load(layer.terms, num_heads, pages), self.matrices.shape[1:]
            num_pending = position - int(terms.view(torch.int32)[0, 0, -1]) if pages else 0
            assert 0 <= num_pending <= MAX_PENDING_TOKENS
            for row in terms[:, :num_pending, : sum(sizes) + 1].unbind(1):
                self.update(*row.split([*sizes, 1], 1))

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        """Of the next token."""
        seen = torch.cat([self._history, x[None].float()])
        self._history, self._position = seen[1:], self._position + 1
        y = (seen * convolution.weight[:, 0].T).sum(0)
        return (y if convolution.bias is None else y + convolution.bias).to(x.dtype)

    def update(self, keys: Tensor, values: Tensor, decays: Tensor) -> None:
        """Each is [heads, its size]."""
        self._terms = keys, values, decays
        self.matrices = decays[:, None] * self.matrices + keys[:, :, None] * values[:, None]

    def store(self, pages: list[int]) -> None:
        self._store_history(pages, len(self._history))
        if (matrices := self._layer.matrices) and (terms := self._layer.terms):
            matrices.pool[_places(matrices, self._num_heads, pages)] = self.matrices
            at = *_places(terms, self._num_heads, pages), 0, -1
            terms.pool.view(torch.int32)[at] = self._position

    def leave_pending(self, pages: list[int], index: int) -> None:
        """The latest token, as that one of a draft."""
        self._store_history(pages, 1)
        if terms := self._layer.terms:
            row = torch.cat(self._terms, 1)
            terms.pool[*_places(terms, self._num_heads, pages), index, : row.shape[1]] = row

    def _store_history(self, pages: list[int], count: int) -> None:
        pool = self._layer.history.pool
        at = *_places(self._layer.history, 1, pages), self._rows(count)
        pool[at] = self._history[len(self._history) - count :].to(pool.dtype)

    def _rows(self, count: int) -> list[int]:
        """Of the latest inputs."""
        positions = range(self._position - count, self._position)
        return [position % self._layer.history.pool.shape[2] for position in positions]


class _ReferenceRecur:
    def __init__(self, runs: list[_ChunkStates], starts: Tensor) -> None:
        self._runs = runs
        self._starts = starts

    def short_conv(self, inputs: Tensor, convolution: Convolution, state: LayerState) -> Tensor:
        def advance(token: int, held: _LoadedState) -> Tensor:
            b, c, x = inputs[token].chunk(3)
            return c * held.convolve(b * x, convolution)

        return self._scan(advance, inputs, len(convolution.weight), state, 0)

    def gated_delta(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, state: LayerState
    ) -> Tensor:
        assert state.matrices is not None
        num_heads, (key_size, value_size) = len(rule.log_rates), state.matrices.pool.shape[2:]
        keys, values = rule.num_key_heads * key_size, num_heads * value_size

        def unit(x: Tensor) -> Tensor:
            x = x.float().view(-1, key_size).repeat_interleave(num_heads // rule.num_key_heads, 0)
            return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _LENGTH_EPS)

        def advance(token: int, held: _LoadedState) -> Tensor:
            mixed, z = inputs[token].split([2 * keys + values, values])
            q, k, v = F.silu(held.convolve(mixed, rule.convolution)).split([keys, keys, values])
            (b, a), q, k = gates[token].float().chunk(2), unit(q), unit(k)
            decays = (-rule.log_rates.exp() * F.softplus(a + rule.step_bias)).exp()[:, None]
            error = v.view(num_heads, -1) - decays * (k[:, :, None] * held.matrices).sum(1)
            held.update(k, b.sigmoid()[:, None] * error, decays)
            y = ((q[:, :, None] * held.matrices).sum(1) / key_size**0.5).to(inputs.dtype)
            return _norm(y, rule.norm).flatten() * F.silu(z.float())

        return self._scan(advance, inputs, values, state, num_heads)

    def ssd(self, inputs: Tensor, rule: Ssd, state: LayerState) -> Tensor:
        assert state.matrices is not None
        num_heads, (state_size, head_size) = len(rule.log_rates), state.matrices.pool.shape[2:]
        inner, shared = num_heads * head_size, rule.num_groups * state_size

        def by_head(x: Tensor) -> Tensor:
            return x.view(-1, state_size).repeat_interleave(num_heads // rule.num_groups, 0)

        def advance(token: int, held: _LoadedState) -> Tensor:
            z, mixed, dt = inputs[token].split([inner, inner + 2 * shared, num_heads])
            mixed = F.silu(held.convolve(mixed, rule.convolution)).float()
            x, b, c = mixed.split([inner, shared, shared])
            x = x.view(num_heads, -1)
            step = F.softplus(dt + rule.step_bias).clamp(*rule.step_limits)[:, None]
            held.update(by_head(b), step * x, (-rule.log_rates.exp()[:, None] * step).exp())
            y: Tensor = (by_head(c)[:, :, None] * held.matrices).sum(1) + rule.skip[:, None] * x
            y = (y.flatten() * F.silu(z.float())).to(inputs.dtype)
            if rule.norm is None:
                return y
            by_group = rule.norm._replace(weight=rule.norm.weight.view(rule.num_groups, -1))
            return _norm(y.view(rule.num_groups, -1), by_group).flatten()

        return self._scan(advance, inputs, inner, state, num_heads)

    def _scan(
        self,
        advance: Callable[[int, _LoadedState], Tensor],
        inputs: Tensor,
        width: int,
        state: LayerState,
        num_heads: int,
    ) -> Tensor:
        out = inputs.new_zeros(len(inputs), width)
        for (tokens, source, stores), start in zip(self._runs, self._starts.tolist(), strict=False):
            held, last = _LoadedState(state, num_heads, source, start), max(stores, default=None)
            for token in tokens:
                out[token] = advance(token, held)
                if token in stores:
                    held.store(stores[token])
                elif last is not None and token > last:
                    held.leave_pending(stores[last], token - last - 1)
        return out


def _places(kind: StatePieces, count: int, pages: list[int]) -> tuple[list[int], list[int]]:
    indices, in_page = range(kind.first, kind.first + count), kind.pool.shape[1]
    return [pages[i // in_page] for i in indices], [i % in_page for i in indices]


def _load(kind: StatePieces, count: int, pages: list[int] | None) -> Tensor:
    if pages is None:
        return kind.pool.new_zeros(count, *kind.pool.shape[2:], dtype=torch.float32)
    return kind.pool[_places(kind, count, pages)].float()


_norm = ReferenceOps().norm
