"""Makes rank 0's runner and model announce each call, so the step loop knows nothing of ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from sapwood.kernels.backend import Backend
from sapwood.protocol.messages import Call
from sapwood.protocol.plan import Ints, Plan
from sapwood.worker.calls import Calls, attempt
from sapwood.worker.execution.encoder_cache import SpanInputs
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.ranks.agreement import OTHER_RANK
from sapwood.worker.ranks.group import BrokenGroup, RankGroup
from sapwood.worker.ranks.orders import Forward, ForwardInputs, Logits, Prepare, Warm


def lead(group: RankGroup, runner: ModelRunner) -> None:
    """Changes `runner` and its model in place. Returns once every rank has loaded its shard."""
    model, collectives = runner.model, runner.model.collectives
    own_forward, own_logits = runner.forward, model.logits
    assert collectives is not None

    @contextmanager
    def together(order: object) -> Iterator[None]:
        group.send(order)
        try:
            yield
        except Exception as error:  # the others may be waiting in a collective
            raise BrokenGroup(f"{type(error).__name__}: {error}") from error

    def forward(plan: Plan, output_indices: Ints | None, spans: SpanInputs | None = None) -> Tensor:
        positions, has_features = (
            (spans.positions, bool(spans.features)) if spans else (None, False)
        )
        with together(Forward.of(ForwardInputs(plan, output_indices, positions, has_features))):
            return own_forward(plan, output_indices, spans)

    def logits(hidden: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        with together(Logits(len(hidden), adapter_slots is not None)):
            if adapter_slots is not None:
                collectives.broadcast(adapter_slots)
            return own_logits(collectives.broadcast(hidden.contiguous()), adapter_slots)

    runner.forward = forward  # type: ignore[method-assign]
    model.logits = logits  # type: ignore[method-assign]
    group.share()


@contextmanager
def warming_together(
    group: RankGroup | None, runner: ModelRunner, backend: Backend
) -> Iterator[Backend]:
    """Inside, the others compile, dummy_run and capture when rank 0 does."""
    if group is None:
        yield backend
        return

    def warm(method: Literal["dummy_run", "capture"], *arguments: Any, **keywords: Any) -> Any:
        group.send(Warm(method, arguments, keywords))
        return getattr(ModelRunner, method)(runner, *arguments, **keywords)

    @contextmanager
    def preparing() -> Iterator[None]:
        assert backend.preparing is not None
        group.send(Prepare(begins=True))
        with backend.preparing():
            yield
            group.send(Prepare(begins=False))
        group.share()  # compiling can take longer than a collective may

    runner.dummy_run = partial(warm, "dummy_run")  # type: ignore[method-assign]
    runner.capture = partial(warm, "capture")  # type: ignore[method-assign]
    yield replace(backend, preparing=preparing if backend.preparing else None)
    del runner.dummy_run, runner.capture  # later, a call has each rank capture by itself


def lead_calls(group: RankGroup, calls: Calls) -> Calls:
    def on_every_rank(method: str, *arguments: Any) -> object:
        group.send(Call(method, arguments))
        reply = attempt(calls[method], arguments)
        if errors := [error for error in (reply.error, *group.answers()) if error is not None]:
            raise ValueError(min(errors, key=lambda error: error == OTHER_RANK))
        return reply.value

    return {method: partial(on_every_rank, method) for method in calls}
