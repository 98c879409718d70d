"""What an assistant's turn is made of, in no API's shape. Text is never empty."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # among the turn's calls
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of a call's JSON. Nothing else comes between a call's start and its arguments."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class End:
    reason: Literal["stop", "length", "tool_calls", "abort"]
    matched: int | str | None = None


Part = Reasoning | Text | CallStart | Arguments | End


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""  # JSON, unless the turn was cut short or the model erred


@dataclass
class Message:
    """A whole turn."""

    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Self:
        message = cls()
        for part in parts:
            match part:
                case Reasoning(text):
                    message.reasoning += text
                case Text(text):
                    message.text += text
                case CallStart(_, call_id, name):
                    message.calls.append(Call(call_id, name))
                case Arguments(index, text):
                    message.calls[index].arguments += text
        return message
