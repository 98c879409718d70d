"""Finds stop strings and stop patterns in a growing text, and holds back what may become one."""

import re
import time
from collections.abc import Sequence

import regex

from sapwood.protocol.errors import RequestError

MAX_PATTERN_SIZE = 20_000  # characters in a request's patterns, once their repeats are written out
LOOKBEHIND_CHARS = 1024  # how much released text a pattern can see

# Matching runs on the thread that serves every request. A request earns time with each search,
# can save up a little, and fails when it has none left.
_SAVED_S = 0.05
_EARNED_S = 0.0002

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
_PIECE = re.compile(rf"{_ESCAPE_OR_CLASS.pattern}|\{{(\d*)[^{{}}()\[\]\\]*\}}|.", re.DOTALL)
_POSIX_CLASS = re.compile(r"\[.*\[:.*:\]", re.DOTALL)
_VERBOSE_OR_COMMENT = re.compile(r"\(\?(?:[a-zA-Z0-9]*x|#)")

Span = tuple[int, int]


class Stops:
    """A request's stop strings and patterns, shared by its choices."""

    def __init__(self, strings: Sequence[str], patterns: Sequence[str]) -> None:
        if sum(map(_written_out_size, patterns)) > MAX_PATTERN_SIZE:
            raise RequestError("stop_regex", "repeats too much: lower its counts and nesting")
        self._allowance_s = _SAVED_S
        self.strings = strings
        self.patterns = [(_compile(each), _compile(_open_ended(each))) for each in patterns]
        if any(self._search(whole, "", 0) for whole, _ in self.patterns):
            raise RequestError("stop_regex", "matches the empty string, so nothing could be output")
        self._first_characters = {string[0] for string in strings}

    def find(self, text: str, start: int) -> Span | None:
        """The match that begins first from `start` on, and of those the shortest."""
        spans = [
            (at, at + len(string))
            for string in self.strings
            if (at := text.find(string, start)) >= 0
        ]
        for whole, _ in self.patterns:
            if span := self._search(whole, text, start):
                spans.append(span)
        return min(spans, default=None)

    def first_possible(self, text: str, start: int) -> int:
        """Where the first match that more text could complete would begin."""
        end = len(text)
        for _, open_ended in self.patterns:
            if span := self._search(open_ended, text, start, partial=True):
                end = min(end, span[0])
        for at in range(start, end):
            if text[at] in self._first_characters:
                tail = text[at:]
                if any(string.startswith(tail) for string in self.strings):
                    return at
        return end

    def _search(
        self, pattern: "regex.Pattern[str]", text: str, start: int, *, partial: bool = False
    ) -> Span | None:
        if self._allowance_s > 0:
            began_s = time.thread_time()
            try:
                # Keeping the GIL is cheaper than waiting to get it back.
                match = pattern.search(
                    text, start, partial=partial, timeout=_SAVED_S, concurrent=False
                )
            except TimeoutError:
                self._allowance_s = 0.0
            else:
                # Capped, so that one pause of the garbage collector fails nobody.
                spent_s = min(time.thread_time() - began_s, _SAVED_S / 2)
                self._allowance_s = min(self._allowance_s + _EARNED_S - spent_s, _SAVED_S)
                return match.span() if match else None
        raise RequestError("stop_regex", "takes too long to match: simplify the pattern")


class StopScanner:
    """Watches one text. What it releases is never part of a match."""

    def __init__(self, stops: Stops, *, keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._text = ""  # | released, kept for lookbehind | held back |
        self._num_released = 0
        self.matched: str | None = None

    def add(self, text: str) -> str:
        """Returns the text now known to be output. Stop adding once `matched` is set.

        Raises RequestError, with nothing changed, if the patterns have used up their time.
        """
        text, start = self._text + text, self._num_released
        if span := self._stops.find(text, start):
            self.matched = text[span[0] : span[1]]
            self._text, self._num_released = "", 0
            return text[start : span[1] if self._keep_match else span[0]]
        end = self._stops.first_possible(text, start)
        self._num_released = min(end, LOOKBEHIND_CHARS if self._stops.patterns else 0)
        self._text = text[end - self._num_released :]
        return text[start:end]

    @property
    def held(self) -> str:
        """What is still to be output if the text ends here."""
        return self._text[self._num_released :]


def _written_out_size(pattern: str) -> int:
    """An upper bound. The compiler copies whatever must repeat, as often as it must."""
    if _VERBOSE_OR_COMMENT.search(pattern):  # they could hide a count
        raise RequestError("stop_regex", "comments and the verbose flag are not supported")
    sizes, last = [0], 0  # of each open group, and of what a repeat would copy
    for match in _PIECE.finditer(pattern):
        piece = match[0]
        if _POSIX_CLASS.fullmatch(piece):  # `regex` would end the class elsewhere than `re` does
            raise RequestError("stop_regex", "has a class like [[:alpha:]]: write [A-Za-z]")
        if piece == "(":
            sizes.append(0)
            last = 0
        elif piece == ")" and len(sizes) > 1:
            last = sizes.pop() + 2
            sizes[-1] += last
        elif piece[0] in "{+*?":
            copies = last * (1 if piece == "+" else int(match[1] or 0))
            sizes[-1] += copies + len(piece)
            last += copies
        else:
            sizes[-1] += len(piece)
            last = 1
    return sum(sizes)


def _open_ended(pattern: str) -> str:
    """Whether a text ends at a word boundary depends on what comes next, so allow either."""
    return _ESCAPE_OR_CLASS.sub(
        lambda match: rf"(?:{match[0]}|\Z)" if match[0] in (r"\b", r"\B") else match[0], pattern
    )


def _compile(pattern: str) -> "regex.Pattern[str]":
    try:
        re.compile(
            pattern
        )  # the syntax is Python's: `regex` only adds partial matches and timeouts
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise RequestError("stop_regex", f"is not a valid pattern: {error}") from None
