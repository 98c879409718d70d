"""The second half of a step: from final states to tokens and logprobs on the host."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import NO_TOKEN, upload
from sapwood.models.pooling import PromptRows
from sapwood.protocol.messages import Event, TokenLogprobs
from sapwood.protocol.plan import offsets_of
from sapwood.scheduler.draft import Draft
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import ScoredRange, Step
from sapwood.worker.execution.executor import Executor
from sapwood.worker.requests import num_pooled
from sapwood.worker.sampling.logprobs import Logprobs
from sapwood.worker.sampling.sampler import Sampler
from sapwood.worker.sampling.verification import Verification

# Prompts are scored in slices: 8,192 rows of 152,000 float32 logits would be 5 GB.
SCORED_ROWS = 256
_NOT_FINITE = "the model's logits are not finite; if the dtype is float16, use bfloat16"


@dataclass
class StepOutput:
    """A step's results, on their way from the device."""

    read_only: list[Sequence]  # complete, and wanting no token
    sampled: list[Sequence]
    token_ids: Tensor | None = None  # by row of logits: those sequences', and then any drafts'
    logprobs: tuple[list[int], Logprobs] | None = None  # of some of those rows
    prompt_logprobs: list[tuple[Sequence, Logprobs]] = field(default_factory=list)
    states: list[tuple[Sequence, Tensor]] = field(default_factory=list)  # in order of position
    pooled: Tensor | None = None  # a row for each of `read_only`
    last_states: Tensor | None = None  # or else these, only to see that they are finite
    problems: dict[Sequence, str] = field(default_factory=dict)
    verification: Verification | None = None
    arrived: torch.cuda.Event | None = None

    def queued(self, device: torch.device) -> Self:
        """Marks the end of its work on the device."""
        if device.type == "cuda":
            self.arrived = torch.cuda.Event()
            self.arrived.record()
        return self

    def wait(self) -> tuple[list[tuple[Sequence, Event]], dict[Draft, int]]:
        """Events to commit in order, and how many tokens the device accepted of each draft.

        One without a token or a finish is of a prompt that goes on.
        """
        if self.arrived is not None:
            self.arrived.synchronize()
        token_ids = [] if self.token_ids is None else self.token_ids.tolist()
        entries = {}
        if self.logprobs is not None:
            entries = dict(zip(self.logprobs[0], self.logprobs[1].read(), strict=True))
        events = [*self._first_events(token_ids, entries).items()]
        if not (verification := self.verification):
            return events, {}
        counts = verification.counts()
        for draft, count in counts.items():
            sequence, first = draft.sequence, verification.first_rows[draft]
            for row in range(first, first + count):
                event = sequence.event([token_ids[row]])
                event.is_drafted, event.logprobs = True, [entries[row]] if row in entries else None
                if (states := verification.states.get(draft)) is not None:
                    event.states = states[row - first].numpy().tobytes()
                if token_ids[row] == NO_TOKEN:
                    event = sequence.event([], "error", _NOT_FINITE)
                events.append((sequence, event))
        return events, counts

    def _first_events(
        self, token_ids: list[int], entries: dict[int, TokenLogprobs]
    ) -> dict[Sequence, Event]:
        drawn = [*zip(self.sampled, token_ids, strict=False)]
        events = {each: each.event([token_id]) for each, token_id in drawn}
        not_finite = [each for each, token_id in drawn if token_id == NO_TOKEN]
        events.update((each, each.event([], "length")) for each in self.read_only)
        for row, entry in entries.items():
            if row < len(drawn):
                events[self.sampled[row]].logprobs = [entry]
        for sequence, logprobs in self.prompt_logprobs:
            event, scored = events.setdefault(sequence, sequence.event([])), logprobs.read()
            event.prompt_logprobs = (event.prompt_logprobs or []) + scored
            if any(math.isnan(entry.logprob) for entry in scored):
                not_finite.append(sequence)
        for sequence, states in self.states:
            events.setdefault(sequence, sequence.event([])).states += states.numpy().tobytes()
            if not states.isfinite().all():
                not_finite.append(sequence)
        if self.pooled is not None:
            vectors = self.pooled.numpy()
            for sequence, vector in zip(self.read_only, vectors, strict=True):
                events[sequence].states += vector.tobytes()
            not_finite += [self.read_only[i] for i in np.flatnonzero(~np.isfinite(vectors).all(1))]
        if self.last_states is not None:
            are_finite = self.last_states.isfinite().all(1).tolist()
            not_finite += [x for x, ok in zip(self.read_only, are_finite, strict=True) if not ok]
        for sequence, problem in self.problems.items():
            events[sequence] = sequence.event([], "refused", problem)
        for sequence in not_finite:
            events[sequence] = sequence.event([], "error", _NOT_FINITE)
        return events


