"""Runs the model's draft head: it keeps up with every step, and drafts before those that ask.

A head's row pairs a token with the model's features of the token before it. So a step ends by
storing the head's keys for all of its tokens, and keeps each sequence's last features. A draft of k
tokens is then k passes of one row for each sequence, at the very positions and slots that the step
is about to compute.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.backend import Backend
from sapwood.kernels.interface import DRAW, Attend, StepLimits, upload
from sapwood.kernels.shifting import shifting
from sapwood.models.batch import Batch, PagedLayer
from sapwood.models.draft_head import DraftHead
from sapwood.protocol.plan import BY_HEAD, MAX_DRAFTS_PER_STEP, Ints, Plan, PrefixGroup
from sapwood.worker.execution.graphs import SideGraphs, padded_count
from sapwood.worker.execution.inputs import (
    KV_SLOTS,
    POSITIONS,
    PROMPT_LENS,
    STARTS,
    StepInputs,
    aligned,
)
from sapwood.worker.execution.pool import CachePool

_DRAW_INTS = DRAW.itemsize // 4
_DRAW_POSITION = (DRAW.names or ()).index("position")
# A pass gathers, for each draft: a token, its position, prompt length and slot, how far it is from
# the pass before, and where its chunk starts.
_PASS_LINES = 6


class DraftSampler(Protocol):
    def draws_of(self, rows: Ints) -> np.ndarray: ...

    def draw_drafts(self, logits: Tensor, draws: Tensor, token_ids: Tensor) -> None: ...


class HeadRunner:
    _attend: Attend

    def __init__(
        self,
        head: DraftHead,
        backend: Backend,
        pool: CachePool,
        limits: StepLimits,
        inputs: StepInputs,
        graphs: SideGraphs,
    ) -> None:
        self.sampler: DraftSampler | None = None  # only rank 0 has one
        self.num_passes = len(inputs.drafted)
        self._head = head
        self._inputs = inputs
        self._graphs = graphs
        self._cache = pool.caches[head.spec.index]
        # Position 0 has no features before it. A window, however wide, lets attention leave it out.
        group = pool.layout.kv_places[head.spec.index].group
        window = group.window or limits.max_table_pages * backend.page_size
        own_limits = limits._replace(max_tokens=MAX_DRAFTS_PER_STEP)
        self.attention = shifting(backend.attention(group.heads, own_limits, window))

        self._states = states = inputs.buffer.new_zeros(
            MAX_DRAFTS_PER_STEP, head.width, dtype=head.weights.activation_dtype()
        )
        # | each row's latest | zeros | the step's |
        self._zeros_at, self._step_at = inputs.num_rows, inputs.num_rows + 1
        self._features = states.new_empty(self._step_at + limits.max_tokens, head.width)
        self._features[: self._step_at] = 0
        # | rows | draws | for each pass, where its lines lie in the step's inputs |
        num_lines = 1 + _DRAW_INTS + _PASS_LINES * self.num_passes
        self._staged = inputs.buffer.new_zeros(num_lines * MAX_DRAFTS_PER_STEP)
        self._outline: object = None  # of what is staged
        self._spread: tuple[Tensor, Tensor] | None = None  # of a head with a smaller vocabulary
        if head.token_ids is not None:
            shape = MAX_DRAFTS_PER_STEP, head.spec.config.vocab_size
            self._spread = head.token_ids.long(), states.new_full(shape, -torch.inf)

    def lines(self, plan: Plan, size: int) -> Ints:
        """Of the step's table: the features before each token, and then, by chunk, its row and
        the last token that is sure to stay."""
        lines = np.zeros((3, size), np.int32)
        (before, rows, lasts), num_chunks = lines, len(plan.rows)
        before[:] = np.arange(self._step_at - 1, self._step_at - 1 + size)
        before[plan.token_offsets] = plan.rows
        if plan.admitted:  # the cache has no features, so one key is a little wrong
            before[plan.token_offsets[plan.admitted]] = self._zeros_at
        rows[:num_chunks], rows[num_chunks:] = plan.rows, self._inputs.spare_row
        lasts[:num_chunks] = plan.token_offsets + plan.counts - 1
        if plan.drafts:
            lasts[plan.drafts.chunks] -= plan.drafts.lengths
        return lines

    def keep_up(self, features: Tensor, batch: Batch) -> None:
        """Ends a step, whose features these are."""
        size, max_chunks = len(features), self._inputs.spare_row
        before, rows, lasts = self._inputs.table(size)[-3:]
        self._features[self._step_at :][:size] = features
        self._head.store(self._features.index_select(0, before), batch)
        self.keep(rows[:max_chunks].long(), lasts[:max_chunks])

    def keep(self, rows: Tensor, tokens: Tensor) -> None:
        """Those rows go on from those tokens of the latest step."""
        self._features.index_copy_(0, rows, self._features[self._step_at :].index_select(0, tokens))

    def draft(self, plan: Plan, sources: Ints, size: int) -> None:
        """Makes the drafts that the plan leaves to it. The step's inputs are staged, and exact."""
        assert plan.drafts is not None
        if not (is_own := plan.drafts.offsets == BY_HEAD).any():
            return
        chunks, lengths = plan.drafts.chunks[is_own], plan.drafts.lengths[is_own]
        count = padded_count(len(chunks)) if self.attention.replayable else len(chunks)
        self._stage(plan, chunks, lengths, count, sources, size)
        for index in range(lengths.max()):
            self._graphs.run(self._pass, count, index)

    def dummy_run(self, plan: Plan, count: int, *, captures: bool = False) -> None:
        """`plan` is of one token, and staged."""
        first, lengths = plan.token_offsets, np.ones(1, np.int32)
        self._stage(plan, first, lengths, count, first + self._inputs.zero_at, 1)
        for index in range(self.num_passes if captures else 1):
            (self._graphs.capture if captures else self._graphs.run)(self._pass, count, index)

    def _stage(
        self, plan: Plan, chunks: Ints, lengths: Ints, count: int, sources: Ints, size: int
    ) -> None:
        rows = plan.rows[chunks]
        draws = self.sampler.draws_of(rows) if self.sampler else np.zeros(len(rows), DRAW)
        if (outline := (self._inputs.outline, count, draws.tobytes())) != self._outline:
            inputs, width = self._inputs, aligned(count)
            every_row = np.full(width, inputs.spare_row, np.int32)
            every_draw = inputs.padding_draws(width)
            every_row[: len(rows)], every_draw[: len(rows)] = rows, draws
            lines = self._pass_lines(plan, chunks, lengths, width, sources, size)
            staged = np.concatenate([every_row, every_draw.view(np.int32), lines], axis=None)
            upload(staged, self._staged.device, out=self._staged)
            self._outline = outline
        own = _first_tokens(plan, chunks, lengths)
        self._attend = self.attention.prepare(own, count, replayed=self.attention.replayable)

    def _pass_lines(
        self, plan: Plan, chunks: Ints, lengths: Ints, width: int, sources: Ints, size: int
    ) -> Ints:
        """[passes, lines, width]: where each number lies in the step's inputs."""
        inputs, passes = self._inputs, np.arange(self.num_passes, dtype=np.int32)[:, None]
        is_live = passes < lengths  # after its last, a draft stays where it is and stores nothing
        tokens = plan.token_offsets[chunks] + np.minimum(passes, lengths - 1)
        lines = np.full((_PASS_LINES, self.num_passes, width), inputs.zero_at, np.int32)
        lines[3] = inputs.minus_one_at
        token_ids, positions, prompt_lens, slots, steps, starts = lines[..., : len(chunks)]
        token_ids[:] = sources[tokens]
        positions[:] = inputs.place_of(POSITIONS, tokens, size)
        prompt_lens[:] = inputs.place_of(PROMPT_LENS, tokens, size)
        slots[is_live] = inputs.place_of(KV_SLOTS, tokens[is_live], size)
        steps[is_live] = inputs.one_at
        steps[0] = inputs.shifts_at(plan)[chunks]
        starts[:] = inputs.place_of(STARTS, chunks, size)
        return lines.swapaxes(0, 1)

    def _pass(self, count: int, index: int) -> None:
        head, inputs, width = self._head, self._inputs, aligned(count)
        rows, draws, passes = self._staged.tensor_split([width, (1 + _DRAW_INTS) * width])
        places = passes[index * _PASS_LINES * width :][: _PASS_LINES * width]
        lines = inputs.buffer.index_select(0, places).view(_PASS_LINES, width)
        token_ids, positions, prompt_lens, slots, steps, starts = lines[:, :count]
        draws = draws.view(width, _DRAW_INTS)[:count]
        torch.add(starts, 1 + index, out=draws[:, _DRAW_POSITION])
        self.attention.shift(steps)
        paged = {head.spec.index: PagedLayer(self._cache, slots, self._attend)}
        states = self._states[:count]
        features = states if index else self._features.index_select(0, rows[:count])
        result = head.forward(features, Batch(token_ids, positions, prompt_lens, slots, paged, {}))
        logits = head.logits(result)
        states.copy_(result)
        if self.sampler:
            if self._spread:  # since the noise belongs to the model's ids
                own_ids, whole = self._spread
                logits = whole[:count].index_copy_(1, own_ids, logits)
            self.sampler.draw_drafts(logits, draws, inputs.drafted[index])


def _first_tokens(plan: Plan, chunks: Ints, lengths: Ints) -> Plan:
    """A step of those chunks' first tokens, which may move on through their drafts."""
    places = {chunk: place for place, chunk in enumerate(chunks.tolist())}
    groups = [
        PrefixGroup(members, *pages)
        for every, *pages in plan.prefix_groups
        if (members := [places[chunk] for chunk in every if chunk in places])
    ]
    shifts = 0 if plan.max_shifts is None else plan.max_shifts[chunks]
    return Plan(
        page_size=plan.page_size,
        token_ids=np.zeros(len(chunks), np.int32),
        rows=plan.rows[chunks],
        starts=plan.starts[chunks],
        counts=np.ones(len(chunks), np.int32),
        prompt_lens=plan.prompt_lens[chunks],
        pages=plan.pages,
        table_offsets=plan.table_offsets[chunks],
        prefix_groups=groups,
        copies=[],
        max_shifts=lengths - 1 + shifts,
        first_key=1,
    )
