"""Keeps one tenant, or one slow kind of request, from using up others' memory and threads."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from http import HTTPStatus
from typing import Any, Literal, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from sapwood.protocol.tenants import ANONYMOUS

T = TypeVar("T")
# What makes a call slow: a large body, downloads and decoders, a compiler, or waiting on workers.
Slow = Literal["large", "media", "grammar", "workers"]

LARGE_BYTES = 256 << 10
MAX_FULL_BODIES = 16  # as much memory as that many bodies of the largest size
MAX_SILENCE_S = 75

_AT_ONCE: dict[Slow | None, int] = {
    None: 48,
    "large": max(2, (os.cpu_count() or 1) // 2),
    "media": 16,
    "grammar": 32,
    "workers": 40,
}
NUM_THREADS = 16 + sum(_AT_ONCE.values())  # so that some are always left; each starts when needed


class Intake:
    """A request is known by its task, which the HTTP server makes for it alone."""

    def __init__(self, max_body_mb: int, num_tenants: int = 1) -> None:
        self._turns = _turns()
        # A tenant waits in its own line first, so the common line holds few of its requests.
        self._own_turns: dict[str, dict[Slow | None, asyncio.Semaphore]] = defaultdict(_turns)
        self._num_tenants = max(1, num_tenants)
        self._max_body_bytes = max_body_mb << 20
        self._large: dict[asyncio.Task[Any] | None, tuple[str, int]] = {}  # tenant, bytes so far

    async def run(
        self,
        work: Callable[..., T],
        *arguments: Any,
        slow: Slow | None = None,
        tenant: str = ANONYMOUS,
    ) -> T:
        """In a thread. Work takes turns with the rest of its kind."""
        if slow in (None, "grammar") and asyncio.current_task() in self._large:
            slow = "large"
        async with self._own_turns[tenant][slow], self._turns[slow]:
            return await asyncio.to_thread(work, *arguments)

    async def chunks(
        self, request: Request, tenant: str = ANONYMOUS
    ) -> AsyncGenerator[bytes, None]:
        """The body as it arrives, up to --max-body-mb."""
        self._check_size(int(request.headers.get("content-length", 0)), tenant)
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
            self.hold(num_bytes, tenant)
            yield chunk

    def hold(self, num_bytes: int, tenant: str = ANONYMOUS) -> None:
        """Counts what has arrived of the current request's body, until that request ends."""
        self._check_size(num_bytes, tenant)
        if num_bytes > LARGE_BYTES and (task := asyncio.current_task()):
            if task not in self._large:
                task.add_done_callback(self._large.pop)
            self._large[task] = tenant, num_bytes

    def _check_size(self, num_bytes: int, tenant: str) -> None:
        if num_bytes > self._max_body_bytes:
            message = f"body: larger than the limit of {self._max_body_bytes} bytes (--max-body-mb)"
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        if num_bytes > LARGE_BYTES:
            held = (self._large | {asyncio.current_task(): (tenant, num_bytes)}).values()
            own_bytes = sum(size for owner, size in held if owner == tenant)
            limit = MAX_FULL_BODIES * self._max_body_bytes
            if sum(size for _, size in held) > limit and own_bytes > limit // self._num_tenants:
                message = "body: too many large requests are under way: try again shortly"
                raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message)


def _turns() -> dict[Slow | None, asyncio.Semaphore]:
    return {kind: asyncio.Semaphore(count) for kind, count in _AT_ONCE.items()}
