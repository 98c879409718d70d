"""Reads a request's JSON, within limits."""

import asyncio
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import HTTPException, Request

from sapwood.protocol.errors import RequestError

MAX_DEPTH = 64  # keeps all later code that walks a value far from Python's recursion limit
_QUICK_BYTES = 4 << 10  # such a body parses in less time than a thread takes to answer

Body = dict[str, Any]


async def read_body(request: Request, *, may_be_empty: bool = False) -> Body:
    """The result holds only finite numbers and valid Unicode: msgspec decodes nothing else."""
    raw = bytearray()
    async for chunk in chunks(request):
        raw += chunk
    if not raw and may_be_empty:
        return {}
    return parse(raw) if len(raw) <= _QUICK_BYTES else await asyncio.to_thread(parse, raw)


async def chunks(request: Request) -> AsyncIterator[bytes]:
    """The body as it arrives, up to --max-body-mb."""
    limit_mb = request.app.state.max_body_mb
    _check_size(int(request.headers.get("content-length", 0)), limit_mb)
    num_bytes = 0
    async for chunk in request.stream():
        num_bytes += len(chunk)
        _check_size(num_bytes, limit_mb)
        yield chunk


def _check_size(num_bytes: int, limit_mb: int) -> None:
    if num_bytes > limit_mb << 20:
        message = f"body: larger than the limit of {limit_mb << 20} bytes (--max-body-mb)"
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def parse(raw: bytes | bytearray) -> Body:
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
