"""Keeps requests from the model while its weights change, or its memory is released."""

from collections.abc import Callable

from sapwood.protocol.messages import Event, Load
from sapwood.protocol.request import Request
from sapwood.worker.loop import Worker


class UpdateBarrier:
    """Once it is closed and the worker is idle, nothing but opening it gives the worker work."""

    def __init__(self, worker: Worker, report: Callable[[list[Event]], None]) -> None:
        self._worker = worker
        self._report = report
        self._is_closed = False
        self._held: dict[int, Request] = {}  # by id
        self._resumes_on_opening = False

    def calls(self) -> dict[str, Callable[..., object]]:
        return {
            "close_barrier": self.close,
            "open_barrier": self.open,
            "load": self.load,
            "pause": self.pause,
            "resume": self.resume,
        }

    def submit(self, requests: list[Request]) -> None:
        if self._is_closed:
            self._held |= {request.id: request for request in requests}
        elif refusals := self._worker.submit(requests):
            self._report(refusals)

    def abort(self, request_ids: list[int]) -> list[Event]:
        held = [self._held.pop(each) for each in request_ids if each in self._held]
        return self._worker.abort(request_ids) + [Event(each.id, [], 0, "abort") for each in held]

    def close(self) -> bool:
        """Returns whether the earlier requests have ended, or are paused. No KV is then left."""
        self._is_closed = True
        if not self._worker.is_idle:
            return False
        while self._worker.scheduler.running:
            self._worker.scheduler.preempt_last()
        return self._worker.flush_cache()

    def open(self) -> None:
        held, self._held, self._is_closed = self._held, {}, False
        self.submit(list(held.values()))
        if self._resumes_on_opening:
            self.resume()

    def load(self) -> Load:
        load = self._worker.load()
        load.num_waiting += len(self._held)
        return load

    def pause(self, retract: bool) -> None:
        self._resumes_on_opening = False
        self._worker.pause(retract)

    def resume(self) -> None:
        self._resumes_on_opening = self._is_closed
        if not self._is_closed:
            self._worker.resume()
