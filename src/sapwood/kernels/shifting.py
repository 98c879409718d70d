"""Attention for steps whose positions only the device knows: see `Plan.max_shifts`."""

from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from sapwood.kernels.interface import Attend, AttentionBackend
from sapwood.protocol.plan import Plan


@runtime_checkable
class ShiftingAttention(AttentionBackend, Protocol):
    def shift(self, shifts: Tensor) -> None:
        """Moves the prepared step's tokens on, each by so many positions: int32 [tokens].

        A chunk's tokens move alike, and in all by no more than its `Plan.max_shifts`.
        """


def shifting(backend: AttentionBackend) -> ShiftingAttention:
    return backend if isinstance(backend, ShiftingAttention) else _ShiftedOnHost(backend)


class _ShiftedOnHost:
    """Lays a step out only once it has read the shifts, for which a CPU need not wait."""

    replayable = False
    _plan: Plan
    _attend: Attend

    def __init__(self, backend: AttentionBackend) -> None:
        self._backend = backend

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        if plan.max_shifts is None:
            return self._backend.prepare(plan, num_tokens, replayed=replayed)
        self._plan = plan
        return self._attend_shifted

    def shift(self, shifts: Tensor) -> None:
        plan, by_token = self._plan, shifts.cpu().numpy()
        starts, last_seen = plan.starts + by_token[plan.token_offsets], plan.last_seen
        if last_seen is not None:
            last_seen = last_seen + by_token[: len(last_seen)]
        self._plan = replace(plan, starts=starts, last_seen=last_seen, max_shifts=None)
        self._attend = self._backend.prepare(self._plan, len(shifts))

    def _attend_shifted(self, *args: Any, **options: Any) -> Tensor:
        return self._attend(*args, **options)
