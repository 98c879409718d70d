"""Runs a `Plan` through the model: by replaying a CUDA graph if one is large enough."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.backend import Backend
from sapwood.kernels.interface import Attend, StepLimits, upload
from sapwood.kernels.packed import AttendPacked
from sapwood.kernels.recurrence import Recur
from sapwood.models.batch import Batch, PagedLayer, RecurrentLayer
from sapwood.models.decoder import Decoder
from sapwood.protocol.plan import (
    NO_STATE,
    PENDING,
    CacheShape,
    Ints,
    Plan,
    StateTables,
    WindowTables,
)
from sapwood.worker.execution.adapters import AdapterManager
from sapwood.worker.execution.cache_layout import CacheGroup
from sapwood.worker.execution.encoder_cache import SpanInputs
from sapwood.worker.execution.pool import CachePool

# For each token: its id, where to find that, its position, prompt length and type. Then each
# chunk's start, and each token's KV slots.
_NUM_INPUTS = 6


class _Staged(NamedTuple):
    """A step that is laid out for each kind of mixer."""

    attends: dict[CacheGroup, Attend]
    recur: Recur | None
    attend_packed: AttendPacked | None = None


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    hidden: Tensor


class ModelRunner:
    def __init__(
        self, model: Decoder, backend: Backend, pool: CachePool, limits: StepLimits
    ) -> None:
        shape = pool.layout.shape
        self.model = model
        self.attentions = {
            group: backend.attention(group.heads, _limits_of(group, shape, limits), group.window)
            for group in pool.layout.groups
        }
        self.recurrence = backend.recurrence(limits, shape.state_pages) if pool.states else None
        self.packed = backend.packed(limits) if model.config.is_encoder else None
        self.device = pool.pages.device
        self.graph_sizes: list[int] = []  # in tokens, ascending
        self.adapters: AdapterManager | None = None
        # By whether the step has adapters, and then like `graph_sizes`.
        self._graphs: dict[bool, list[_CapturedGraph]] = {False: [], True: []}
        self._captured_sizes: list[int] = []
        self.pool = pool
        self._num_inputs = _NUM_INPUTS + 1 + shape.window_pages
        # | each row's last sample | the step's inputs |, so that one gather finds any token's id.
        self._inputs_at = _aligned(limits.max_chunks)
        capacity = self._inputs_at + self._num_inputs * _aligned(limits.max_tokens)
        self._buffer = torch.zeros(capacity, dtype=torch.int32, device=self.device)
        self._inputs = self._buffer[self._inputs_at :]
        self.last_token_ids = self._buffer[: limits.max_chunks]

    @property
    def replayable(self) -> bool:
        """Whether a CUDA graph can capture a step."""
        return all(
            each.replayable
            for each in (self.model, *self.attentions.values(), self.recurrence, self.packed)
            if each
        )

    def forward(
        self, plan: Plan, output_indices: Ints | None, spans: SpanInputs | None = None
    ) -> Tensor:
        """The final states of those tokens, or of all. They last until the next call."""
        self.pool.copy(plan.copies)
        num_tokens = len(plan.token_ids)
        wanted = None if output_indices is None else upload(output_indices, self.device)
        index = bisect_left(self.graph_sizes, num_tokens)
        positions, features, _ = spans or (plan.positions, None, ())
        if index == len(self.graph_sizes) or features:  # no graph has a place for features
            adapter_slots = self._stage_adapters(plan, num_tokens) if plan.adapters else None
            staged = self._stage(plan, plan.positions, num_tokens, replayed=False)
            batch = replace(self._batch(num_tokens, staged, adapter_slots), output_indices=wanted)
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

    def _stage(self, plan: Plan, rope_positions: Ints, size: int, *, replayed: bool) -> _Staged:
        """Uploads a step's inputs, padded to `size` tokens."""
        num_tokens = len(plan.token_ids)
        inputs = np.zeros((self._num_inputs, _aligned(size)), np.int32)
        token_ids, sources, positions, prompt_lens, types, starts = inputs[
            :_NUM_INPUTS, :num_tokens
        ]
        token_ids[:] = np.maximum(plan.token_ids, 0)  # a span's aliases index no table
        own_places = np.arange(self._inputs_at, self._inputs_at + num_tokens)
        sources[:] = np.where(plan.token_ids == PENDING, plan.rows.repeat(plan.counts), own_places)
        positions[:] = rope_positions
        prompt_lens[:] = plan.prompt_lens.repeat(plan.counts)
        if plan.second_starts is not None:
            types[:] = plan.token_types
        starts[: len(plan.starts)] = plan.starts
        kv_slots = inputs[_NUM_INPUTS:]
        kv_slots[:1, :num_tokens], kv_slots[:, num_tokens:] = plan.kv_slots, -1
        if plan.windows:
            kv_slots[1:, :num_tokens] = plan.windowed.kv_slots
        upload(inputs.ravel(), self.device, out=self._inputs)
        attends = {
            group: each.prepare(_plan_of(group, plan), size, replayed=replayed)
            for group, each in self.attentions.items()
        }
        if self.packed:
            return _Staged(attends, None, self.packed.prepare(plan.counts, size, replayed=replayed))
        if not self.recurrence:
            return _Staged(attends, None)
        uploaded = self._inputs[(_NUM_INPUTS - 1) * _aligned(size) :][:size]
        return _Staged(attends, self.recurrence.prepare(plan, size, uploaded, replayed=replayed))

    def _stage_adapters(self, plan: Plan, size: int) -> Tensor:
        assert self.adapters is not None
        return self.adapters.stage(plan, size)

    def _stage_padding(self, size: int, has_adapters: bool) -> tuple[_Staged, Tensor | None]:
        plan = _one_token(self.pool.layout.shape, self.model.config.causal)
        adapter_slots = self._stage_adapters(plan, size) if has_adapters else None
        return self._stage(plan, plan.positions, size, replayed=True), adapter_slots

    def _batch(self, size: int, staged: _Staged, adapter_slots: Tensor | None) -> Batch:
        inputs = self._inputs[: self._num_inputs * _aligned(size)].view(self._num_inputs, -1)
        _, sources, positions, prompt_lens, types, _, *kv_slots = inputs[:, :size]
        pool, (attends, recur, packed) = self.pool, staged
        paged = {
            index: PagedLayer(
                pool.caches[index],
                kv_slots[group.is_windowed + column],
                partial(attends[group], column=column),
            )
            for index, (group, column, _) in pool.layout.kv_places.items()
        }
        recurrent = {i: RecurrentLayer(x, recur) for i, x in pool.states.items()} if recur else {}
        tokens = self._buffer.index_select(0, sources), positions, prompt_lens, kv_slots[0]
        return Batch(
            *tokens,
            paged,
            recurrent,
            adapter_slots=adapter_slots,
            attend_packed=packed,
            token_types=types,
        )


