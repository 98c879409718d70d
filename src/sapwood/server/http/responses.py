"""Sends an outcome, as one JSON value or as server-sent events, for as long as the client stays."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sapwood.protocol.json import Json
from sapwood.server.http.errors import ANSWERED_ERRORS, Problem, is_anthropic, is_ollama
from sapwood.server.http.exchange import CLIENT_LEFT, note_failure

T = TypeVar("T")

JSON, SSE, NDJSON = "application/json", "text/event-stream", "application/x-ndjson"
encode: Callable[[object], bytes] = msgspec.json.Encoder().encode

_RETRY_AFTER_S = 1
_EVENT_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, media_type=JSON)


def problem_response(problem: Problem, path: str, more: Json | None = None) -> Response:
    note_failure(problem.status, problem.message)
    is_temporary = problem.status in (429, 503)
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if is_temporary else None
    return json_response(problem.body(path) | (more or {}), problem.status, headers)


def data_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def named_event(event: Mapping[str, Any]) -> bytes:
    """As Responses and Messages send them."""
    return b"event: %b\n%b" % (event["type"].encode(), data_event(encode(event)))


def json_line(content: object) -> bytes:
    return encode(content) + b"\n"


DONE = data_event(b"[DONE]")


def last_events(problem: Problem, path: str) -> list[bytes]:
    """Of a stream that is cut short."""
    note_failure(problem.status, problem.message)
    body = problem.body(path)
    if is_ollama(path):
        return [json_line(body)]
    return [named_event(body)] if is_anthropic(path) else [data_event(encode(body)), DONE]


class EventStream(Response):
    """Each event is one HTTP chunk: SGLang's `Runtime.async_generate` parses chunk by chunk."""

    def __init__(self, events: AsyncGenerator[bytes, None], media_type: str = SSE) -> None:
        """`events` is closed as soon as the client leaves."""
        self._events = events
        self._content_type = media_type + "; charset=utf-8" * (media_type == SSE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", self._content_type.encode()), *_EVENT_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await while_connected(receive, self._relay(send))
        except ClientDisconnect:
            note_failure(CLIENT_LEFT)
            return
        except ANSWERED_ERRORS as error:
            for event in last_events(Problem.of(error), scope["path"]):
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})

    async def _relay(self, send: Send) -> None:
        """The per-token path. While `send` waits for a slow reader, deltas merge in the engine."""
        async with aclosing(self._events):
            async for event in self._events:
                await send({"type": "http.response.body", "body": event, "more_body": True})


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work, and raises ClientDisconnect, as soon as the client leaves.

    The work has a task to itself. In the request's task, every token would wake it through all the
    coroutines of routing and middleware that lie above.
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
