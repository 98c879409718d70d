"""A free-form tool takes one text. A model writes that as the only argument of a function."""

import json
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress

from sapwood.protocol.json import Json
from sapwood.text.parts import Arguments, CallStart, Part

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING_CHARACTERS = 256
# Whole characters of a JSON string: the first half of a surrogate pair waits for what follows.
_SETTLED = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])[^"\\]{4}'
    r'|\\u[^"\\]{4}(?:\\u[dD][c-fC-F][^"\\]{2}|(?=[^\\]|\\[^u]|\\u[^"\\]{4}))'
    r'|\\u(?=[^"\\]{0,3}["\\]))*+'
)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_SURROGATE = re.compile("[\ud800-\udfff]")


def input_schema(**keywords: str) -> Json:
    return {
        "type": "object",
        "properties": {"input": {"type": "string", **keywords}},
        "required": ["input"],
        "additionalProperties": False,
    }


def arguments_with(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class CustomCalls:
    """Of one turn. Gives each call to the tools of these names its text for `Arguments`."""

    def __init__(self, names: Set[str]) -> None:
        self.indices: set[int] = set()  # of those calls
        self._names = names
        self._open: tuple[int, _InputReader] | None = None

    def unwrapped(self, parts: Iterable[Part], *, is_last: bool) -> Iterator[Part]:
        for part in parts:
            if not (self._open and isinstance(part, Arguments)):
                yield from self._close()
                yield part
            elif text := self._open[1].add(part.text):
                yield Arguments(part.index, text)
            if isinstance(part, CallStart) and part.name in self._names:
                self.indices.add(part.index)
                self._open = part.index, _InputReader()
        if is_last:
            yield from self._close()

    def _close(self) -> Iterator[Part]:
        if self._open and (text := self._open[1].end()):
            yield Arguments(self._open[0], text)
        self._open = None


class _InputReader:
    """Takes a call's arguments as they arrive, and gives the text in them."""

    def __init__(self) -> None:
        self._held = ""
        self._is_inside = False
        self._others: list[str] = []  # arguments that do not begin as they should

    def add(self, arguments: str) -> str:
        if self._others:
            self._others.append(arguments)
            return ""
        if self._is_inside and self._held.startswith('"'):  # the text has ended
            return ""
        self._held += arguments
        if not self._is_inside:
            if not (opening := _OPENING.match(self._held)):
                self._others += [self._held] * (len(self._held) > _MAX_OPENING_CHARACTERS)
                return ""
            self._is_inside, self._held = True, self._held[opening.end() :]
        settled = _SETTLED.match(self._held)
        assert settled
        self._held = self._held[settled.end() :]
        return _unescaped(settled[0])

    def end(self) -> str:
        """The rest. A model may have misnamed the argument, or written the text bare."""
        if self._is_inside:
            return ""
        written = "".join(self._others) or self._held
        with suppress(ValueError, RecursionError, AttributeError):
            (text,) = json.loads(written, strict=False).values()
            if isinstance(text, str):
                return _SURROGATE.sub("\ufffd", text)
        return written


def _unescaped(text: str) -> str:
    """An escape that JSON lacks stays as it was written."""
    return _SURROGATE.sub("\ufffd", _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text))