def _plan_of(group: CacheGroup, plan: Plan) -> Plan:
    plan = plan.windowed if group.is_windowed else plan
    if plan.last_seen is None or group.bidirectional_spans:
        return plan
    return replace(plan, last_seen=None)


def _limits_of(group: CacheGroup, shape: CacheShape, limits: StepLimits) -> StepLimits:
    if not group.is_windowed:
        return limits
    return limits._replace(max_table_pages=limits.max_table_pages * shape.window_pages)


def _one_token(shape: CacheShape, causal: bool) -> Plan:
    """A step that writes only page 0."""
    zero, one = np.zeros(1, np.int32), np.ones(1, np.int32)
    plan = Plan(shape.page_size, zero, zero, zero, one, one, zero, zero, [], [], causal=causal)
    if width := shape.window_pages:
        plan.windows = WindowTables(zero.repeat(width), zero, width, [])
    if shape.state_pages:
        pages, stores = np.zeros((0, shape.state_pages), np.int32), np.zeros((0, 3), np.int32)
        plan.states = StateTables(pages, np.full_like(zero, NO_STATE), stores)
    return plan


def _aligned(num_ints: int) -> int:
    """To 16 bytes: Triton would compile another variant for an unaligned pointer."""
    return -(-num_ints // 4) * 4
