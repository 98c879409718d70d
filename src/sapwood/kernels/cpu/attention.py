"""Tree attention: lays a step out once, for every layer of its kind to use."""

from typing import Any

import torch
from torch import Tensor

from sapwood.kernels.cpu._native import Kernels
from sapwood.kernels.cpu.arguments import address, cache_of, strided
from sapwood.kernels.cpu.tiles import TileArrays, lay_out, lay_out_alike
from sapwood.kernels.interface import Attend, Heads, LatentProjections, LayerCache, SelectiveAttend
from sapwood.protocol.plan import Ints, Plan

_TASKS_PER_THREAD = 4  # so that the threads finish close together


class CpuAttention:
    replayable = False

    def __init__(
        self,
        kernels: Kernels,
        heads: Heads,
        window: int | None = None,
        *,
        rounds_weights: bool = False,
        deterministic: bool = False,
    ) -> None:
        """With `rounds_weights`, values may be mixed by weights of 16 bits, as a GPU does. Unless
        it is `deterministic`, what many tokens read together may then be 16-bit integers too.
        """
        self.kernels = kernels
        self.heads = heads
        self.rounds_weights = rounds_weights
        self.in_words = rounds_weights and not deterministic
        self._window = window
        self._deterministic = deterministic

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        assert num_tokens == len(plan.token_ids), "only graphs pad a step"

        def attend_only(wanted: Tensor, *args: Any, **options: Any) -> Tensor:
            return _CpuAttend(self, plan, wanted.numpy())(*args, **options)

        return SelectiveAttend(_CpuAttend(self, plan), attend_only)

    def lay_out(self, plan: Plan, wanted: Ints | None) -> TileArrays:
        if self._deterministic:
            return lay_out_alike(plan, self._window, wanted)
        num_spans = -(-_TASKS_PER_THREAD * self.kernels.num_threads // self.heads.num_kv)
        return lay_out(plan, num_spans, self._window, wanted)


class _CpuAttend:
    def __init__(self, attention: CpuAttention, plan: Plan, wanted: Ints | None = None) -> None:
        self._attention = attention
        self._num_tokens = len(plan.token_ids)
        # The arguments point into this, and into `_parts`.
        self._layout = layout = attention.lay_out(plan, wanted)
        shape = len(layout.readers), attention.heads.num_query, attention.heads.value_size + 2
        self._parts = torch.empty(shape, dtype=torch.float32)
        spans, readers, pages, first_parts = (array.ctypes.data for array in layout)
        self._arguments = (
            *(spans, len(layout.spans), readers, pages, plan.table_width),
            *(first_parts, self._num_tokens, self._parts.data_ptr()),
        )

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        scale: float,
        soft_cap: float | None = None,
        *,
        column: int = 0,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
        projections: LatentProjections | None = None,
    ) -> Tensor:
        heads = self._attention.heads
        rows = self._num_tokens, heads.num_query
        gates_at, token_stride, head_stride = (
            (0, 0, 0) if gates is None else strided(gates, *rows, heads.value_size)
        )
        out = queries.new_empty((self._num_tokens, heads.num_query * heads.value_size))
        self._attention.kernels.attend(
            cache_of(cache, heads.num_query, heads.latent),
            *self._arguments,
            column,
            address(queries, (*rows, heads.size)),
            scale,
            soft_cap or 0.0,
            0 if sinks is None else address(sinks, (heads.num_query,)),
            gates_at,
            token_stride,
            head_stride,
            out.data_ptr(),
            self._attention.rounds_weights,
            self._attention.in_words,
        )
        return projections.to_values(out) if projections else out
