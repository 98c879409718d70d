"""Keeps slow kinds of request from using up the memory and the threads that others need."""

import asyncio
import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from fastapi import HTTPException

T = TypeVar("T")

LARGE_BYTES = 256 << 10
MAX_FULL_BODIES = 16  # as much memory as that many bodies of the largest size
_OVERLAP_BYTES = 64
_NUM_THREADS = 64  # some only wait; each starts when first needed
_LANE_THREADS = {"large": max(2, (os.cpu_count() or 1) // 2), "media": 16, "grammar": 32}
# Guesses, in every API's spelling, at requests that wait for a download, a decoder or a compiler.
_IS_SET = rb'"\s*:\s*(?:"[^"]|\{|\[[^\]])'
_MEDIA = re.compile(rb'"(?:image|video)(?:"|_(?:data|url)%b)' % _IS_SET)
_GRAMMAR = re.compile(
    rb'"(?:regex|(?:json_)?schema|ebnf|structural_tag|structures|tools)' + _IS_SET
)


def lane_of(body: bytes | bytearray) -> str | None:
    starts = range(0, len(body), LARGE_BYTES)  # a search holds the GIL
    if any(_MEDIA.search(body, start, start + LARGE_BYTES + _OVERLAP_BYTES) for start in starts):
        return "media"
    if len(body) > LARGE_BYTES:
        return "large"
    return "grammar" if _GRAMMAR.search(body) else None


class Intake(ThreadPoolExecutor):
    """The event loop's executor, behind `asyncio.to_thread`. Slow kinds of request get lanes.

    A request is known by its task, which the HTTP server makes for it alone.
    """

    def __init__(self, max_body_mb: int) -> None:
        super().__init__(_NUM_THREADS, "sapwood")
        self._lanes = {
            name: ThreadPoolExecutor(count, f"sapwood-{name}")
            for name, count in _LANE_THREADS.items()
        }
        self._lane_names: WeakKeyDictionary[asyncio.Task[Any], str] = WeakKeyDictionary()
        self._max_body_bytes = max_body_mb << 20
        self._large: dict[asyncio.Task[Any] | None, int] = {}  # their bytes so far

    def check_size(self, num_bytes: int) -> None:
        """Whether the current request's body may grow to that size."""
        if num_bytes > self._max_body_bytes:
            message = f"body: larger than the limit of {self._max_body_bytes} bytes (--max-body-mb)"
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        if num_bytes > LARGE_BYTES:
            others_bytes = sum(self._large.values()) - self._large.get(asyncio.current_task(), 0)
            if others_bytes + num_bytes > MAX_FULL_BODIES * self._max_body_bytes:
                message = "body: too many large requests are under way: try again shortly"
                raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message)

    def hold(self, num_bytes: int) -> None:
        """Counts what has arrived of the current request's body, until that request ends."""
        self.check_size(num_bytes)
        if num_bytes > LARGE_BYTES and (task := asyncio.current_task()):
            if task not in self._large:
                task.add_done_callback(self._large.pop)
                self.assign("large")
            self._large[task] = num_bytes

    def assign(self, lane: str | None) -> None:
        """Chooses the threads of the current request."""
        if lane and (task := asyncio.current_task()):
            self._lane_names[task] = lane

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        task = asyncio.current_task()
        if task and (name := self._lane_names.get(task)):
            return self._lanes[name].submit(fn, *args, **kwargs)
        return super().submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for lane in self._lanes.values():
            lane.shutdown(wait, cancel_futures=True)
        super().shutdown(wait, cancel_futures=cancel_futures)
