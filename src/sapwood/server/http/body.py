"""Reads a request's JSON, within limits."""

import asyncio
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException, Request

from sapwood.protocol.errors import RequestError
from sapwood.server.http.intake import Intake, lane_of
from sapwood.server.http.json_pieces import decode

MAX_SILENCE_S = 75
_QUICK_BYTES = 4 << 10  # such a body parses in less time than a thread takes to answer

Body = dict[str, Any]


async def read_body(request: Request, *, may_be_empty: bool = False) -> Body:
    """The result holds only finite numbers and valid Unicode: msgspec decodes nothing else."""
    raw = bytearray()
    async for chunk in chunks(request):
        raw += chunk
    if not raw and may_be_empty:
        return {}

    def read() -> tuple[Body, str | None]:
        return parse(raw), lane_of(raw)

    body, lane = read() if len(raw) <= _QUICK_BYTES else await asyncio.to_thread(read)
    request.app.state.intake.assign(lane)
    return body


async def chunks(request: Request) -> AsyncIterator[bytes]:
    """The body as it arrives, up to --max-body-mb."""
    intake: Intake = request.app.state.intake
    intake.check_size(int(request.headers.get("content-length", 0)))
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
        intake.hold(num_bytes)
        yield chunk


def parse(raw: bytes | bytearray) -> Body:
    try:
        body = decode(raw)
    except ValueError as error:
        raise RequestError("body", str(error)) from None
    if not isinstance(body, dict):
        raise RequestError("body", "must be a JSON object")
    return body
