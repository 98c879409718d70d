"""Runs a job for a client and sends the outcome, as one JSON value or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Protocol

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from sapwood.engine.core import Core
from sapwood.engine.delta import Delta
from sapwood.engine.generation import Generation
from sapwood.engine.job import Job
from sapwood.server.errors import ANSWERED_ERRORS, Problem

_encode: Callable[[object], bytes] = msgspec.json.Encoder().encode


class Replies(Protocol):
    """One job's outcome in one API's shapes."""

    @property
    def job(self) -> Job: ...

    def whole(self, results: list[Delta]) -> object:
        """The reply of a job that does not stream."""

    def events(self, delta: Delta) -> Iterable[object]:
        """What a stream sends for each delta, in the order received."""


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


async def respond(request: Request, core: Core, replies: Replies) -> Response:
    generation = core.submit(replies.job)
    if replies.job.stream:
        return _EventStream(generation, replies)
    async with _while_connected(request.receive):
        results = await generation.async_results()
    if any(delta.logprobs or delta.prompt_logprobs for delta in results):
        # Thousands of positions take long enough to shape that other streams would notice.
        return json_response(await asyncio.to_thread(replies.whole, results))
    return json_response(replies.whole(results))


class _EventStream(Response):
    """Each event is one HTTP chunk: SGLang's `Runtime.async_generate` parses chunk by chunk."""

    def __init__(self, generation: Generation, replies: Replies) -> None:
        self._generation = generation
        self._replies = replies
        self.background = None
        self.status_code = 200
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds events back
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                async with _while_connected(receive):
                    await self._relay(send)
            except ClientDisconnect:
                return
            except ANSWERED_ERRORS as error:
                await send(_chunk(_encode(Problem.of(error).body(scope["path"]))))
        await send(_chunk(b"[DONE]"))
        await send({"type": "http.response.body"})

    async def _relay(self, send: Send) -> None:
        """The per-token path. While `send` waits for a slow reader, deltas merge in the engine."""
        events_of = self._replies.events
        async for delta in self._generation:
            for event in events_of(delta):
                await send(_chunk(_encode(event)))


def _chunk(data: bytes) -> Message:
    return {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": True}


@asynccontextmanager
async def _while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block, and raises ClientDisconnect, as soon as the client leaves."""

    async def expire_on_disconnect(deadline: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(expire_on_disconnect(deadline))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientDisconnect from None
