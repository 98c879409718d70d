"""The one incremental parser. A format is data: states, and the markers that lead between them.

    text ──<tool_call>──> name ──\\n──> arguments ──</tool_call>──> text

What it finds does not depend on how the text is cut, and its time is linear in the text's length.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal

Holds = Literal[
    "text",
    "reasoning",
    "gap",  # markup outside any call
    "call",  # markup inside a call
    "stray",  # inside a call, where the format has no place for anything
    "name",
    "arguments",  # all of them, as JSON
    "key",
    "value",  # of that key, as bare text
    "value_end",  # after a closing tag, which may yet turn out to be part of the value
    "literal",  # of that key, in a syntax that shows its type
]

_OPENERS, _CLOSERS = "{[(", "}])"
# No syntax has these after a string, so a quote before one is part of it, escaped or not.
APOSTROPHE = re.compile(r"'(?= ?[\w.!?])")


@dataclass(frozen=True)
class MarkupState:
    holds: Holds  # what the text read in this state is
    moves: Mapping[str, str] = field(default_factory=dict)  # marker -> the next state's name
    nests: bool = False  # a marker inside brackets or quotes is no marker
    otherwise: str | None = None  # entered at anything but a marker or white space
    quotes: tuple[str, ...] = ('"', "'")  # between those of several characters nothing is escaped

    @cached_property
    def notable(self) -> re.Pattern[str]:
        """Finds the next character that may change anything."""
        if self.otherwise:
            return re.compile(r"\S")
        characters = "".join(marker[0] for marker in self.moves)
        characters += "".join((_OPENERS, _CLOSERS, *(q[0] for q in self.quotes))) * self.nests
        return re.compile(f"[{re.escape(characters)}]" if characters else r"(?!)")


States = Mapping[str, MarkupState]  # reading begins in the first


def markers_of(states: States) -> set[str]:
    """With the quotes that are more than a character."""
    quotes = {quote for state in states.values() for quote in state.quotes if quote[1:]}
    return quotes | {marker for state in states.values() for marker in state.moves}


@dataclass(frozen=True, slots=True)
class Move:
    marker: str
    left: MarkupState
    entered: MarkupState


class Scanner:
    """Reads one text. No marker of a state may begin with another of the same state."""

    def __init__(self, states: States, start: str | None = None) -> None:
        self._states = states
        self.state = states[start or next(iter(states))]
        self._held = ""  # may be the start of a marker, or of an escape
        self._depth = 0
        self._quote = ""

    @property
    def is_nested(self) -> bool:
        return bool(self._depth or self._quote)

    def add(self, text: str, *, is_last: bool = False) -> Iterator[str | Move]:
        """Yields the moves and, between them, text. When text is yielded, `state` is its state."""
        text, start = self._held + text, 0
        while True:
            end, marker, target = self._next_move(text, start, is_last)
            if end > start:
                yield text[start:end]
            if target is None:
                self._held = text[end:]
                return
            left, self.state, start = self.state, self._states[target], end + len(marker)
            yield Move(marker, left, self.state)

    def _next_move(self, text: str, at: int, is_last: bool) -> tuple[int, str, str | None]:
        """Where, by which marker and to which state. With no state: how far the text is settled."""
        state = self.state
        while match := (_in_string(self._quote) if self._quote else state.notable).search(text, at):
            found, place, at = match[0], match.start(), match.end()
            if found == "\\" and self._quote and not is_last:
                return place, "", None
            if found == self._quote == "'":
                if not is_last and text[at : at + 2] in ("", " "):
                    return place, "", None
                if APOSTROPHE.match(text, place):
                    continue
            quotes = (self._quote,) if self._quote else state.quotes * state.nests
            for marker in quotes if self.is_nested else (*state.moves, *quotes):
                ahead = text[place : place + len(marker)]
                if ahead == marker and not self.is_nested and marker in state.moves:
                    return place, marker, state.moves[marker]
                if ahead == marker:
                    self._quote, at = "" if self._quote else marker, place + len(marker)
                    break
                if marker.startswith(ahead) and not is_last:
                    return place, "", None
            else:
                if state.otherwise:
                    return place, "", state.otherwise
                if state.nests and not self._quote:
                    self._depth = max(self._depth + (found in _OPENERS) - (found in _CLOSERS), 0)
        return len(text), "", None


@cache
def _in_string(quote: str) -> re.Pattern[str]:
    """Finds an escape, or what may be the closing quote."""
    return re.compile(rf"\\.?|{quote}" if len(quote) == 1 else re.escape(quote[0]), re.DOTALL)


class Eraser:
    """Takes markers out of a text."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._scanner = Scanner({"text": MarkupState("text", dict.fromkeys(markers, "text"))})

    def add(self, text: str, *, is_last: bool = False) -> str:
        pieces = self._scanner.add(text, is_last=is_last)
        return "".join(piece for piece in pieces if isinstance(piece, str))


class Trimmer:
    """Drops the white space around a text, once markup has shown that it is only layout."""

    def __init__(self, *, trims: bool = False) -> None:
        self.trims = trims
        self._has_begun = False
        self._spaces: list[str] = []

    def add(self, text: str) -> str:
        body = text.rstrip()
        if not body:
            self._spaces.append(text)
            return ""
        settled, self._spaces = "".join(self._spaces) + body, [text[len(body) :]]
        is_start, self._has_begun = not self._has_begun, True
        return settled.lstrip() if is_start and self.trims else settled

    def flush(self) -> str:
        return "" if self.trims else "".join(self._spaces)