class Head:
    def __init__(self, executor: Executor, sampler: Sampler, *, invariant: bool = False) -> None:
        self._logprobs = partial(Logprobs, invariant=invariant)
        self._executor = executor
        self._model = executor.model
        self._plain = executor.runner.plain_draws
        self.sampler = sampler

    def launch(self, step: Step, hidden: Tensor) -> StepOutput:
        """`hidden` has the rows of `step.output_indices`."""
        output = StepOutput([], [])
        first = len(step.sequences)
        for scored in step.scored:
            last = first + scored.end - scored.start
            self._score(output, scored, hidden[first:last])
            first = last
        completed, chunks = step.completed_chunks(), []
        for chunk in completed:
            sequence = step.sequences[chunk]
            if sequence.request.wants_states:
                output.states.append((sequence, self._states(hidden[chunk : chunk + 1])))
            if sequence.request.max_new_tokens:
                output.sampled.append(sequence)
                chunks.append(chunk)
            else:
                output.read_only.append(sequence)
        if chunks and not step.drafts.keys().isdisjoint(chunks):
            self._sample_with_drafts(output, step, chunks, hidden, first)
        elif self._plain.follows(hidden) and _are_plain(output.sampled, len(hidden)):
            output.token_ids = self._plain.draw(hidden, self.sampler.update_rows(output.sampled))
        elif chunks:
            slots = _adapter_slots(output.sampled, hidden.device) if step.adapters else None
            self._sample(output, self._executor.logits(_select(hidden, chunks), slots))
        elif completed and self._model.config.task != "generate":
            slots = _adapter_slots(output.read_only, hidden.device) if step.adapters else None
            output.pooled = self._pool(step, completed, hidden, slots).to("cpu", non_blocking=True)
        if output.read_only and output.pooled is None:
            rows = _select(hidden, sorted({*completed} - {*chunks}))
            output.last_states = rows.to("cpu", non_blocking=True, copy=True)
        return output.queued(hidden.device)

    def launch_steered(self, verification: Verification, drafts: list[Draft]) -> StepOutput:
        """Samples what follows their accepted tokens, just as a step of its own would have."""
        output = StepOutput([], [each.sequence for each in drafts])
        rows = [verification.first_rows[each] + each.num_accepted - 1 for each in drafts]
        for sequence, row in zip(output.sampled, rows, strict=True):
            if sequence.request.wants_states:
                output.states.append((sequence, self._states(verification.hidden[row : row + 1])))
        self._sample(output, _select(verification.logits, rows))
        return output.queued(verification.logits.device)

    def _sample_with_drafts(
        self, output: StepOutput, step: Step, chunks: list[int], hidden: Tensor, first: int
    ) -> None:
        """The drafts' rows of `hidden` begin at `first`."""
        indices = {chunk: index for index, chunk in enumerate(chunks)}
        rows, owners, drafts = chunks.copy(), output.sampled.copy(), {}
        for chunk, draft in step.drafts.items():
            if chunk in indices:
                drafts[draft] = indices[chunk]
                rows += range(first, first + draft.length)
                owners += [draft.sequence] * draft.length
            first += draft.length
        hidden = _select(hidden, rows)
        output.verification = verification = Verification(drafts, len(chunks), hidden)
        slots = _adapter_slots(owners, hidden.device) if step.adapters else None
        logits = self._executor.logits(hidden, slots)  # one product, since it reads a whole matrix
        verification.launch(self._executor, logits, self._sample(output, logits, owners, drafts))
        for draft, row in verification.first_rows.items():
            if draft.sequence.request.wants_states:
                verification.states[draft] = self._states(hidden[row : row + draft.length])

    def _pool(self, step: Step, chunks: list[int], hidden: Tensor, slots: Tensor | None) -> Tensor:
        if not step.is_whole:
            return self._model.pool(_select(hidden, chunks), slots)
        firsts = offsets_of(np.array(step.ends, np.int32))[chunks]
        requests = [step.sequences[chunk].request for chunk in chunks]
        starts = np.array([each.pooled_start for each in requests], np.int32)
        ends = np.array([num_pooled(each, self._model.config) for each in requests], np.int32)
        return self._model.pool(hidden, slots, PromptRows(firsts + starts, ends - starts, starts))

    def _sample(
        self,
        output: StepOutput,
        logits: Tensor,
        owners: list[Sequence] | None = None,
        drafts: dict[Draft, int] | None = None,
    ) -> Tensor:
        """With `drafts`, `owners` has the sequence of each row. Returns the samples."""
        sampled = output.sampled
        every = enumerate(owners or sampled)
        options = {row: each.request.logprobs for row, each in every if each.request.logprobs}
        is_raw = np.array([option.raw for option in options.values()], bool)
        token_ids, scores, output.problems = self.sampler.draw(
            logits, sampled, not is_raw.all(), drafts
        )
        output.token_ids = token_ids.to("cpu", non_blocking=True)
        if not options:
            return token_ids
        rows = list(options)
        logits = _select(logits, rows)
        if scores is not None:
            logits = torch.where(
                upload(is_raw[:, None], logits.device), logits, _select(scores, rows)
            )
        logprobs = self._logprobs(logits, _select(token_ids, rows), list(options.values()))
        output.logprobs = rows, logprobs
        return token_ids

    def _score(self, output: StepOutput, scored: ScoredRange, hidden: Tensor) -> None:
        sequence, options = scored.sequence, scored.sequence.request.logprobs
        if sequence.request.wants_states:
            output.states.append((sequence, self._states(hidden)))
        if options is None or options.prompt_start is None or options.prompt_start >= scored.end:
            return
        start = max(scored.start, options.prompt_start)
        prompt = np.frombuffer(sequence.request.prompt, np.int32)  # which has no aliases
        targets = upload(prompt[start + 1 : scored.end + 1].copy(), hidden.device)
        hidden = hidden[start - scored.start :]
        for rows, ids in zip(hidden.split(SCORED_ROWS), targets.split(SCORED_ROWS), strict=True):
            is_adapted = sequence.request.adapter
            slots = _adapter_slots([sequence] * len(rows), rows.device) if is_adapted else None
            logprobs = self._logprobs(
                self._executor.logits(rows, slots), ids, [options] * len(rows)
            )
            output.prompt_logprobs.append((sequence, logprobs))

    def _states(self, hidden: Tensor) -> Tensor:
        return self._model.final_states(hidden).float().to("cpu", non_blocking=True, copy=True)


def _are_plain(sequences: list[Sequence], num_rows: int) -> bool:
    """Whether each row is to give a token, and only the sampler's kernels look at its logits."""
    return len(sequences) == num_rows and not any(
        each.grammar or each.processor or each.thinking_budget or each.logprobs
        for each in (sequence.request for sequence in sequences)
    )


def _adapter_slots(sequences: list[Sequence], device: torch.device) -> Tensor:
    return upload(np.array([each.adapter_slot for each in sequences], np.int32), device)


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    """`rows` ascend, so they are often a run, which needs no copy."""
    run = tensor[rows[0] : rows[-1] + 1]
    if len(run) == len(rows) and run.data_ptr() % 16 == 0:
        return run  # Triton compiles anew for an unaligned pointer
    return tensor.index_select(0, upload(np.array(rows), tensor.device))
