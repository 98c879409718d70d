"""The step loop: plan, forward, sample, commit.

With overlap, a step's forward pass is launched before the previous step is committed, so the
device always has work queued while the host thinks:

    host     plan n+1, launch it | wait for n, commit it, launch sample n+1 | plan n+2 ...
    device   ... forward n, sample n | forward n+1, sample n+1 | forward n+2 ...
"""

import logging

import torch

from sapwood.protocol.messages import Event
from sapwood.protocol.request import Request
from sapwood.scheduler.scheduler import Scheduler
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step
from sapwood.worker.head import Head, Outcome
from sapwood.worker.runner import Runner

logger = logging.getLogger(__name__)

_NOT_FINITE = "the model's logits are not finite; if the dtype is float16, use bfloat16"


class Worker:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, head: Head, *, overlap: bool, group: bool
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.head = head
        self.overlap = overlap
        self._group = group
        self._in_flight: Outcome | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def submit(self, requests: list[Request]) -> None:
        rope = self.runner.model.config.rope
        for request in requests:
            self.scheduler.add(Sequence(request, rope.cache_key))

    def abort(self, request_ids: list[int]) -> list[Event]:
        found = map(self.scheduler.find, request_ids)
        return [self.scheduler.end(sequence, "abort") for sequence in found if sequence]

    def flush_cache(self) -> bool:
        if self.scheduler.running or self.scheduler.waiting:
            return False
        self.scheduler.cache.flush()
        return True

    @torch.inference_mode()
    def step(self) -> list[Event]:
        step = self.scheduler.plan()
        if step is None:
            return self._commit()
        events = []
        try:
            plan = step.plan(self.scheduler.cache.page_size, group=self._group)
            hidden = self.runner.forward(plan, step.output_indices(plan))
            events += self._commit()
            self._in_flight = self.head.launch(step, hidden)
        except Exception as error:
            return events + self._commit() + self._abandon(step, error)
        return events if self.overlap else self._commit()

    def _commit(self) -> list[Event]:
        """Waits for the step in flight, and gives each sequence what it produced."""
        outcome, self._in_flight = self._in_flight, None
        events = []
        for sequence, result in outcome.wait().items() if outcome else ():
            if sequence.finished:
                continue  # aborted since
            if not result.is_finite:
                events.append(self.scheduler.end(sequence, "error", _NOT_FINITE))
                # 0 x NaN is NaN, so it may have spoiled earlier tokens of its chunk, too.
                self.scheduler.cache.flush()
                continue
            if result.token_ids is None:
                event = sequence.event([])
            else:
                event = self.scheduler.commit(sequence, result.token_ids)
            event.logprobs, event.prompt_logprobs = result.logprobs, result.prompt_logprobs
            events.append(event)
        return events

    def _abandon(self, step: Step, error: Exception) -> list[Event]:
        """Fails a step's requests and no others, unless the device itself is lost."""
        if self.runner.device.type == "cuda":
            torch.cuda.synchronize()
        logger.error("A step failed, and its requests with it.", exc_info=error)
        message = f"the step that computed this request failed ({type(error).__name__})"
        events = [self.scheduler.end(s, "error", message) for s in step.sequences if not s.finished]
        self.scheduler.cache.flush()  # the step has published pages that it never wrote
        return events
