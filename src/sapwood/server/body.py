"""Reads a request's JSON, within limits."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import HTTPException, Request

from sapwood.protocol.errors import RequestError

MAX_BODY_BYTES = 64 << 20
MAX_DEPTH = 64  # keeps all later code that walks a value far from Python's recursion limit
_QUICK_BYTES = 4 << 10  # such a body parses in less time than a thread takes to answer

Body = dict[str, Any]


async def read_body(request: Request) -> Body:
    """The result holds only finite numbers and valid Unicode: msgspec decodes nothing else."""
    _check_size(int(request.headers.get("content-length", 0)))
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        _check_size(len(raw))
    return _parse(raw) if len(raw) <= _QUICK_BYTES else await asyncio.to_thread(_parse, raw)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        message = f"body: larger than the limit of {MAX_BODY_BYTES} bytes"
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _parse(raw: bytearray) -> Body:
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
