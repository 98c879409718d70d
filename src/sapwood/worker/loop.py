"""The step loop: plan, forward, sample, commit.

With overlap, a step's forward pass is launched before the previous step is committed, so the
device always has work queued while the host thinks:

    host     plan n+1, launch it | wait for n, commit it, launch sample n+1 | plan n+2 ...
    device   ... forward n, sample n | forward n+1, sample n+1 | forward n+2 ...

Drafts change none of that. The device accepts them, and moves step n+1 on by as many tokens; the
host learns how many when it commits step n. Only a draft model, and the drafts of sequences that
the host steers, make it wait.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait

import torch

from sapwood.protocol.messages import Event, Load
from sapwood.protocol.request import Request
from sapwood.scheduler.aliases import Aliases
from sapwood.scheduler.draft import Draft
from sapwood.scheduler.scheduler import Drafts, Scheduler
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step
from sapwood.scheduler.step_time import StepWork
from sapwood.worker.drafts.speculator import Speculator
from sapwood.worker.execution.adapters import LOST
from sapwood.worker.execution.encoder_cache import EncoderCache
from sapwood.worker.execution.executor import Executor
from sapwood.worker.requests import as_checkpoint_says
from sapwood.worker.sampling.grammars import Advance, CompiledGrammar
from sapwood.worker.sampling.head import Head, StepOutput
from sapwood.worker.sampling.verification import Verification
from sapwood.worker.stopwatch import Stopwatch
from sapwood.worker.tiers.lower import LowerTiers

logger = logging.getLogger(__name__)

_COMPILE_WAIT_S = 0.001  # with nothing else to do, between looks for commands


class Worker:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        head: Head,
        *,
        overlap: bool,
        max_grouped_tokens: int,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.runner = runner = executor.runner
        self.head = head
        self.grammars = head.sampler.grammars
        self.overlap = overlap
        self.speculator: Speculator | None = None
        self.tiers: LowerTiers | None = None
        self._config = runner.model.config
        self._max_grouped_tokens = max_grouped_tokens
        self._aliases = Aliases()
        self._encoder_cache = EncoderCache(runner.model, runner.device, runner.adapters)
        self._compiling: dict[int, tuple[Sequence, Future[CompiledGrammar]]] = {}  # by request id
        self._in_flight: StepOutput | None = None
        self._timing: tuple[StepWork, Stopwatch] | None = None  # of the step in flight
        self._is_paused = False

    @property
    def is_idle(self) -> bool:
        """Whether only a command can give it anything to do."""
        has_work = self.scheduler.running or self.scheduler.waiting or self._compiling
        return not self._in_flight and (self._is_paused or not has_work)

    def sequence_of(self, request: Request) -> Sequence:
        return Sequence(as_checkpoint_says(request, self._config), self._config.rope, self._aliases)

    def submit(self, requests: list[Request]) -> list[Event]:
        """Returns the events of those that it must refuse."""
        refusals = []
        for request in requests:
            if request.adapter and request.adapter not in (self.runner.adapters or ()):
                refusals.append(Event(request.id, [], 0, "refused", error=LOST))
                continue
            sequence = self.sequence_of(request)
            if request.grammar:
                self._compiling[request.id] = sequence, self.grammars.prepare(sequence)
            else:
                self.scheduler.add(sequence)
        return refusals

    def abort(self, request_ids: list[int]) -> list[Event]:
        for request_id in self._compiling.keys() & request_ids:
            self.scheduler.add(self._compiling.pop(request_id)[0])
        found = map(self.scheduler.find, request_ids)
        return self._report([self.scheduler.end(each, "abort") for each in found if each])

    def pause(self, retract: bool) -> None:
        """Plans no more steps. Retracted requests give up their pages, and wait again."""
        self._is_paused = True
        while retract and self.scheduler.running:
            self.scheduler.preempt_last()

    def resume(self) -> None:
        self._is_paused = False

    def load(self) -> Load:
        load = self.scheduler.load()
        load.num_waiting += len(self._compiling)
        load.num_encoded_spans = self._encoder_cache.num_encoded
        if self.tiers:
            self.tiers.count(load)
        if self.speculator:
            load.num_head_tokens_tried = self.speculator.num_tried["head"]
            load.num_head_tokens_accepted = self.speculator.num_accepted["head"]
        return load

    def flush_cache(self) -> bool:
        load = self.load()
        if load.num_running or (load.num_waiting and not self._is_paused):
            return False
        if self.tiers:
            self.tiers.save_all()
        self.scheduler.cache.flush()
        self._encoder_cache.clear()
        if self.tiers:
            self.tiers.flush()
        return True

    @torch.inference_mode()
    def step(self) -> list[Event]:
        events = self._admit_compiled() if self._compiling else []
        drafts = self._draft(self.speculator, events) if self.speculator else {}
        if self._is_paused or (step := self.scheduler.next_step(drafts)) is None:
            return self._report(events + self._pass_step())
        if self.tiers:
            self.tiers.dispatch()
        self.runner.lulls.end()
        try:
            page_size = self.scheduler.cache.page_size
            plan = step.plan(
                page_size, max_grouped_tokens=self._max_grouped_tokens, causal=self._config.causal
            )
            spans = self._encoder_cache.of_step(step, plan)
            work = self.scheduler.pacer.work_to_time(plan)
            stopwatch = Stopwatch(self.runner.device) if work else None
            hidden = self.executor.forward(plan, step.output_indices(plan), spans)
            events += self._commit()
            if spans and spans.failed:
                events += self._fail(spans.failed, "the vision tower failed: send a smaller image")
            self._in_flight = self.head.launch(step, hidden)
            if work and stopwatch:
                stopwatch.stop()
                self._timing = work, stopwatch
            if (verification := self._in_flight.verification) and verification.steered:
                self._verify_steered(verification, events)
        except Exception as error:
            return self._report(events + self._commit() + self._abandon(step, error))
        return self._report(events if self.overlap else events + self._commit())

    def _pass_step(self) -> list[Event]:
        """Nothing can run just now, perhaps only because prefixes are on their way."""
        if self.tiers:
            self.tiers.dispatch()
            if self.scheduler.waiting and not self._in_flight:
                self.tiers.wait()
        return self._commit()

    def _draft(self, speculator: Speculator, events: list[Event]) -> Drafts:
        """It may have to commit the step in flight, and then adds to `events`."""
        scheduler = self.scheduler
        orders = speculator.choose(scheduler.running.values(), scheduler.policy.token_budget)
        if not orders or self._is_paused:
            return {}
        if speculator.needs_latest(orders):
            events += self._commit()
        return speculator.draft(orders)

    def _verify_steered(self, verification: Verification, events: list[Event]) -> None:
        """Samples position by position for as long as a draft holds, and adds to `events`.

        Each sample is committed before the next, as in plain decoding. So penalties, grammars and
        processors see what they would have seen, and nothing is ever rolled back.
        """
        events += self._commit()
        holding = verification.steered_tokens()
        while holding := {draft: own for draft, own in holding.items() if draft.follow(own)}:
            self._in_flight = self.head.launch_steered(verification, list(holding))
            for event in self._commit():
                event.is_drafted = True
                events.append(event)
        verification.overrule(self.executor)
        if self.speculator:
            self.speculator.learn(verification.steered)

    def _admit_compiled(self) -> list[Event]:
        """What a grammar forces at its start is computed along with the prompt."""
        if not (self.scheduler.running or self.scheduler.waiting or self._in_flight):
            futures = {future for _, future in self._compiling.values()}
            wait(futures, _COMPILE_WAIT_S, FIRST_COMPLETED)
        events = []
        for sequence in [each for each, future in self._compiling.values() if future.done()]:
            del self._compiling[sequence.request.id]
            self.scheduler.add(sequence)
            opening = self.grammars.opening(sequence)
            if opening.token_ids or opening.finish:
                events.append(self._advance(sequence, sequence.event([]), opening))
        return events

    def _commit(self) -> list[Event]:
        """Waits for the step in flight, and gives each sequence what it produced."""
        output, self._in_flight = self._in_flight, None
        events, accepted = self._wait(output) if output else ([], {})
        if self._timing:
            (work, stopwatch), self._timing = self._timing, None
            self.scheduler.pacer.times.learn(work, stopwatch.seconds())
        for draft, count in accepted.items():
            draft.accept(count)
        if accepted and self.speculator:
            self.speculator.learn(accepted)
        # A finished one has been aborted since, or has ended within its draft.
        return [self._give(each, event) for each, event in events if not each.finished]

    def _wait(self, output: StepOutput) -> tuple[list[tuple[Sequence, Event]], dict[Draft, int]]:
        self.runner.lulls.begin()
        result = output.wait()
        self.runner.lulls.end()
        return result

    def _give(self, sequence: Sequence, event: Event) -> Event:
        if event.finish and event.error:
            if self.tiers and event.finish == "error":
                self.tiers.traffic.spoil(sequence)
            self.scheduler.end(sequence, event.finish)
            if event.finish == "error":  # 0 x NaN is NaN, so earlier tokens may be spoiled too
                self.scheduler.cache.flush()
            return event
        if event.token_ids and sequence.request.grammar:
            if event.logprobs:
                event.logprobs[0].is_forced = self.grammars.is_forced(sequence)
            return self._advance(sequence, event, self.grammars.advance(sequence, *event.token_ids))
        return self.scheduler.commit(sequence, event) if event.token_ids or event.finish else event

    def _advance(self, sequence: Sequence, event: Event, advance: Advance) -> Event:
        if advance.problem:
            return self.scheduler.end(sequence, "refused", f"the constraint {advance.problem}")
        num_sampled = len(event.token_ids)
        event.token_ids, event.finish = advance.token_ids, advance.finish
        self.scheduler.commit(sequence, event)
        event.num_jumped = max(0, len(event.token_ids) - num_sampled)
        return event

    def _report(self, events: list[Event]) -> list[Event]:
        for event in events:
            if event.finish:
                self.grammars.forget(event.request_id)
                if self.speculator:
                    self.speculator.forget(event.request_id)
        if not self._in_flight:
            self.runner.lulls.begin()
        if self.tiers:
            self.tiers.settle(is_in_flight=self._in_flight is not None)
        return events

    def _abandon(self, step: Step, error: Exception) -> list[Event]:
        """Fails a step's requests and no others, unless the device itself is lost."""
        if self.runner.device.type == "cuda":
            torch.cuda.synchronize()
        logger.error("A step failed, and its requests with it.", exc_info=error)
        message = f"the step that computed this request failed ({type(error).__name__})"
        return self._fail(step.sequences, message)

    def _fail(self, sequences: Iterable[Sequence], message: str) -> list[Event]:
        events = [self.scheduler.end(s, "error", message) for s in sequences if not s.finished]
        self.scheduler.cache.flush()  # their step has published pages that hold nothing usable
        return events
