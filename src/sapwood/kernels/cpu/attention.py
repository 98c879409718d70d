"""Tree attention: lays a step out once for each window, for every such layer to use."""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.cpu._native import Kernels
from sapwood.kernels.cpu.arguments import address, cache_of
from sapwood.kernels.cpu.tiles import TileArrays, lay_out, lay_out_alike, sight
from sapwood.kernels.interface import Attend, Heads, LayerCache
from sapwood.protocol.plan import Plan

_TASKS_PER_THREAD = 4  # so that the threads finish close together


class _Work(NamedTuple):
    arguments: tuple[int, int, int, int, int, int, int]
    layout: TileArrays  # the arguments point into these two
    parts: Tensor
    num_seen: int  # positions, by each token


class CpuAttention:
    replayable = False

    def __init__(
        self,
        kernels: Kernels,
        heads: Heads,
        *,
        rounds_weights: bool = False,
        deterministic: bool = False,
    ) -> None:
        """With `rounds_weights`, values may be mixed by weights of 16 bits, as a GPU does."""
        self.kernels = kernels
        self.heads = heads
        self.rounds_weights = rounds_weights
        self._deterministic = deterministic

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        assert num_tokens == len(plan.token_ids), "only graphs pad a step"
        return _CpuAttend(self, plan)

    def lay_out(self, plan: Plan, window: int | None) -> TileArrays:
        if self._deterministic:
            return lay_out_alike(plan, window)
        num_spans = -(-_TASKS_PER_THREAD * self.kernels.num_threads // self.heads.num_kv)
        return lay_out(plan, num_spans, window)


class _CpuAttend:
    def __init__(self, attention: CpuAttention, plan: Plan) -> None:
        self._attention = attention
        self._plan = plan
        self._work_by_window: dict[int | None, _Work] = {}

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        num_tokens, heads = len(self._plan.token_ids), self._attention.heads
        work = self._work_by_window.get(window) or self._lay_out(window)
        out = queries.new_empty((num_tokens, heads.num_query * heads.value_size))
        self._attention.kernels.attend(
            cache_of(cache, heads.num_query, heads.latent),
            *work.arguments,
            address(queries, (num_tokens, heads.num_query, heads.size)),
            scale,
            soft_cap or 0.0,
            work.num_seen,
            out.data_ptr(),
            self._attention.rounds_weights,
        )
        return out

    def _lay_out(self, window: int | None) -> _Work:
        heads, num_tokens = self._attention.heads, len(self._plan.token_ids)
        layout = self._attention.lay_out(self._plan, window)
        shape = len(layout.readers), heads.num_query, heads.value_size + 2
        parts = torch.empty(shape, dtype=torch.float32)
        spans, readers, pages, first_parts = (array.ctypes.data for array in layout)
        arguments = spans, len(layout.spans), readers, pages, first_parts, num_tokens
        _, num_seen = sight(self._plan, window)
        work = _Work((*arguments, parts.data_ptr()), layout, parts, num_seen)
        self._work_by_window[window] = work
        return work
