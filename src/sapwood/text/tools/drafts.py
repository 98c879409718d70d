"""Calls in reasoning are drafts, unless the output ends with them: then the model meant them."""

from collections.abc import Mapping
from typing import Any

from sapwood.text.markup import MarkupState, Move, Scanner, Trimmer
from sapwood.text.parts import Content
from sapwood.text.tools.formats.base import ToolFormat
from sapwood.text.tools.reader import CallReader

_MAX_TRIED = 32  # of the last places where a call may begin: each is read to the end


class DraftedCalls:
    """Holds reasoning back from where a call may begin."""

    def __init__(self, layout: ToolFormat, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        self._layout, self._schemas = layout, schemas
        moves = dict.fromkeys(layout.triggers, "reasoning")
        self._scanner = Scanner({"reasoning": MarkupState("reasoning", moves)})
        self._trimmer = Trimmer(trims=True)
        self._held: list[str] = []
        self._starts: list[int] = []  # in `_held`

    def add(self, text: str) -> str:
        """What is reasoning for sure."""
        return self._trimmer.add(self._scan(text, is_last=False))

    def end(self, is_all: bool) -> tuple[str, str]:
        """The rest of the reasoning, and its calls if the model had no more to say."""
        settled = self._scan("", is_last=True)
        held, starts, self._held, self._starts = self._held, self._starts, [], []
        tried = starts[-_MAX_TRIED:] if is_all else []
        cut = next((each for each in tried if self._is_calls("".join(held[each:]))), len(held))
        return self._trimmer.add(settled + "".join(held[:cut])), "".join(held[cut:])

    def _scan(self, text: str, is_last: bool) -> str:
        settled: list[str] = []
        for piece in self._scanner.add(text, is_last=is_last):
            if isinstance(piece, Move):
                self._starts.append(len(self._held))
                self._held.append(piece.marker)
            else:
                (self._held or settled).append(piece)
        return "".join(settled)

    def _is_calls(self, text: str) -> bool:
        reader = CallReader(self._layout, self._schemas)
        says = any(isinstance(part, Content) for part in reader.add(text, is_last=True))
        return bool(reader.num_calls) and not (says or reader.has_broken_call)
