"""Reads a request's JSON, within limits."""

import asyncio
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import HTTPException, Request

from sapwood.protocol.errors import RequestError
from sapwood.server.intake import Intake, lane_of

MAX_DEPTH = 64  # keeps all later code that walks a value far from Python's recursion limit
MAX_PARTS = 1 << 21  # strings, lists and objects: each takes some twenty times its bytes, parsed
MAX_SILENCE_S = 75
_QUICK_BYTES = 4 << 10  # such a body parses in less time than a thread takes to answer
_PIECE_BYTES = 1 << 18  # other threads get the GIL between pieces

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
    if len(raw) > 2 * MAX_PARTS and _has_too_many_parts(raw):
        raise RequestError("body", f"holds more than {MAX_PARTS} strings, lists and objects")
    too_deep = RequestError("body", f"nested more than {MAX_DEPTH} levels deep")
    try:
        body = msgspec.json.decode(raw)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError("body", f"not valid JSON ({error})") from None
    if not isinstance(body, dict):
        raise RequestError("body", "must be a JSON object")
    # Counting brackets spares most bodies the walk, and above all long lists of token ids.
    if raw.count(b"[") + raw.count(b"{") > MAX_DEPTH and _depth(body) > MAX_DEPTH:
        raise too_deep
    return body


def _has_too_many_parts(raw: bytes | bytearray) -> bool:
    """Counts without building anything. Brackets within strings are text."""
    num_quotes = num_brackets = 0
    carried = b""  # a backslash whose partner begins the next piece
    for start in range(0, len(raw), _PIECE_BYTES):
        piece = (carried + raw[start : start + _PIECE_BYTES]).replace(b"\\\\", b"  ")
        carried = b"\\" * piece.endswith(b"\\")
        runs = piece.replace(b'\\"', b"").split(b'"')
        outside = b"".join(runs[num_quotes % 2 :: 2])
        num_quotes += len(runs) - 1
        num_brackets += outside.count(b"[") + outside.count(b"{")
        if num_quotes // 2 + num_brackets > MAX_PARTS:
            return True
    return False


def _depth(body: Body) -> int:
    depth = 0
    level: list[Any] = [body]
    while level:
        depth += 1
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in (dict, list)
        ]
    return depth
