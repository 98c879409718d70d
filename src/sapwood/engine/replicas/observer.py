"""How metrics and logs learn what requests do."""

from collections.abc import Iterable
from typing import Protocol

from sapwood.engine.inputs.job import Job
from sapwood.protocol.messages import Event, FinishReason


class Observer(Protocol):
    """Called on many threads at once, for every token: so it must be quick, and never raise."""

    def began(self, request_id: int, job: Job, index: int, replica: int) -> None:
        """The job's choice `index` is about to be sent to that replica's worker."""

    def stepped(self, gains: Iterable[list[Event]]) -> None:
        """For some requests, the events that each took from one step: none past a stop string."""

    def ended(self, request_id: int, finish: FinishReason) -> None:
        """Once for each `began`. A request that moves to another replica ends, and begins again."""
