"""Runs a `Plan` through the model: by replaying a CUDA graph if one is large enough."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import (
    Attend,
    AttentionBackend,
    Batch,
    LayerCache,
    StepLimits,
    upload,
)
from sapwood.models.decoder import Decoder
from sapwood.protocol.plan import PENDING, Ints, Plan
from sapwood.worker.execution.adapters import AdapterManager
from sapwood.worker.execution.encoder_cache import SpanInputs

_NUM_INPUTS = 5  # for each token: its id, where to find that, its position, prompt length and slot
_PAGES_PER_COPY = 16  # bounds the temporary


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    hidden: Tensor


class ModelRunner:
    def __init__(
        self, model: Decoder, attention: AttentionBackend, pool: LayerCache, limits: StepLimits
    ) -> None:
        """`pool` has every layer's cache, stacked."""
        self.model = model
        self.attention = attention
        self.device = pool.keys.device
        self.graph_sizes: list[int] = []  # in tokens, ascending
        self.adapters: AdapterManager | None = None
        # By whether the step has adapters, and then like `graph_sizes`.
        self._graphs: dict[bool, list[_CapturedGraph]] = {False: [], True: []}
        self._captured_sizes: list[int] = []
        self.pool = pool
        self._caches = [LayerCache(*layer) for layer in zip(*pool, strict=True)]
        # | each row's last sample | the step's inputs |, so that one gather finds any token's id.
        self._inputs_at = _aligned(limits.max_chunks)
        capacity = self._inputs_at + _NUM_INPUTS * _aligned(limits.max_tokens)
        self._buffer = torch.zeros(capacity, dtype=torch.int32, device=self.device)
        self._inputs = self._buffer[self._inputs_at :]
        self.last_token_ids = self._buffer[: limits.max_chunks]

    def forward(
        self, plan: Plan, output_indices: Ints | None, spans: SpanInputs | None = None
    ) -> Tensor:
        """The final states of those tokens, or of all. They last until the next call."""
        self._copy_pages(plan.copies)
        num_tokens = len(plan.token_ids)
        wanted = None if output_indices is None else upload(output_indices, self.device)
        index = bisect_left(self.graph_sizes, num_tokens)
        positions, features, _ = spans or (plan.positions, None, ())
        if index == len(self.graph_sizes) or features:  # no graph has a place for features
            adapter_slots = self._stage_adapters(plan, num_tokens) if plan.adapters else None
            attend = self._stage(plan, plan.positions, num_tokens, replayed=False)
            batch = replace(self._batch(num_tokens, attend, adapter_slots), output_indices=wanted)
            if spans:
                batch = replace(batch, positions=upload(positions, self.device), features=features)
            return self.model.forward(batch)
        if plan.adapters:
            self._stage_adapters(plan, self.graph_sizes[index])
        self._stage(plan, positions, self.graph_sizes[index], replayed=True)
        graph, hidden = self._graphs[bool(plan.adapters)][index]
        graph.replay()
        return hidden[:num_tokens] if wanted is None else hidden.index_select(0, wanted)

    def dummy_run(self, num_tokens: int) -> Tensor:
        """Launches every kernel that a step of this size might. It spoils page 0."""
        if self.adapters:
            self.model.forward(self._batch(num_tokens, *self._stage_padding(num_tokens, True)))
        return self.model.forward(self._batch(num_tokens, *self._stage_padding(num_tokens, False)))

    def capture(self, sizes: list[int]) -> None:
        """The current stream must not be the default one."""
        self._captured_sizes = sizes
        if self.model.collectives:
            self.model.collectives.settle()
        memory = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit in the memory that it leaves.
        for size in sorted(sizes, reverse=True):
            for has_adapters in (True, False) if self.adapters else (False,):
                staged, graph = self._stage_padding(size, has_adapters), torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")  # NCCL has threads
                hidden = self.model.forward(self._batch(size, *staged))
                graph.capture_end()
                graph.replay()  # the first replay also uploads the graph
                self._graphs[has_adapters].insert(0, _CapturedGraph(graph, hidden))
            self.graph_sizes.insert(0, size)

    def drop_graphs(self) -> None:
        """They hold addresses. `recapture` makes them again."""
        self.graph_sizes, self._graphs = [], {False: [], True: []}

    def recapture(self) -> None:
        if self._captured_sizes:
            self.drop_graphs()
            self.capture(self._captured_sizes)

    def _stage(self, plan: Plan, rope_positions: Ints, size: int, *, replayed: bool) -> Attend:
        """Uploads a step's inputs, padded to `size` tokens."""
        num_tokens = len(plan.token_ids)
        inputs = np.zeros((_NUM_INPUTS, _aligned(size)), np.int32)
        token_ids, sources, positions, prompt_lens, kv_slots = inputs[:, :num_tokens]
        token_ids[:] = np.maximum(plan.token_ids, 0)  # a span's aliases index no table
        own_places = np.arange(self._inputs_at, self._inputs_at + num_tokens)
        sources[:] = np.where(plan.token_ids == PENDING, plan.rows.repeat(plan.counts), own_places)
        positions[:] = rope_positions
        prompt_lens[:] = plan.prompt_lens.repeat(plan.counts)
        kv_slots[:] = plan.kv_slots[0]
        inputs[-1, num_tokens:] = -1
        upload(inputs.ravel(), self.device, out=self._inputs)
        return self.attention.prepare(plan, size, replayed=replayed)

    def _stage_adapters(self, plan: Plan, size: int) -> Tensor:
        assert self.adapters is not None
        return self.adapters.stage(plan, size)

    def _stage_padding(self, size: int, has_adapters: bool) -> tuple[Attend, Tensor | None]:
        zero, one = np.zeros(1, np.int32), np.ones(1, np.int32)
        one_token = Plan(self.pool.keys.shape[-2], zero, zero, zero, one, one, zero, zero, [], [])
        one_token.causal = self.model.config.causal
        adapter_slots = self._stage_adapters(one_token, size) if has_adapters else None
        return self._stage(one_token, zero, size, replayed=True), adapter_slots

    def _batch(self, size: int, attend: Attend, adapter_slots: Tensor | None) -> Batch:
        inputs = self._inputs[: _NUM_INPUTS * _aligned(size)].view(_NUM_INPUTS, -1)
        _, sources, positions, prompt_lens, kv_slots = inputs[:, :size]
        token_ids = self._buffer.index_select(0, sources)
        tokens = token_ids, positions, prompt_lens, kv_slots
        return Batch(*tokens, self._caches, attend, adapter_slots=adapter_slots)

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for first in range(0, len(copies), _PAGES_PER_COPY):
            pairs = np.array(copies[first : first + _PAGES_PER_COPY]).T.copy()
            sources, targets = upload(pairs, self.device)
            for half in self.pool:
                bits = half.view(torch.uint8) if half.itemsize == 1 else half  # fp8 has no indexing
                bits[:, targets] = bits[:, sources]


def _aligned(num_ints: int) -> int:
    """To 16 bytes: Triton would compile another variant for an unaligned pointer."""
    return -(-num_ints // 4) * 4
