"""Runs the model on one rank or many, so that the step loop knows nothing of ranks.

Rank 0 announces each thing that it is about to do, and the others repeat it in `follow`.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from sapwood.kernels.backend import Backend
from sapwood.protocol.messages import Call, Joined
from sapwood.protocol.plan import Ints, Plan
from sapwood.protocol.request import Array
from sapwood.protocol.transfers import Transfers
from sapwood.worker.calls import Calls, attempt
from sapwood.worker.execution.encoder_cache import SpanInputs
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.ranks.agreement import OTHER_RANK
from sapwood.worker.ranks.group import BrokenGroup, RankGroup, Value
from sapwood.worker.ranks.orders import (
    Capture,
    DummyRun,
    Forward,
    ForwardInputs,
    Logits,
    Order,
    Prepare,
    Verify,
)


class Executor:
    def __init__(self, runner: ModelRunner, backend: Backend, group: RankGroup | None) -> None:
        """`runner` is this rank's own. Returns once every rank has made its executor."""
        self.runner = runner
        self.model = runner.model
        self.backend = backend
        self._group = group
        if group:
            group.share()

    def forward(
        self, plan: Plan, output_indices: Ints | None, spans: SpanInputs | None = None
    ) -> Tensor:
        if self._group is None:
            return self.runner.forward(plan, output_indices, spans)
        positions, features, _ = spans or (None, None, ())
        inputs = ForwardInputs(plan, output_indices, positions, bool(features))
        with self._in_step(Forward.of(inputs)):
            return self.runner.forward(plan, output_indices, spans)

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        if self._group is None:
            return self.model.logits(hidden, adapter_slots)
        with self._in_step(Logits(len(hidden), adapter_slots is not None)):
            return self._shared_logits(hidden.contiguous(), adapter_slots)

    def verify(self, checks: Ints, samples: Tensor | None) -> Tensor:
        """`Verifier.verify`"""
        if self._group is None:
            return self.runner.verifier.verify(checks, samples)
        with self._in_step(Verify(Array.of(checks))):
            return self.runner.verifier.verify(checks, samples)

    def dummy_run(self, num_tokens: int) -> Tensor:
        self._announce(DummyRun(num_tokens))
        return self.runner.dummy_run(num_tokens)

    def capture(self, sizes: list[int]) -> None:
        self._announce(Capture(sizes))
        self.runner.capture(sizes)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """`Backend.preparing`, if the backend has it."""
        assert self.backend.preparing is not None
        self._announce(Prepare(begins=True))
        with self.backend.preparing():
            yield
            self._announce(Prepare(begins=False))
        if self._group:
            self._group.share()  # compiling can take longer than a collective may

    def on_every_rank(self, calls: Calls) -> Calls:
        """Each gives rank 0's result, or the first refusal of any rank."""
        if (group := self._group) is None:
            return calls

        def call(method: str, *arguments: object) -> object:
            group.send(Call(method, arguments))
            reply = attempt(calls[method], arguments)
            if errors := [error for error in (reply.error, *group.answers()) if error is not None]:
                raise ValueError(min(errors, key=lambda error: error == OTHER_RANK))
            return reply.value

        return {method: partial(call, method) for method in calls}

    @torch.inference_mode()
    def follow(self, calls: Calls, on_joined: Callable[[], None]) -> NoReturn:
        """The life of every rank but the first."""
        group, runner, preparing = self._group, self.runner, ExitStack()
        assert group is not None
        nothing = torch.empty(0, dtype=self.model.weights.activation_dtype(), device=runner.device)
        while True:
            runner.lulls.begin()
            received = group.receive(Order)
            runner.lulls.end()
            match received:
                case Forward() as order:
                    inputs, spans = order.inputs(), None
                    if inputs.span_positions is not None:
                        # Rank 0 puts features in place. Here they only keep a step out of a graph.
                        features = (nothing, nothing) if inputs.has_features else None
                        spans = SpanInputs(inputs.span_positions, features)
                    runner.forward(inputs.plan, inputs.output_indices, spans)
                case Logits(num_rows, has_adapters):
                    hidden = nothing.new_empty(num_rows, self.model.config.hidden_size)
                    slots = nothing.new_empty(num_rows, dtype=torch.int32) if has_adapters else None
                    self._shared_logits(hidden, slots)
                case Verify(checks):
                    runner.verifier.verify(checks.numpy(), None)
                case Call(method, arguments):
                    group.send(Value(attempt(calls[method], arguments).error))
                case Transfers() as transfers:
                    assert runner.mover is not None
                    runner.mover.run(transfers)
                case DummyRun(num_tokens):
                    runner.dummy_run(num_tokens)
                case Capture(sizes):
                    runner.capture(sizes)
                case Prepare(begins=True):
                    assert self.backend.preparing is not None
                    preparing.enter_context(self.backend.preparing())
                case Prepare():
                    preparing.close()
                    group.share()
                case Joined():
                    if runner.device.type == "cuda":
                        torch.set_num_threads(1)
                    gc.freeze()
                    on_joined()

    def _shared_logits(self, hidden: Tensor, adapter_slots: Tensor | None) -> Tensor:
        """Of rank 0's arguments, which overwrite the others'."""
        collectives = self.model.collectives
        assert collectives is not None
        if adapter_slots is not None:
            collectives.broadcast(adapter_slots)
        return self.model.logits(collectives.broadcast(hidden), adapter_slots)

    def _announce(self, order: Order) -> None:
        if self._group:
            self._group.send(order)

    @contextmanager
    def _in_step(self, order: Order) -> Iterator[None]:
        self._announce(order)
        try:
            yield
        except Exception as error:  # the others may be waiting in a collective
            raise BrokenGroup(f"{type(error).__name__}: {error}") from error
