"""What an assistant's turn is made of, in no API's shape. Text is never empty."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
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


Part = Reasoning | Content | CallStart | Arguments


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # JSON, unless the turn was cut short or the model erred


@dataclass
class Message:
    """A whole turn."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Self:
        reasoning, text, starts = list[str](), list[str](), list[CallStart]()
        arguments: dict[int, list[str]] = defaultdict(list)
        for part in parts:
            match part:
                case Reasoning():
                    reasoning.append(part.text)
                case Content():
                    text.append(part.text)
                case CallStart():
                    starts.append(part)
                case Arguments():
                    arguments[part.index].append(part.text)
        calls = [ToolCall(each.id, each.name, "".join(arguments[each.index])) for each in starts]
        return cls("".join(reasoning), "".join(text), calls)
