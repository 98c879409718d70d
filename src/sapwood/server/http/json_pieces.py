"""Decodes JSON a piece at a time, within limits. The decoder holds the GIL while it runs.

One call on 64 MiB of token ids would stop every stream for 1.8 s. In pieces they wait 10 ms.

The text is cut before commas. Each piece is made whole by opening what was open at its start, and
closing what is open at its end. Marks at those edges show where it joins its neighbours:

    {"a": [1, 2], "b": 3}   cut at the first comma
    {"a": [1, END], END: 0}   and   {START: [0, 2], "b": 3}
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

MAX_DEPTH = 64  # keeps all later code that walks a value far from Python's recursion limit
MAX_PARTS = 1 << 21  # strings, lists and objects: each takes some twenty times its bytes, parsed
MAX_KEYS = 1 << 19  # of one object, which is checked in one go: twice a large vocabulary
_PIECE_BYTES = 1 << 17

_START, _END = secrets.token_hex(16), secrets.token_hex(16)  # which no client can know
_LIST, _OBJECT = b"[{"
_OPENING = {_LIST: b"[", _OBJECT: b'{"%b":' % _START.encode()}
_CLOSING = {_LIST: b',"%b"]' % _END.encode(), _OBJECT: b',"%b":0}' % _END.encode()}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# An escaped backslash, a pair of surrogates, or a lone one.
_ESCAPE = re.compile(rb"(?i)\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][0-9a-f]{2}))")


def decode(raw: bytes | bytearray) -> Any:
    """Raises ValueError, whose text says what is wrong with `raw`."""
    if len(raw) <= _PIECE_BYTES and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return _decode(raw, 0)
    whole, start, before = None, 0, b""
    still_open: list[Any] = []  # the lists and objects that `before` stands for, outermost first
    for end, after in [*_cuts(raw), (len(raw), b"")]:
        opening = b"".join([_OPENING[kind] for kind in before]) + b"0" * bool(before)
        closing = b"".join([_CLOSING[kind] for kind in reversed(after)])
        piece = _decode(opening + raw[start:end] + closing, start - len(opening))
        if not before:
            whole = piece
        for container in still_open:
            if isinstance(container, list):
                rest, piece = piece[1:], piece[0]
                container += rest
            else:
                rest, piece = piece, piece.pop(_START)
                container |= rest
                if len(container) > MAX_KEYS + (_END in container):
                    raise ValueError(f"has an object of more than {MAX_KEYS} keys")
        still_open, start, before = _unmark(whole, len(after)), end, after
    return whole


def _decode(text: bytes | bytearray, offset: int) -> Any:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(text)
    try:  # JavaScript leaves half of a pair where it cuts a text short
        return msgspec.json.decode(_ESCAPE.sub(lambda x: rb"\ufffd" if x[1] else x[0], text))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = re.sub(r"(?<=\(byte )\d+", lambda at: str(int(at[0]) + offset), str(error))
        raise ValueError(f"not valid JSON ({problem})") from None


def _unmark(container: Any, depth: int) -> list[Any]:
    path: list[Any] = []
    while len(path) < depth:
        if path:  # the last member, unless an object repeats a key
            members = container if isinstance(container, list) else container.values()
            container = next(filter(_is_marked, reversed(members)))
        del container[-1 if isinstance(container, list) else _END]
        path.append(container)
    return path


def _is_marked(value: Any) -> bool:
    if isinstance(value, list):
        return value[-1:] == [_END]
    return isinstance(value, dict) and _END in value


def _cuts(raw: bytes | bytearray) -> Iterator[tuple[int, bytes]]:
    """Places of commas, with the brackets open at each. Checks the limits, and builds nothing."""
    stack, num_quotes, num_containers = bytearray(), 0, 0
    start, has_ended = 0, False
    while start < len(raw):
        window = bytes(raw[start : start + _PIECE_BYTES]).replace(b"\\\\", b"  ")
        runs = window.replace(b'\\"', b"  ").split(b'"')
        in_strings = slice(1 - num_quotes % 2, None, 2)
        runs[in_strings] = map(bytes, map(len, runs[in_strings]))
        num_quotes += len(runs) - 1
        head, comma, tail = b" ".join(runs).rpartition(b",")
        for text in head, tail:
            for bracket in text.translate(None, _NOT_BRACKETS):
                if bracket in _OPENING:
                    stack.append(bracket)
                    num_containers += 1
                    if len(stack) > MAX_DEPTH:
                        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
                else:
                    del stack[-1:]
                    has_ended |= not stack  # whatever follows is the decoder's to refuse
            if comma and stack and not has_ended:
                yield start + len(head), bytes(stack)
            comma = b""
        if num_quotes // 2 + num_containers > MAX_PARTS:
            raise ValueError(f"holds more than {MAX_PARTS} strings, lists and objects")
        start += len(window) + window.endswith(b"\\")  # and what that escapes
