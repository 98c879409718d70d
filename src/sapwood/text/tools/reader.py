"""Reads the tool calls in an output, as it arrives. It parses, and never evaluates."""

import ast
import json
import secrets
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sapwood.text.markup import Move, Scanner, Trimmer
from sapwood.text.parts import Arguments, CallStart, Text
from sapwood.text.tools.formats import ToolFormat

_MAX_LITERAL_CHARACTERS = 1 << 18  # Python's parser takes hundreds of bytes for each
_OUTSIDE = ("text", "gap")
_WORDS = {"true": True, "false": False, "null": None}

# Python would warn of each odd escape in a model's literals.
_SOURCE = "<model output>"
warnings.filterwarnings("ignore", module=_SOURCE)

Found = Iterator[Text | CallStart | Arguments]


@dataclass
class _Call:
    name: str = ""
    index: int | None = None  # once it is known to call a declared tool, and has been announced
    key: str = ""
    closing: str = "{}"  # what its arguments still lack
    unsent: list[str] = field(default_factory=list)  # arguments may come before the name
    spacing: Trimmer = field(default_factory=lambda: Trimmer(trims=True))
    is_quoted: bool = False  # its arguments are JSON inside a JSON string


class CallReader:
    """Calls of undeclared tools are dropped. An output with no markup comes back exactly."""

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
        self._call = _Call()
        self._field: list[str] = []  # the name, key or value being read
        self._unsure: list[str] | None = None  # all since a marker that may be ordinary text

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> Found:
        """`is_cut`: the model had more to say, so an open call is not made to look whole."""
        for piece in self._scanner.add(text, is_last=is_last):
            yield from self._move(piece) if isinstance(piece, Move) else self._read(piece)
        if not is_last:
            return
        holds = self._scanner.state.holds
        if is_cut or self._scanner.is_nested or holds in ("key", "value", "literal"):
            self.has_broken_call = self._call.index is not None
        elif holds not in _OUTSIDE:  # a closing marker may be the token that ends the output
            yield from self._end_call()
        yield from self._give_back()
        if spaces := self._text.flush():
            yield Text(spaces)

    def _read(self, text: str) -> Found:
        holds, call = self._scanner.state.holds, self._call
        if self._unsure is not None:
            self._unsure.append(text)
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
        if move.left.holds == "text" and move.marker in self._layout.unsure:
            self._unsure = []
        if self._unsure is not None:
            self._unsure.append(move.marker)
        elif move.marker:
            self._text.trims = True
        yield from self._end_field(move.left.holds)
        if move.entered.holds in _OUTSIDE and move.left.holds not in _OUTSIDE:
            yield from self._end_call()
        if move.entered.holds == "text":
            yield from self._give_back()
        else:
            yield from self._announce()

    def _end_field(self, holds: str) -> Found:
        call, text = self._call, "".join(self._field)
        self._field.clear()
        if holds == "name" and call.index is None:
            call.name = text.strip()
        elif holds == "key":
            call.key = text.strip()
        elif holds in ("value", "literal"):
            value = _literal(text.strip()) if holds == "literal" else self._typed(text)
            separator, call.closing = "{" if call.closing == "{}" else ", ", "}"
            yield from self._send(f"{separator}{_json(call.key)}: {_json(value)}")

    def _announce(self) -> Found:
        call = self._call
        if call.index is None and call.name in self._schemas:
            self._unsure, self._text.trims = None, True
            if self.num_calls != self._max_calls:
                call.index, self.num_calls = self.num_calls, self.num_calls + 1
                yield CallStart(call.index, f"call_{secrets.token_hex(12)}", call.name)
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
        if self._unsure is None:  # or a name in brackets would be a call
            yield from self._announce()
        if call.is_quoted:
            call.unsent, call.is_quoted = [str(_literal("".join(call.unsent))) or "{}"], False
        yield from self._send(call.closing)
        self._call = _Call()

    def _give_back(self) -> Found:
        unsure, self._unsure = self._unsure, None
        yield from self._say("".join(unsure or ()))

    def _say(self, text: str) -> Found:
        if settled := self._text.add(text):
            yield Text(settled)

    def _typed(self, text: str) -> Any:
        """Bare text says nothing of its type, so the tool's schema does."""
        if "\n$VALUE\n" in (self._layout.pair or ""):
            text = text.removeprefix("\n").removesuffix("\n")
        properties = self._schemas.get(self._call.name, {}).get("properties")
        types = _types(properties.get(self._call.key) if isinstance(properties, dict) else None)
        if "string" in types and types <= {"string", "null"}:
            return None if "null" in types and text == "null" else text
        value = _literal(text.strip())
        return text if isinstance(value, str) else value


def _types(schema: object) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named, options, values = schema.get("type"), schema.get("anyOf"), schema.get("enum")
    types = {each for each in (named if isinstance(named, list) else [named]) if type(each) is str}
    if isinstance(values, list) and all(isinstance(each, str) for each in values):
        types.add("string")
    return types.union(*map(_types, options if isinstance(options, list) else ()))


def _literal(text: str) -> Any:
    """The value of JSON or of a Python literal. Anything else stays text."""
    for parse in msgspec.json.decode, _python_literal:
        with suppress(
            ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError
        ):
            # The round trip refuses what JSON cannot hold, such as infinities and lone surrogates.
            return msgspec.json.decode(_json(parse(text)))
    return text


def _python_literal(text: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARACTERS:
        return text
    return ast.literal_eval(_JsonWords().visit(ast.parse(text, _SOURCE, mode="eval")))


class _JsonWords(ast.NodeTransformer):
    """Models mix JSON's true, false and null into Python."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
