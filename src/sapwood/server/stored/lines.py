"""Reads a file of requests, one JSON object a line. A bad line spoils no other."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Annotated, BinaryIO, Literal

from msgspec import Meta

from sapwood.protocol.errors import RequestError, shown
from sapwood.protocol.json import Json
from sapwood.protocol.saved_text import UNDECODABLE, open_text
from sapwood.protocol.schema import convert
from sapwood.server.http.body import parse

Endpoint = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/generate"
]
_CustomId = Annotated[str, Meta(max_length=512)]
_BLANK = " \t\n\ufeff"  # files that were joined keep a byte order mark in the middle

# A line that is only a body goes to the route of the first of these fields that it has.
_URLS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/responses",
    "text": "/generate",
    "input_ids": "/generate",
}


@dataclass
class Line:
    number: int  # as an editor shows it
    id: str  # of its result: the same however the file was saved, and wherever the line moves
    custom_id: str | None = None
    url: str = ""  # an `Endpoint`, unless there is an error
    body: Json = field(default_factory=dict)
    error: RequestError | None = None
    given: Json | None = None  # a body alone, which may have fields that only its user reads


def read_texts(file: BinaryIO, max_characters: int) -> Iterator[str]:
    """Every line, stripped. Of one that is too long, only enough to show that."""
    text = open_text(file)
    try:
        pieces = iter(partial(text.readline, max_characters + 1), "")
        for piece in pieces:
            if len(piece.removesuffix("\n")) <= max_characters:
                yield piece.strip(_BLANK)
            else:
                yield piece
                next((rest for rest in pieces if rest.endswith("\n")), None)
    finally:
        if not file.closed:
            text.detach()  # or it would close the caller's file


def read_lines(
    file: BinaryIO, max_characters: int, id_salt: str, endpoint: str | None
) -> Iterator[Line]:
    """Without an `endpoint`, lines may go to any route, lack a `custom_id`, or be a body alone."""
    copies: Counter[bytes] = Counter()
    first_uses: dict[str, int] = {}
    for number, text in zip(count(1), read_texts(file, max_characters)):
        if not text:
            continue
        raw = text.encode(errors="replace")
        digest = hashlib.sha256(raw).digest()
        copies[digest] += 1
        identity = hashlib.sha256(digest + f"{copies[digest]} {id_salt!a}".encode())
        line = Line(number, f"batch_req_{identity.hexdigest()[:32]}")
        try:
            if len(text) > max_characters:
                limit = f"the limit of {max_characters} characters (--max-body-mb)"
                raise RequestError("request", f"longer than {limit}")
            if UNDECODABLE in text:
                raise RequestError("request", "not valid text: save the file as UTF-8")
            _fill(line, _parse(raw), endpoint, first_uses)
        except RequestError as error:
            line.error = error
        yield line


def _parse(raw: bytes) -> Json:
    try:
        return parse(raw)
    except RequestError as error:
        raise RequestError("request", error.problem) from None


def _fill(line: Line, request: Json, endpoint: str | None, first_uses: dict[str, int]) -> None:
    if is_alone := not (endpoint or request.keys() & {"method", "url", "body"}):
        line.given = request.copy()
    if (custom_id := request.pop("custom_id", None)) is not None or endpoint:
        if type(custom_id) is int and not endpoint:  # as pandas writes a column of numbers
            custom_id = str(custom_id)
        line.custom_id = convert(custom_id, _CustomId, "custom_id")
        first = first_uses.setdefault(custom_id, line.number)
        if first != line.number:
            raise RequestError("custom_id", f"is that of line {first}: give each line its own")
    elif type(own_id := request.get("id")) in (str, int):
        line.custom_id = str(own_id)
    if is_alone:
        request = {"body": request}

    if request.get("method") not in (None, "POST"):
        raise RequestError("method", f"must be POST, not {shown(request['method'])}")
    body = request.get("body")
    if not isinstance(body, dict):
        raise RequestError("body", f"must be an object, not {shown(body)}")
    if body.get("stream"):
        raise RequestError("stream", "a batch cannot stream: leave it out")
    url = request.get("url") or endpoint or next((_URLS[k] for k in _URLS if k in body), None)
    if url is None:
        raise RequestError("body", f"needs one of the fields {', '.join(_URLS)}")
    if endpoint and url != endpoint:
        raise RequestError("url", f"must be the batch's {endpoint}, not {shown(url)}")
    line.url, line.body = convert(url, Endpoint, "url"), body
