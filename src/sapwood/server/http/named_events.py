"""Server-sent events that carry a name and end with no marker, as Responses and Messages send."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from sapwood.server.http.responses import EVENT_STREAM_HEADERS, encode, while_connected


def named_event(event: Mapping[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


class NamedEvents(Response):
    """Closes `events` as soon as the client leaves."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        self._events = events
        self.background = None
        self.status_code = 200
        self.raw_headers = list(EVENT_STREAM_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with suppress(ClientDisconnect):
            await while_connected(receive, self._relay(send))
            await send({"type": "http.response.body"})

    async def _relay(self, send: Send) -> None:
        async with aclosing(self._events):
            async for event in self._events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
