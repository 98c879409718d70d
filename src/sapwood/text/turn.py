"""Reads an assistant's turn as it is generated: its reasoning first, and then its calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sapwood.protocol.messages import FinishReason
from sapwood.text.markup import Eraser, States, markers_of
from sapwood.text.parts import Content, Part, Reasoning
from sapwood.text.reasoning import Phase, ReasoningCounter, ReasoningFormat, ReasoningReader
from sapwood.text.tokenizer import Tokenizer
from sapwood.text.tools.drafts import DraftedCalls
from sapwood.text.tools.formats.base import ToolFormat
from sapwood.text.tools.reader import CallReader


@dataclass(frozen=True)
class Calling:
    """The calls that a turn may make."""

    layout: ToolFormat
    schemas: dict[str, dict[str, Any]]
    max_calls: int | None = None
    is_forced: bool = False  # a grammar makes the answer nothing but calls
    is_held: bool = False  # a grammar holds each call to its form

    @property
    def reads_start(self) -> bool:
        """Whether the answer's first character says if it is calls."""
        return self.is_forced or (self.is_held and "start" in self.layout.states)


@dataclass(frozen=True)
class TurnFormat:
    """What to expect of each of a request's outputs."""

    reasoning: ReasoningFormat | None = None
    phase: Phase = "past"
    calling: Calling | None = None
    # "early": as it comes. "whole": at its end. "as_text": as part of the answer.
    sends_reasoning: Literal["early", "whole", "as_text"] = "early"

    # The text has its special tokens only for the readers' sake, and no part may show one.
    hides_special: bool = False

    @property
    def is_plain(self) -> bool:
        return self.reasoning is None and self.calling is None

    def special_markers(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The special tokens that the readers have to see."""
        layouts = self.reasoning, self.calling and self.calling.layout
        return special_markers(tokenizer, *(each.states for each in layouts if each))


def special_markers(tokenizer: Tokenizer, *formats: States) -> frozenset[int]:
    markers = sorted({marker for states in formats for marker in markers_of(states)})
    return tokenizer.special_ids.intersection(tokenizer.cut_at_added_tokens(" ".join(markers)))


class TurnReader:
    """Reads one output. Its parts, joined, do not depend on how the output was cut."""

    def __init__(self, layout: TurnFormat, tokenizer: Tokenizer) -> None:
        self._layout, self._tokenizer = layout, tokenizer
        calling = layout.calling
        self._reasoning = layout.reasoning and ReasoningReader(layout.reasoning, layout.phase)
        self._calls = calling and CallReader(
            calling.layout, calling.schemas, calling.max_calls, calling.is_held
        )
        self._drafts: DraftedCalls | None = None
        if calling and layout.reasoning and not (calling.is_held or calling.layout.is_message):
            self._drafts = DraftedCalls(calling.layout, calling.schemas)
        self._held: list[str] = []  # reasoning, under "whole"
        self._counter = layout.reasoning and ReasoningCounter(layout.reasoning, layout.phase)
        self._marker_ids = (
            layout.special_markers(tokenizer) if layout.hides_special else frozenset()
        )
        markers = [*map(tokenizer.token_text, self._marker_ids)]
        # A marker that led to nothing, as around the call of an undeclared function, is no text.
        self._erasers = {kind: Eraser(markers) for kind in (Reasoning, Content) if markers}

    @property
    def num_reasoning_tokens(self) -> int:
        return self._counter.num_tokens if self._counter else 0

    @property
    def has_called(self) -> bool:
        """Whether it has made calls, and all of them whole."""
        return bool(self._calls and self._calls.num_calls and not self._calls.has_broken_call)

    def add(
        self, text: str, token_ids: Sequence[int], finish: FinishReason | None = None
    ) -> list[Part]:
        is_last = finish is not None
        if self._layout.hides_special:
            for token_id in self._tokenizer.special_ids.intersection(token_ids) - self._marker_ids:
                text = text.replace(self._tokenizer.token_text(token_id), "")
        pieces = self._reasoning.add(text, is_last=is_last) if self._reasoning else [Content(text)]
        parts: list[Part] = []
        for piece in pieces:
            if isinstance(piece, Reasoning):
                parts += self._thought(self._drafts.add(piece.text) if self._drafts else piece.text)
            else:
                parts += self._said(piece.text)
        if self._counter:
            self._counter.add(map(self._tokenizer.token_bytes, token_ids))
        if is_last:
            parts += self._said("", is_last=True, is_cut=finish != "stop")
        return [*self._erased(parts, is_last)] if self._erasers else parts

    def _erased(self, parts: list[Part], is_last: bool) -> Iterator[Part]:
        for part in parts:
            yield from self._unerased_ends(but=type(part))
            if not isinstance(part, Reasoning | Content):
                yield part
            elif text := self._erasers[type(part)].add(part.text):
                yield type(part)(text)
        if is_last:
            yield from self._unerased_ends()

    def _unerased_ends(self, but: type | None = None) -> Iterator[Part]:
        """What was held back as the start of a marker."""
        for kind, eraser in self._erasers.items():
            if kind is not but and (text := eraser.add("", is_last=True)):
                yield kind(text)

    def _thought(self, text: str) -> Iterator[Part]:
        if text and self._layout.sends_reasoning == "whole":
            self._held.append(text)
        elif text:
            yield Content(text) if self._layout.sends_reasoning == "as_text" else Reasoning(text)

    def _said(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> Iterator[Part]:
        if self._drafts:
            thought, calls = self._drafts.end(is_all=is_last and not is_cut)
            yield from self._thought(thought)
            text = calls + text
        if self._held:
            yield Reasoning("".join(self._held))
            self._held.clear()
        if self._calls:
            yield from self._calls.add(text, is_last=is_last, is_cut=is_cut)
        elif text:
            yield Content(text)
