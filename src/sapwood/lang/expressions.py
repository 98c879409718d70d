"""What `s += ...` takes. Expressions are plain data: an executor gives them their meaning."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from sapwood.lang.choices import ChoicesSamplingMethod


@dataclass(eq=False)
class Expr:
    # Set on the copies that a trace records: the node before this one, in the same state.
    prev_node: "Expr | None" = field(default=None, repr=False, kw_only=True)

    def __add__(self, other: "Expr | str") -> "Concat":
        return Concat([*steps_of(self), *steps_of(other)])

    def __radd__(self, other: str) -> "Concat":
        return Concat([*steps_of(other), *steps_of(self)])

    def history(self) -> "list[Expr]":
        """The traced nodes that lead to this one, and then itself."""
        nodes = [self]
        while (previous := nodes[-1].prev_node) is not None:
            nodes.append(previous)
        return nodes[::-1]

    def print_graph_dfs(self) -> str:
        return "".join(f"%{place} = {node!r}\n" for place, node in enumerate(self.history()))


@dataclass(eq=False)
class Concat(Expr):
    steps: list[Expr]


@dataclass(eq=False)
class Text(Expr):
    value: str
    is_generated: bool = field(default=False, repr=False)


@dataclass(eq=False)
class Picture(Expr):
    """An image, or with `num_frames` a video. Its file is read when it is appended."""

    source: Any
    num_frames: int | None = None


@dataclass(eq=False)
class MediaExpr(Expr):
    """A picture that has been read: a data URL, or "video:" and base64."""

    data: str = field(repr=False)


@dataclass(eq=False)
class Gen(Expr):
    name: str | None
    overrides: dict[str, Any]  # fields of GenOptions
    reasoning_parser: str | None = None


@dataclass(eq=False)
class Select(Expr):
    name: str | None
    choices: list[str]
    temperature: float
    choices_method: ChoicesSamplingMethod
    reasoning_parser: str | None = None


@dataclass(eq=False)
class RoleBegin(Expr):
    role: str


@dataclass(eq=False)
class RoleEnd(Expr):
    role: str


@dataclass(eq=False)
class ScopeBegin(Expr):
    name: str


@dataclass(eq=False)
class ScopeEnd(Expr):
    name: str


@dataclass(eq=False)
class Placeholder(Expr):
    """In a trace, an argument or variable whose value comes later. It can only be passed on."""

    name: str

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self.name} has no value while the program is traced: "
            "it can be joined to text with +, but not formatted, compared or tested"
        )

    __bool__ = __str__ = __format__ = __eq__ = _refuse

    def __hash__(self) -> int:
        return id(self)


def steps_of(value: object) -> Iterator[Expr]:
    if isinstance(value, str):
        yield Text(value)
    elif isinstance(value, Concat):
        yield from value.steps
    elif isinstance(value, Expr):
        yield value
    elif value is None:
        raise ValueError("cannot append None: a helper that adds to `s` itself needs no `s +=`")
    else:
        raise TypeError(f"cannot append a {type(value).__name__}: give a string or an expression")
