"""The second half of a step: from final states to tokens and logprobs on the host."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import NO_TOKEN, upload
from sapwood.models.pooling import PromptRows
from sapwood.protocol.messages import Event
from sapwood.protocol.plan import offsets_of
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import ScoredRange, Step
from sapwood.worker.execution.executor import Executor
from sapwood.worker.requests import num_pooled
from sapwood.worker.sampling.logprobs import Logprobs
from sapwood.worker.sampling.sampler import Sampler

# Prompts are scored in slices: 8,192 rows of 152,000 float32 logits would be 5 GB.
SCORED_ROWS = 256
_NOT_FINITE = "the model's logits are not finite; if the dtype is float16, use bfloat16"


class Drafted(NamedTuple):
    """A row for each token of a step's drafts."""

    hidden: Tensor
    logits: Tensor
    token_ids: Tensor  # on the host: what `Sampler.draw_ahead` drew


@dataclass
class StepOutput:
    """A step's results, on their way from the device."""

    read_only: list[Sequence]  # complete, and wanting no token
    sampled: list[Sequence]
    token_ids: Tensor | None = None
    drawn_ahead: dict[Sequence, int] = field(default_factory=dict)
    logprobs: tuple[list[Sequence], Logprobs] | None = None
    prompt_logprobs: list[tuple[Sequence, Logprobs]] = field(default_factory=list)
    states: list[tuple[Sequence, Tensor]] = field(default_factory=list)  # in order of position
    pooled: Tensor | None = None  # a row for each of `read_only`
    problems: dict[Sequence, str] = field(default_factory=dict)
    drafted: Drafted | None = None
    arrived: torch.cuda.Event | None = None

    def queued(self, device: torch.device) -> Self:
        """Marks the end of its work on the device."""
        if device.type == "cuda":
            self.arrived = torch.cuda.Event()
            self.arrived.record()
        return self

    def wait(self) -> dict[Sequence, Event]:
        """Not yet committed. One without a token or a finish is of a prompt that goes on."""
        if self.arrived is not None:
            self.arrived.synchronize()
        token_ids = [] if self.token_ids is None else self.token_ids.tolist()
        drawn = [*zip(self.sampled, token_ids, strict=True), *self.drawn_ahead.items()]
        events = {each: each.event([token_id]) for each, token_id in drawn}
        not_finite = [each for each, token_id in drawn if token_id == NO_TOKEN]
        events.update((each, each.event([], "length")) for each in self.read_only)
        if self.logprobs is not None:
            sequences, logprobs = self.logprobs
            for sequence, entry in zip(sequences, logprobs.read(), strict=True):
                events[sequence].logprobs = [entry]
        for sequence, logprobs in self.prompt_logprobs:
            event, entries = events.setdefault(sequence, sequence.event([])), logprobs.read()
            event.prompt_logprobs = (event.prompt_logprobs or []) + entries
            if any(math.isnan(entry.logprob) for entry in entries):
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
                self._keep_states(output, sequence, hidden[chunk : chunk + 1])
            if sequence.request.max_new_tokens:
                output.sampled.append(sequence)
                chunks.append(chunk)
            else:
                output.read_only.append(sequence)
        if chunks:  # one product for drafts too, since it reads the whole matrix
            slots = _adapter_slots(_owners(step, output), hidden.device) if step.adapters else None
            rows = [*chunks, *range(first, len(hidden))] if step.drafts else chunks
            logits = self._executor.logits(_select(hidden, rows), slots)
            self._sample(output, logits[: len(chunks)] if step.drafts else logits)
            if step.drafts:
                logits = _select(logits, list(range(len(chunks), len(rows))))
                lengths = {step.sequences[chunk]: len(ids) for chunk, ids in step.drafts.items()}
                ahead = self.sampler.draw_ahead(logits, lengths).to("cpu", non_blocking=True)
                output.drafted = Drafted(hidden[first:], logits, ahead)
        elif completed and self._model.config.task != "generate":
            slots = _adapter_slots(output.read_only, hidden.device) if step.adapters else None
            output.pooled = self._pool(step, completed, hidden, slots).to("cpu", non_blocking=True)
        return output.queued(hidden.device)

    def launch_accepted(self, drafted: Drafted, rows: dict[Sequence, int]) -> StepOutput:
        """Samples what follows accepted drafts, just as a step of their own would have."""
        output = StepOutput([], [])
        for sequence, row in rows.items():
            if sequence.request.wants_states:
                self._keep_states(output, sequence, drafted.hidden[row : row + 1])
            if self.sampler.can_draw_ahead(sequence) and not sequence.request.logprobs:
                output.drawn_ahead[sequence] = drafted.token_ids.tolist()[row]
            else:
                output.sampled.append(sequence)
        if output.sampled:
            self._sample(output, _select(drafted.logits, [rows[each] for each in output.sampled]))
        uses_device = output.sampled or output.states
        return output.queued(drafted.logits.device) if uses_device else output

    def _pool(self, step: Step, chunks: list[int], hidden: Tensor, slots: Tensor | None) -> Tensor:
        if not step.is_whole:
            return self._model.pool(_select(hidden, chunks), slots)
        firsts = offsets_of(np.array(step.ends, np.int32))[chunks]
        counts = [num_pooled(step.sequences[chunk].request, self._model.config) for chunk in chunks]
        return self._model.pool(hidden, slots, PromptRows(firsts, np.array(counts, np.int32)))

    def _sample(self, output: StepOutput, logits: Tensor) -> None:
        sampled = output.sampled
        options = {i: s.request.logprobs for i, s in enumerate(sampled) if s.request.logprobs}
        is_raw = np.array([option.raw for option in options.values()], bool)
        token_ids, scores, output.problems = self.sampler.draw(logits, sampled, not is_raw.all())
        output.token_ids = token_ids.to("cpu", non_blocking=True)
        if not options:
            return
        rows = list(options)
        logits = _select(logits, rows)
        if scores is not None:
            logits = torch.where(
                upload(is_raw[:, None], logits.device), logits, _select(scores, rows)
            )
        logprobs = self._logprobs(logits, _select(token_ids, rows), list(options.values()))
        output.logprobs = [sampled[row] for row in rows], logprobs

    def _score(self, output: StepOutput, scored: ScoredRange, hidden: Tensor) -> None:
        sequence, options = scored.sequence, scored.sequence.request.logprobs
        if sequence.request.wants_states:
            self._keep_states(output, sequence, hidden)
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

    def _keep_states(self, output: StepOutput, sequence: Sequence, hidden: Tensor) -> None:
        states = self._model.final_states(hidden).float()
        output.states.append((sequence, states.to("cpu", non_blocking=True, copy=True)))


def _owners(step: Step, output: StepOutput) -> list[Sequence]:
    """Of each row of logits: the samples', and then the drafts'."""
    drafted = (step.sequences[chunk] for chunk, ids in step.drafts.items() for _ in ids)
    return [*output.sampled, *drafted]


def _adapter_slots(sequences: list[Sequence], device: torch.device) -> Tensor:
    return upload(np.array([each.adapter_slot for each in sequences], np.int32), device)


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    """`rows` ascend, so they are often a run, which needs no copy."""
    run = tensor[rows[0] : rows[-1] + 1]
    if len(run) == len(rows) and run.data_ptr() % 16 == 0:
        return run  # Triton compiles anew for an unaligned pointer
    return tensor.index_select(0, upload(np.array(rows), tensor.device))
