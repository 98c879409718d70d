"""Runs a program's body with no model, and records what it does."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from sapwood.lang.expressions import (
    Expr,
    Placeholder,
    RoleBegin,
    RoleEnd,
    ScopeBegin,
    ScopeEnd,
    Text,
)
from sapwood.lang.state import BaseState


@dataclass(eq=False)
class Start(Expr):
    """A program that was called during the trace, and the keywords of its `run`."""

    keywords: dict[str, Any]


@dataclass(eq=False)
class Fork(Expr):
    states: list[int]


@dataclass(eq=False)
class Join(Expr):
    states: list[int]
    mode: str


@dataclass(eq=False)
class Read(Expr):
    name: str
    result: Placeholder = field(repr=False)


@dataclass(eq=False)
class Assign(Expr):
    name: str
    value: Any


@dataclass
class Graph:
    """Every state's nodes, in the order that the body made them. The first state is number 0."""

    nodes: list[tuple[int, Expr]] = field(default_factory=list)
    num_states: int = 0
    is_prefix_only: bool = False  # whether to stop at the first node that is not constant


class _PrefixEnded(BaseException):
    """Not an Exception, so that the body cannot catch it by accident."""


current_graph: ContextVar[Graph | None] = ContextVar("current_graph", default=None)


class TracedState(BaseState):
    def __init__(self, graph: Graph, last_node: Expr | None = None) -> None:
        self.graph = graph
        self.number = graph.num_states
        graph.num_states += 1
        self.last_node = last_node
        self.ret_value: Any = None

    def flatten_nodes(self) -> list[Expr]:
        """What was appended to this state, after what it inherited."""
        history = self.last_node.history() if self.last_node is not None else []
        return [node for node in history if not isinstance(node, Start | Read | Assign)]

    def get_var(self, name: str) -> Placeholder:
        result = Placeholder(f"s{self.number}[{name!r}]@{len(self.graph.nodes)}")
        self._append(Read(name, result))
        return result

    def set_var(self, name: str, value: Any) -> None:
        self._append(Assign(name, value))

    def sync(self) -> None:
        """Nothing runs, so there is nothing to wait for."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a state that is being traced has no text, messages or values to inspect")

    text = messages = error = get_meta_info = text_iter = __contains__ = _refuse

    def _append(self, step: Expr) -> None:
        is_constant = isinstance(step, Text | RoleBegin | RoleEnd | ScopeBegin | ScopeEnd)
        if self.graph.is_prefix_only and not is_constant:
            raise _PrefixEnded
        node = copy.copy(step)  # the body may append one expression twice
        node.prev_node, self.last_node = self.last_node, node
        self.graph.nodes.append((self.number, node))

    def _fork(self, size: int) -> list[Self]:
        first = self.graph.num_states
        self._append(Fork([*range(first, first + size)]))
        return [type(self)(self.graph, self.last_node) for _ in range(size)]

    def _join(self, forks: Sequence[Self], mode: str) -> None:
        self._append(Join([fork.number for fork in forks], mode))


def trace_body(body: Callable[[Any], Any]) -> TracedState:
    state = TracedState(Graph())
    with _recording(state.graph):
        state.ret_value = body(state)
    return state


def trace_call(graph: Graph, body: Callable[[Any], Any], keywords: dict[str, Any]) -> TracedState:
    """Adds to `graph` a program that the traced one runs."""
    state = TracedState(graph)
    state._append(Start(keywords))
    state.ret_value = body(state)
    return state


def constant_prefix(body: Callable[[Any], Any]) -> list[Text | RoleBegin | RoleEnd]:
    """What the body appends first, whatever its arguments. An exception only ends that."""
    state = TracedState(Graph(is_prefix_only=True))
    with _recording(state.graph), suppress(_PrefixEnded, Exception):
        body(state)
    return [node for node in state.flatten_nodes() if isinstance(node, Text | RoleBegin | RoleEnd)]


@contextmanager
def _recording(graph: Graph) -> Iterator[None]:
    token = current_graph.set(graph)
    try:
        yield
    finally:
        current_graph.reset(token)
