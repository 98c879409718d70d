"""Runs a job for a client and sends the outcome, as one JSON value or as server-sent events."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Protocol, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.engine.core import Core
from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Generation
from sapwood.server.http.errors import ANSWERED_ERRORS, Problem

T = TypeVar("T")

encode: Callable[[object], bytes] = msgspec.json.Encoder().encode
EVENT_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)
_RETRY_AFTER_S = 1
_DIRECT_SEND = "sapwood.direct_send"


class Replies(Protocol):
    """One job's outcome in one API's shapes."""

    @property
    def job(self) -> Job: ...

    def whole(self, results: list[Delta]) -> object:
        """The reply of a job that does not stream."""

    def events(self, delta: Delta) -> Iterable[bytes]:
        """The JSON that a stream sends for each delta, in the order received."""


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, media_type="application/json")


def problem_response(problem: Problem, path: str) -> Response:
    is_temporary = problem.status in (429, 503)
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if is_temporary else None
    return json_response(problem.body(path), problem.status, headers)


def with_direct_send(app: ASGIApp) -> ASGIApp:
    """Lets events bypass the three coroutines that Starlette wraps around the server's `send`."""

    async def remember_send(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_DIRECT_SEND] = send
        await app(scope, receive, send)

    return remember_send


async def respond(request: Request, core: Core, replies: Replies) -> Response:
    generation = core.submit(replies.job)
    if replies.job.stream:
        await first_news(request, generation)
        return _EventStream(generation, replies)
    results = await results_of(request, generation)
    if any(delta.logprobs or delta.prompt_logprobs for delta in results):
        # Thousands of positions take long enough to shape that other streams would notice.
        return json_response(await asyncio.to_thread(replies.whole, results))
    return json_response(replies.whole(results))


async def first_news(request: Request, generation: Generation) -> None:
    """A stream's 200 waits for this. Until then a failure has a status, on which clients retry."""
    try:
        await while_connected(request.receive, generation.has_next())
    except BaseException:
        generation.close()
        raise


async def results_of(request: Request, generation: Generation) -> list[Delta]:
    """Waits for a job that does not stream. A client that leaves aborts it."""
    with generation:
        return await while_connected(request.receive, generation.async_results())


class _EventStream(Response):
    """Each event is one HTTP chunk: SGLang's `Runtime.async_generate` parses chunk by chunk."""

    def __init__(self, generation: Generation, replies: Replies) -> None:
        self._generation = generation
        self._replies = replies
        self.background = None
        self.status_code = 200
        self.raw_headers = list(EVENT_STREAM_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await while_connected(receive, self._relay(scope[_DIRECT_SEND]))
            except ClientDisconnect:
                return
            except ANSWERED_ERRORS as error:
                await send(_chunk(encode(Problem.of(error).body(scope["path"]))))
        await send(_chunk(b"[DONE]"))
        await send({"type": "http.response.body"})

    async def _relay(self, send: Send) -> None:
        """The per-token path. While `send` waits for a slow reader, deltas merge in the engine."""
        events_of = self._replies.events
        async for delta in self._generation:
            for event in events_of(delta):
                await send(_chunk(event))


def _chunk(data: bytes) -> Message:
    return {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": True}


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work, and raises ClientDisconnect, as soon as the client leaves.

    The work has a task to itself. In the request's task, every token would wake it through the
    twenty or so coroutines of routing and middleware that lie above.
    """
    working, leaving = asyncio.create_task(work), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
