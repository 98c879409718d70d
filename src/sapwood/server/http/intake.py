"""Keeps slow kinds of request from using up the memory and the threads that others need."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable
from http import HTTPStatus
from typing import Any, Literal, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

T = TypeVar("T")
# What makes a call slow: a large body, downloads and decoders, a compiler, or waiting on workers.
Slow = Literal["large", "media", "grammar", "workers"]

LARGE_BYTES = 256 << 10
MAX_FULL_BODIES = 16  # as much memory as that many bodies of the largest size
MAX_SILENCE_S = 75

_AT_ONCE = {"large": max(2, (os.cpu_count() or 1) // 2), "media": 16, "grammar": 32, "workers": 40}
NUM_THREADS = 64 + sum(_AT_ONCE.values())  # so that some are always left; each starts when needed


class Intake:
    """A request is known by its task, which the HTTP server makes for it alone."""

    def __init__(self, max_body_mb: int) -> None:
        self._turns = {name: asyncio.Semaphore(count) for name, count in _AT_ONCE.items()}
        self._max_body_bytes = max_body_mb << 20
        self._large: dict[asyncio.Task[Any] | None, int] = {}  # their bytes so far

    async def run(self, work: Callable[..., T], *arguments: Any, slow: Slow | None = None) -> T:
        """In a thread. Slow work takes turns with the rest of its kind."""
        if slow in (None, "grammar") and asyncio.current_task() in self._large:
            slow = "large"
        if slow is None:
            return await asyncio.to_thread(work, *arguments)
        async with self._turns[slow]:
            return await asyncio.to_thread(work, *arguments)

    async def chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        """The body as it arrives, up to --max-body-mb."""
        self._check_size(int(request.headers.get("content-length", 0)))
        stream, num_bytes = request.stream(), 0
        while True:
            try:
                async with asyncio.timeout(MAX_SILENCE_S):
                    chunk = await anext(stream, None)
            except TimeoutError:
                message = f"body: nothing more arrived for {MAX_SILENCE_S} s"
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
            if chunk is None:
                return
            num_bytes += len(chunk)
            self.hold(num_bytes)
            yield chunk

    def hold(self, num_bytes: int) -> None:
        """Counts what has arrived of the current request's body, until that request ends."""
        self._check_size(num_bytes)
        if num_bytes > LARGE_BYTES and (task := asyncio.current_task()):
            if task not in self._large:
                task.add_done_callback(self._large.pop)
            self._large[task] = num_bytes

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_body_bytes:
            message = f"body: larger than the limit of {self._max_body_bytes} bytes (--max-body-mb)"
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        if num_bytes > LARGE_BYTES:
            others_bytes = sum(self._large.values()) - self._large.get(asyncio.current_task(), 0)
            if others_bytes + num_bytes > MAX_FULL_BODIES * self._max_body_bytes:
                message = "body: too many large requests are under way: try again shortly"
                raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message)
