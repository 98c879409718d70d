"""Reads the tool calls in an output, as it arrives. It parses, and never evaluates."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sapwood.text.markup import Move, Scanner, Trimmer
from sapwood.text.parts import Arguments, CallStart, Content
from sapwood.text.tools.formats.base import ToolFormat
from sapwood.text.tools.slips import meant_name, name_and_key, run_on_values
from sapwood.text.tools.values import listed_keys, literal, members, typed

_OUTSIDE = ("text", "gap")
_HEADER = re.compile(r"[\w\s<|>.-]*")  # an id, a number or a channel, and no argument

Found = Iterator[Content | CallStart | Arguments]


@dataclass
class _PartialCall:
    name: str = ""
    index: int | None = None  # once it is known to call a declared tool, and has been announced
    key: str = ""
    closing: str = "{}"  # what its arguments still lack
    unsent: list[str] = field(default_factory=list)  # arguments may come before the name
    spacing: Trimmer = field(default_factory=lambda: Trimmer(trims=True))
    is_quoted: bool = False  # its arguments are JSON inside a JSON string
    keys: set[str] = field(default_factory=set)  # of the arguments that were sent one by one
    strays: list[str] = field(default_factory=list)  # what it held outside its name and arguments


class CallReader:
    """Whatever is no call that the request allows is text. Without one, that is all, exactly."""

    def __init__(
        self,
        layout: ToolFormat,
        schemas: Mapping[str, Mapping[str, Any]],
        max_calls: int | None = None,
        is_held: bool = False,
    ) -> None:
        """`is_held`: a grammar has written the calls, so what looks like a slip is a value."""
        self.num_calls = 0
        self.has_broken_call = False  # the output ended inside its last call's arguments
        self._layout, self._schemas, self._max_calls = layout, schemas, max_calls
        self._is_held = is_held
        states = layout.states if is_held else {**layout.states, **layout.slips}
        self._scanner = Scanner(states, "start" if "start" in states else "text")
        self._text = Trimmer()
        self._call = _PartialCall()
        self._field: list[str] = []  # the name, key or value being read
        self._value_end = 0  # where in that the last closing tag is
        self._is_closed = False  # that tag is the value's own, and not the call's
        self._markup: list[str] = []  # as written, since the last text or call
        self._follows_call = False  # so that markup only closes that call
        self._is_unsure = False  # a marker that is ordinary text too has led to no call yet

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> Found:
        """`is_cut`: the model had more to say, so an open call is not made to look whole."""
        yield from self._scan(text, is_last=False)
        if not is_last:
            return
        # What is held back there is the start of the last call's closing markup, or of the next's.
        if not (is_cut and self._follows_call and self._scanner.state.holds == "gap"):
            yield from self._scan("", is_last=True)
        state = self._scanner.state
        holds, rest = state.holds, "".join(self._field)
        if holds == "value_end":
            yield from self._end_field(holds, "text")
        elif holds in ("stray", "call"):
            # Neither the start of a marker, nor a word of a header such as the call's number
            is_markup = any(each.startswith(rest.strip()) for each in state.moves)
            if not (is_markup or (holds == "call" and _HEADER.fullmatch(rest))):
                self._call.strays.append(rest)
        if is_cut or self._scanner.is_nested or holds in ("key", "value", "literal"):
            self.has_broken_call = self._call.index is not None
            yield from self._send_unfinished(holds)
        elif holds not in _OUTSIDE:  # a closing marker may be the token that ends the output
            yield from self._end_call()
        yield from self._give_back()
        if spaces := self._text.flush():
            yield Content(spaces)

    def _scan(self, text: str, is_last: bool) -> Found:
        for piece in self._scanner.add(text, is_last=is_last):
            yield from self._move(piece) if isinstance(piece, Move) else self._read(piece)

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
        elif holds != "gap":
            self._field.append(text)

    def _move(self, move: Move) -> Found:
        left, entered = move.left.holds, move.entered.holds
        if left == "value" and entered == "value_end":
            self._value_end = len(self._field)
            self._is_closed = move.marker in (self._layout.pair or "")
        if {left, entered} == {"value", "value_end"} or (entered, move.marker) == ("stray", ":"):
            self._field.append(move.marker)  # the field goes on
        else:
            yield from self._end_field(left, entered)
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

    def _end_field(self, holds: str, follows: str) -> Found:
        call, notation = self._call, self._layout.notation
        text = "".join(self._field[: self._value_end] if holds == "value_end" else self._field)
        self._field.clear()
        schema = self._schemas.get(call.name, {})
        if holds == "name" and call.index is None:
            call.name = meant_name(text.strip(), self._schemas)
            if self._layout.pair and follows == "call":  # a key has ended, though none began
                call.name, call.key = name_and_key(call.name, self._schemas) or ("", "")
        elif holds == "name":
            call.strays.append(f'"name": "{text}"')
        elif holds == "stray" or (holds == "call" and not _HEADER.fullmatch(text)):
            call.strays.append(text)
        elif holds == "key" and notation and follows != "literal":
            yield from self._send_positional(text.strip(), listed_keys(schema))
        elif holds == "key":
            is_quoted = notation and text.strip().startswith(self._layout.states["key"].quotes)
            call.key = str(self._value(text)) if is_quoted else text.strip()
        elif holds == "value_end":
            unseen = [key for key in listed_keys(schema) if key not in call.keys]
            pair, is_closed = self._layout.pair or "", self._is_closed
            mended = run_on_values(call.key, text, pair, unseen * (not self._is_held), is_closed)
            for call.key, value in mended:
                yield from self._send_value(_json(typed(self._bare(value), call.key, schema)))
        elif holds == "literal":
            yield from self._send_value(_json(self._value(text)))

    def _announce(self) -> Found:
        call = self._call
        if call.index is None and call.name in self._schemas and self.num_calls != self._max_calls:
            self._markup, self._is_unsure, self._text.trims = [], False, True
            call.index, self.num_calls = self.num_calls, self.num_calls + 1
            yield CallStart(call.index, f"call_{secrets.token_hex(12)}", call.name)
            yield from self._send("")

    def _send_value(self, value: str) -> Found:
        self._call.keys.add(self._call.key)
        yield from self._send_member(f"{_json(self._call.key)}: {value}")

    def _send_member(self, text: str) -> Found:
        call = self._call
        separator, call.closing = "{" if call.closing == "{}" else ", ", "}"
        yield from self._send(separator + text)

    def _send_positional(self, text: str, listed: list[str]) -> Found:
        call = self._call
        free = [key for key in listed if key not in call.keys]
        if free and (value := self._value(text)) != text:
            call.key = free[0]
            yield from self._send_value(_json(value))
        else:
            call.strays.append(text)

    def _send_strays(self, is_whole: bool) -> Found:
        """As arguments, where they can still be added to those. Otherwise as text."""
        call, said = self._call, []
        if call.index is None:  # all of it is given back
            return
        listed = listed_keys(self._schemas[call.name])
        for text in filter(None, (each.strip().removeprefix(":").strip() for each in call.strays)):
            found = members(text)
            is_label = [*found] == ["id"] or found == {"type": "function"}  # of the call itself
            if is_label and not self._is_held and not (call.closing and found.keys() <= {*listed}):
                continue
            if found and is_whole and call.closing and call.keys.isdisjoint(found):
                for call.key, value in found.items():
                    yield from self._send_value(_json(value))
            elif text != "{}":
                said.append(text)
        if said:  # the white space parts it from other text, and is dropped where there is none
            yield from self._say(f"\n{', '.join(said)}\n")

    def _send_unfinished(self, holds: str) -> Found:
        """What was held back of a call that is cut short, as JSON that is cut short too."""
        call, text = self._call, "".join(self._field)
        if holds in ("value", "literal"):
            yield from self._send_value(_json(self._bare(text))[:-1])
        elif holds == "key" and text.strip():
            yield from self._send_member(_json(text.strip())[:-1])
        call.is_quoted = False
        yield from self._send("")
        yield from self._send_strays(is_whole=False)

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
        yield from self._send_strays(is_whole=True)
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
            yield Content(settled)

    def _value(self, text: str) -> Any:
        assert self._layout.notation
        return self._layout.notation.read(text.strip())

    def _bare(self, text: str) -> str:
        """A value, without the line breaks that its format puts around it."""
        has_breaks = "\n$VALUE\n" in (self._layout.pair or "")
        return text.removeprefix("\n").removesuffix("\n") if has_breaks else text


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
