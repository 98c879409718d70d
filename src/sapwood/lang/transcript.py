"""What a state has said so far: as text, as messages, and as the prompt for a model."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from sapwood.lang.chat_template import ChatTemplate, Message
from sapwood.lang.expressions import MediaExpr, RoleBegin, RoleEnd, Text
from sapwood.protocol.errors import RequestError

Entry = Text | MediaExpr | RoleBegin | RoleEnd


@dataclass(frozen=True, slots=True)
class RoleTurn:
    role: str | None  # None for text outside any role
    parts: tuple[str | MediaExpr, ...] = ()
    is_prefilled: bool = False  # whether the program, and not the model, wrote its start

    def extended(self, entry: Text | MediaExpr) -> Self:
        if isinstance(entry, MediaExpr):
            parts, is_written = (*self.parts, entry), True
        elif self.parts and isinstance(self.parts[-1], str):
            parts, is_written = (*self.parts[:-1], self.parts[-1] + entry.value), False
        else:
            parts, is_written = (*self.parts, entry.value), not entry.is_generated
        return replace(
            self, parts=parts, is_prefilled=self.is_prefilled if self.parts else is_written
        )

    def message(self) -> Message:
        """As it is sent: parts in their order.

        A model may open its turn with the space that its template writes, so that is dropped.
        """
        parts = [*self.parts]
        if parts and isinstance(parts[0], str) and not self.is_prefilled:
            parts[0] = parts[0].lstrip()
        return _message(self.role or "user", parts)

    def record(self) -> Message:
        """As `messages()` gives it: the text, and then the images."""
        text = "".join(part for part in self.parts if isinstance(part, str)).lstrip()
        media = [part for part in self.parts if isinstance(part, MediaExpr)]
        return _message(self.role or "user", [text, *media])


class Transcript:
    """Only grows. One thread adds to it, and any may read `text`."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.text = ""
        self.entries: list[Entry] = []
        self.turns: list[RoleTurn] = []
        self.open_role: str | None = None

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.entries, twin.turns = [*self.entries], [*self.turns]
        return twin

    def add(self, entry: Entry) -> None:
        if isinstance(entry, RoleBegin):
            self._begin(entry.role)
        elif isinstance(entry, RoleEnd):
            self._end(entry.role)
        else:
            self._write(entry)
        self.entries.append(entry)

    def media(self) -> list[str]:
        return [entry.data for entry in self.entries if isinstance(entry, MediaExpr)]

    def messages(self) -> list[Message]:
        """The turns that have ended."""
        ended = self.turns[:-1] if self.open_role else self.turns
        return [turn.record() for turn in ended if turn.role]

    def conversation(self) -> list[Message]:
        """Every turn that says something, for a chat API. Text outside roles is the user's."""
        return [turn.message() for turn in self.turns if turn.parts]

    def prompt(self) -> str:
        """The text that a model continues.

        Markers cannot say all that a template does: it may trim a message, move the system
        prompt or drop old reasoning. So for an answer, the template itself lays the turns out.
        """
        own = self.template.own
        if not own or self.open_role != "assistant" or not all(turn.role for turn in self.turns):
            return self.text
        *ended, last = self.turns
        messages = [turn.message() for turn in ended]
        try:
            if last.is_prefilled:
                return own.render([*messages, last.message()], continue_final_message=True)
            return own.render(messages) + "".join(map(self._spelling, last.parts))
        except RequestError:  # it refuses this order of turns, which markers can still spell
            return self.text

    def wants_special_tokens(self) -> bool:
        """Whether the tokenizer adds BOS. Where the model's template opens the text, it decides."""
        own = self.template.own
        is_opened = bool(self.turns and self.turns[0].role)
        return own.wants_special_tokens(self.text) if own and is_opened else True

    def _begin(self, role: str) -> None:
        history = [{"role": turn.role} for turn in self.turns if turn.role]
        if not history and role != "system" and self.template.default_system_prompt:
            self._begin("system")
            self._write(Text(self.template.default_system_prompt))
            self._end("system")
            history = [{"role": "system"}]
        prefix = self.template.get_prefix_and_suffix(role, history)[0]
        self.text += prefix if self.text else self.template.bos + prefix
        self.turns.append(RoleTurn(role))
        self.open_role = role

    def _end(self, role: str) -> None:
        history = [{"role": turn.role} for turn in self.turns[:-1] if turn.role]
        self.text += self.template.get_prefix_and_suffix(role, history)[1]
        self.open_role = None

    def _write(self, entry: Text | MediaExpr) -> None:
        if isinstance(entry, Text) and not entry.value:
            return
        if not self.turns or self.turns[-1].role != self.open_role:
            self.turns.append(RoleTurn(None))
        self.turns[-1] = self.turns[-1].extended(entry)
        self.text += self._spelling(entry.value if isinstance(entry, Text) else entry)

    def _spelling(self, part: str | MediaExpr) -> str:
        return part if isinstance(part, str) else self.template.image_token


def _message(role: str, parts: list[str | MediaExpr]) -> Message:
    if not any(isinstance(part, MediaExpr) for part in parts):
        return {"role": role, "content": "".join(map(str, parts))}
    return {"role": role, "content": [*map(_content_part, parts)]}


def _content_part(part: str | MediaExpr) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.data}}
