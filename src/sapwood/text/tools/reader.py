"""Reads the tool calls in an output, as it arrives. It parses, and never evaluates."""

import json
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sapwood.text.markup import Move, Scanner, Trimmer
from sapwood.text.parts import Arguments, CallStart, Text
from sapwood.text.tools.formats import ToolFormat
from sapwood.text.tools.values import literal, typed

_OUTSIDE = ("text", "gap")

Found = Iterator[Text | CallStart | Arguments]


@dataclass
class _PartialCall:
    name: str = ""
    index: int | None = None  # once it is known to call a declared tool, and has been announced
    key: str = ""
    closing: str = "{}"  # what its arguments still lack
    unsent: list[str] = field(default_factory=list)  # arguments may come before the name
    spacing: Trimmer = field(default_factory=lambda: Trimmer(trims=True))
    is_quoted: bool = False  # its arguments are JSON inside a JSON string


class CallReader:
    """Whatever is no call that the request allows is text. Without one, that is all, exactly."""

    def __init__(
        self,
        layout: ToolFormat,
        schemas: Mapping[str, Mapping[str, Any]],
        max_calls: int | None = None,
    ) -> None:
        self.num_calls = 0
        self.has_broken_call = False  # the output ended inside its last call's arguments
        self._layout, self._schemas, self._max_calls = layout, schemas, max_calls
        self._scanner = Scanner(layout.states)
        self._text = Trimmer()
        self._call = _PartialCall()
        self._field: list[str] = []  # the name, key or value being read
        self._markup: list[str] = []  # as written, since the last text or call
        self._follows_call = False  # so that markup only closes that call
        self._is_unsure = False  # a marker that is ordinary text too has led to no call yet

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> Found:
        """`is_cut`: the model had more to say, so an open call is not made to look whole."""
        for piece in self._scanner.add(text, is_last=is_last):
            yield from self._move(piece) if isinstance(piece, Move) else self._read(piece)
        if not is_last:
            return
        holds = self._scanner.state.holds
        if is_cut or self._scanner.is_nested or holds in ("key", "value", "literal"):
            self.has_broken_call = self._call.index is not None
            yield from self._send_unfinished(holds)
        elif holds not in _OUTSIDE:  # a closing marker may be the token that ends the output
            yield from self._end_call()
        yield from self._give_back()
        if spaces := self._text.flush():
            yield Text(spaces)

    def _read(self, text: str) -> Found:
        holds, call = self._scanner.state.holds, self._call
        if holds != "text" and call.index is None:
            self._markup.append(text)
        if holds == "text":
            yield from self._say(text)
        elif holds == "arguments":
            if text := call.spacing.add(text):
                call.is_quoted |= bool(call.closing) and text.startswith('"')
                call.closing = ""
                yield from self._send(text)
        elif holds not in ("gap", "call"):
            self._field.append(text)

    def _move(self, move: Move) -> Found:
        left, entered = move.left.holds, move.entered.holds
        yield from self._end_field(left)
        if left == "text" and entered == "text":
            self._text.trims |= bool(move.marker)
            return
        reopens = left not in _OUTSIDE and move.marker in self._layout.openers
        if reopens:  # what came before was a whole call, or only mentioned the marker
            yield from self._end_call()
        if left == "text":
            self._is_unsure = move.marker in self._layout.unsure
        if left == "text" or reopens or (left == "gap" and entered not in _OUTSIDE):
            self._follows_call = False
        if self._call.index is None:
            self._markup.append(move.marker)
        if entered in _OUTSIDE and left not in _OUTSIDE and not reopens:
            yield from self._end_call()
        yield from self._give_back() if entered == "text" else self._announce()

    def _end_field(self, holds: str) -> Found:
        call, text = self._call, "".join(self._field)
        self._field.clear()
        if holds == "name" and call.index is None:
            call.name = text.strip()
        elif holds == "key":
            call.key = text.strip()
        elif holds in ("value", "literal"):
            schema = self._schemas.get(call.name, {})
            is_bare = holds == "value"
            value = typed(self._bare(text), call.key, schema) if is_bare else literal(text.strip())
            yield from self._send_value(_json(value))

    def _announce(self) -> Found:
        call = self._call
        if call.index is None and call.name in self._schemas and self.num_calls != self._max_calls:
            self._markup, self._is_unsure, self._text.trims = [], False, True
            call.index, self.num_calls = self.num_calls, self.num_calls + 1
            yield CallStart(call.index, f"call_{secrets.token_hex(12)}", call.name)
            yield from self._send("")

    def _send_value(self, value: str) -> Found:
        call = self._call
        separator, call.closing = "{" if call.closing == "{}" else ", ", "}"
        yield from self._send(f"{separator}{_json(call.key)}: {value}")

    def _send_unfinished(self, holds: str) -> Found:
        """What was held back of a call that is cut short, as JSON that is cut short too."""
        call = self._call
        if holds in ("value", "literal"):
            yield from self._send_value(_json(self._bare("".join(self._field)))[:-1])
        call.is_quoted = False
        yield from self._send("")

    def _send(self, text: str) -> Found:
        call = self._call
        call.unsent.append(text)
        if call.index is not None and not call.is_quoted:
            text, call.unsent = "".join(call.unsent), []
            if text:
                yield Arguments(call.index, text)

    def _end_call(self) -> Found:
        call = self._call
        if not self._is_unsure:  # or a name in brackets would be a call
            yield from self._announce()
        if call.is_quoted:
            call.unsent, call.is_quoted = [str(literal("".join(call.unsent))) or "{}"], False
        yield from self._send(call.closing)
        self._call, self._follows_call = _PartialCall(), call.index is not None
        if call.index is None:
            yield from self._give_back()

    def _give_back(self) -> Found:
        markup, self._markup = "".join(self._markup), []
        if not self._follows_call:
            yield from self._say(markup)

    def _say(self, text: str) -> Found:
        if settled := self._text.add(text):
            yield Text(settled)

    def _bare(self, text: str) -> str:
        """A value, without the line breaks that its format puts around it."""
        has_breaks = "\n$VALUE\n" in (self._layout.pair or "")
        return text.removeprefix("\n").removesuffix("\n") if has_breaks else text


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
