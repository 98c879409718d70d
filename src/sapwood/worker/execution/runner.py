"""Runs a `Plan` through the model: by replaying a CUDA graph if one is large enough."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.backend import Backend
from sapwood.kernels.interface import Attend, StepLimits, at_column, upload
from sapwood.kernels.packed import AttendPacked
from sapwood.kernels.recurrence import Recur
from sapwood.kernels.shifting import shifting
from sapwood.models.batch import Batch, PagedLayer, RecurrentLayer
from sapwood.models.decoder import Decoder
from sapwood.protocol.plan import (
    MAX_DRAFTS_PER_STEP,
    NO_STATE,
    CacheShape,
    Ints,
    Plan,
    StateTables,
    WindowTables,
)
from sapwood.worker.execution.adapters import AdapterManager
from sapwood.worker.execution.cache_layout import CacheGroup
from sapwood.worker.execution.encoder_cache import SpanInputs
from sapwood.worker.execution.graphs import SideGraphs, padded_count
from sapwood.worker.execution.head_runner import HeadRunner
from sapwood.worker.execution.inputs import (
    POSITIONS,
    PROMPT_LENS,
    SOURCES,
    TYPES,
    StepInputs,
)
from sapwood.worker.execution.plain_draws import PlainDraws
from sapwood.worker.execution.pool import CachePool
from sapwood.worker.execution.verifier import Verifier
from sapwood.worker.tiers.lulls import Lulls
from sapwood.worker.tiers.mover import Mover

_LEAST_FLAT_TOKENS = 16  # a smaller step seldom launches anything that a flat one could leave out


class _Staged(NamedTuple):
    """A step that is laid out for each kind of mixer."""

    attends: dict[CacheGroup, Attend]
    recur: Recur | None
    attend_packed: AttendPacked | None = None


class _GraphKey(NamedTuple):
    """Flat steps have graphs of their own, as even a launch without work costs a layer 3 µs."""

    size: int  # in tokens
    has_adapters: bool = False
    is_flat: bool = False


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    hidden: Tensor


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        pool: CachePool,
        limits: StepLimits,
        max_head_draft: int = 0,
    ) -> None:
        """The model's draft head runs only if `max_head_draft` lets it draft any tokens."""
        shape, head = pool.layout.shape, model.draft_head if max_head_draft else None
        # In the model's step such a head only stores, so its group may need no layout.
        apart = head.layers_at if head else ()
        groups = [place.group for i, place in pool.layout.kv_places.items() if i not in apart]
        self.model = model
        self.attentions = {
            group: shifting(
                backend.attention(group.heads, _limits_of(group, shape, limits), group.window)
            )
            for group in dict.fromkeys(groups)
        }
        self.recurrence = backend.recurrence(limits, shape.state_pages) if pool.states else None
        self.packed = backend.packed(limits) if model.config.is_encoder else None
        self.device = pool.pages.device
        self.graph_sizes: list[int] = []  # in tokens, ascending
        self.adapters: AdapterManager | None = None
        self.mover: Mover | None = None
        self.lulls = Lulls()
        self._graphs: dict[_GraphKey, _CapturedGraph] = {}
        self._captured_sizes: list[int] = []
        self.pool = pool
        self._side_graphs = graphs = SideGraphs()
        self._inputs = inputs = StepInputs(limits, shape, max_head_draft * bool(head), self.device)
        self.last_token_ids = inputs.last_token_ids
        self._wanted = b"", inputs.buffer[:0]
        self.head = HeadRunner(head, backend, pool, limits, inputs, graphs) if head else None
        self.verifier = Verifier(inputs, limits, graphs, self.head, model.collectives)
        self.plain_draws = PlainDraws(model, graphs, inputs)
        most = padded_count(min(MAX_DRAFTS_PER_STEP, limits.max_chunks, limits.max_tokens // 2))
        generates = model.config.task == "generate"
        self._flat_sizes = range(_LEAST_FLAT_TOKENS, 1 + limits.max_chunks * generates)
        self._draft_counts = [1 << bits for bits in range(most.bit_length()) if generates]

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
        wanted = None if output_indices is None else self._upload_wanted(output_indices)
        index = bisect_left(self.graph_sizes, num_tokens)
        positions, features, _ = spans or (plan.positions, None, ())
        if index == len(self.graph_sizes) or features:  # no graph has a place for features
            adapter_slots = self._stage_adapters(plan, num_tokens) if plan.adapters else None
            staged = self._stage(plan, np.atleast_2d(positions)[0], num_tokens, replayed=False)
            batch = replace(self._batch(num_tokens, staged, adapter_slots), output_indices=wanted)
            if positions.ndim > 1:  # the first axis is staged, and may have moved since
                axes = upload(positions - positions[0], self.device) + batch.positions
                batch = replace(batch, positions=axes)
            return self._run(replace(batch, features=features) if features else batch)
        size = self.graph_sizes[index]
        if plan.adapters:
            self._stage_adapters(plan, size)
        self._stage(plan, positions, size, replayed=True)
        key = _GraphKey(size, bool(plan.adapters), plan.is_flat)
        graph, hidden = self._graphs.get(key) or self._graphs[key._replace(is_flat=False)]
        graph.replay()
        return hidden[:num_tokens] if wanted is None else hidden.index_select(0, wanted)

    def dummy_run(self, num_tokens: int) -> Tensor:
        """Launches every kernel that a step of this size might. It spoils page 0."""
        if self.adapters:
            self._run(self._batch(num_tokens, *self._stage_padding(_GraphKey(num_tokens, True))))
        if num_tokens in self._draft_counts:
            self._dummy_drafts(num_tokens)
        return self._run(self._batch(num_tokens, *self._stage_padding(_GraphKey(num_tokens))))

    def capture(self, sizes: list[int]) -> None:
        """The current stream must not be the default one."""
        self._captured_sizes = sizes
        if self.model.collectives:
            self.model.collectives.settle()
        # Graphs have memory of their own, and during a capture none is taken back from the cache.
        torch.cuda.empty_cache()
        memory = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit in the memory that it leaves.
        for size in sorted(sizes, reverse=True):
            for key in self._keys_of(size):
                staged, graph = self._stage_padding(key), torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")  # NCCL has threads
                hidden = self._run(self._batch(size, *staged))
                graph.capture_end()
                graph.replay()  # the first replay also uploads the graph
                self._graphs[key] = _CapturedGraph(graph, hidden)
                if not key.has_adapters:
                    self.plain_draws.capture(hidden)
            self.graph_sizes.insert(0, size)
        for count in reversed(self._draft_counts):
            self._dummy_drafts(count, captures=True)
        for size in sizes if self._draft_counts else ():
            self._stage_moving(size)
            self._side_graphs.capture(self._move, size)

    def drop_graphs(self) -> None:
        """They hold addresses. `recapture` makes them again."""
        self.graph_sizes, self._graphs = [], {}
        self._side_graphs.drop()
        self.plain_draws.drop()

    def recapture(self) -> None:
        if self._captured_sizes:
            self.drop_graphs()
            self.capture(self._captured_sizes)

    def _keys_of(self, size: int) -> list[_GraphKey]:
        adapted = [_GraphKey(size, has_adapters=True)] if self.adapters else []
        flat = [_GraphKey(size, is_flat=True)] if size in self._flat_sizes else []
        return [*adapted, _GraphKey(size), *flat]

    def _upload_wanted(self, output_indices: Ints) -> Tensor:
        """Steps with drafts mostly want the same as the one before."""
        if (key := output_indices.tobytes()) != self._wanted[0]:
            self._wanted = key, upload(output_indices, self.device)
        return self._wanted[1]

    def _run(self, batch: Batch) -> Tensor:
        if not self.head:
            return self.model.forward(batch)
        hidden, features = self.model.forward_tapped(batch)
        self.head.keep_up(features, batch)
        return hidden

    def _stage(self, plan: Plan, rope_positions: Ints, size: int, *, replayed: bool) -> _Staged:
        """Uploads a step's inputs, padded to `size` tokens. The device then supplies what the host
        cannot know: where chunks begin after drafts, and the head's new drafts."""
        head = self.head
        sources = self._inputs.stage(plan, rope_positions, size, head.lines if head else None)
        staged = self._lay_out(plan, size, replayed=replayed)
        if plan.max_shifts is not None:
            self._side_graphs.run(self._move, size)
        if head and plan.drafts:
            head.draft(plan, sources, size)
        return staged

    def _lay_out(self, plan: Plan, size: int, *, replayed: bool) -> _Staged:
        attends = {
            group: each.prepare(_plan_of(group, plan), size, replayed=replayed)
            for group, each in self.attentions.items()
        }
        if self.packed:
            return _Staged(attends, None, self.packed.prepare(plan.counts, size, replayed=replayed))
        if not self.recurrence:
            return _Staged(attends, None)
        starts = self._inputs.starts(size)
        return _Staged(attends, self.recurrence.prepare(plan, size, starts, replayed=replayed))

    def _move(self, size: int) -> None:
        shifts = self._inputs.move(size)
        for each in self.attentions.values():
            each.shift(shifts)

    def _stage_moving(self, size: int) -> Plan:
        """Stages padding that has yet to be moved."""
        plan = _one_token(self.pool.layout.shape, causal=True)
        plan.max_shifts = np.zeros_like(plan.counts)
        self._inputs.stage(plan, plan.positions, size, self.head.lines if self.head else None)
        self._lay_out(plan, size, replayed=True)
        return plan

    def _dummy_drafts(self, count: int, *, captures: bool = False) -> None:
        plan = self._stage_moving(1)
        self._move(1)
        if self.head:
            self.head.dummy_run(plan, count, captures=captures)
        self.verifier.dummy_run(count, captures=captures)

    def _stage_adapters(self, plan: Plan, size: int) -> Tensor:
        assert self.adapters is not None
        return self.adapters.stage(plan, size)

    def _stage_padding(self, key: _GraphKey) -> tuple[_Staged, Tensor | None]:
        plan = _one_token(self.pool.layout.shape, self.model.config.causal)
        plan.is_flat = key.is_flat
        adapter_slots = self._stage_adapters(plan, key.size) if key.has_adapters else None
        return self._stage(plan, plan.positions, key.size, replayed=True), adapter_slots

    def _batch(self, size: int, staged: _Staged, adapter_slots: Tensor | None) -> Batch:
        pool, (attends, recur, packed), inputs = self.pool, staged, self._inputs
        table, kv_slots = inputs.table(size).unbind(), inputs.kv_slots(size).unbind()
        paged = {
            index: PagedLayer(
                pool.caches[index],
                kv_slots[group.is_windowed + column],
                at_column(attends.get(group, _unused), column),
            )
            for index, (group, column, _) in pool.layout.kv_places.items()
        }
        recurrent = {i: RecurrentLayer(x, recur) for i, x in pool.states.items()} if recur else {}
        token_ids = self.verifier.token_ids[:size]
        torch.index_select(inputs.buffer, 0, table[SOURCES], out=token_ids)
        tokens = token_ids, table[POSITIONS], table[PROMPT_LENS], kv_slots[0]
        return Batch(
            *tokens,
            paged,
            recurrent,
            adapter_slots=adapter_slots,
            attend_packed=packed,
            token_types=table[TYPES],
        )


def _unused(*_: Any, **__: Any) -> Tensor:
    raise AssertionError("in the model's step, a draft head only stores")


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
