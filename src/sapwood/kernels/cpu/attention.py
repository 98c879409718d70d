"""Tree attention: lays a step out once, for every layer to use."""

import torch
from torch import Tensor

from sapwood.kernels.cpu._native import Kernels
from sapwood.kernels.cpu.arguments import address, cache_of
from sapwood.kernels.cpu.spans import Layout, lay_out
from sapwood.kernels.interface import Attend, Heads, LayerCache
from sapwood.protocol.plan import Plan

_TASKS_PER_THREAD = 4  # so that the threads finish close together
_NO_WINDOW = 2**31 - 1


class CpuAttention:
    replayable = False

    def __init__(self, kernels: Kernels, heads: Heads) -> None:
        self.name = f"cpu_{kernels.level}"
        self._kernels = kernels
        self._heads = heads

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        assert num_tokens == len(plan.token_ids), "only graphs pad a step"
        num_spans = -(-_TASKS_PER_THREAD * self._kernels.num_threads // self._heads.num_kv)
        return _Step(self._kernels, self._heads, lay_out(plan, num_spans))


class _Step:
    def __init__(self, kernels: Kernels, heads: Heads, layout: Layout) -> None:
        spans, readers, pages, first_parts = (array.ctypes.data for array in layout)
        num_tokens = len(layout.first_parts) - 1
        parts = torch.empty(
            len(layout.readers), heads.num_query, heads.size + 2, dtype=torch.float32
        )
        self._kernels = kernels
        self._shape = num_tokens, heads.num_query, heads.size
        self._plan = spans, len(layout.spans), readers, pages, first_parts, num_tokens
        self._parts = parts
        self._layout = layout  # which `_plan` points into

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        assert soft_cap is None
        num_tokens, num_query, size = self._shape
        out = queries.new_empty((num_tokens, num_query * size))
        self._kernels.attend(
            cache_of(cache, num_query),
            *self._plan,
            self._parts.data_ptr(),
            address(queries, self._shape),
            scale,
            min(window or _NO_WINDOW, _NO_WINDOW),
            out.data_ptr(),
        )
        return out
