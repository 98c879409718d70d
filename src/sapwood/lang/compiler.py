"""Runs a traced graph in place of the body that made it."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from sapwood.lang.expressions import Expr, Placeholder
from sapwood.lang.interpreter import ProgramState
from sapwood.lang.state import BaseState
from sapwood.lang.tracer import Assign, Fork, Join, Read, Start, TracedState


def describe_graph(trace: TracedState) -> str:
    return "\n".join(
        f"%{place} s{number}: {node!r}" for place, (number, node) in enumerate(trace.graph.nodes)
    )


def replay(
    trace: TracedState,
    root: BaseState,
    arguments: dict[str, Any],
    start: Callable[[dict[str, Any]], ProgramState],
) -> Any:
    """Returns what the body would have. `start` makes the state of a program that it called."""
    states: dict[int, BaseState] = {0: root}
    values = {**arguments}  # by the names of their placeholders

    def filled(value: Any) -> Any:
        match value:
            case Placeholder():
                return values[value.name]
            case TracedState():
                return states[value.number]
            case Expr():
                names = [each.name for each in fields(value) if each.name != "prev_node"]
                return replace(value, **{name: filled(getattr(value, name)) for name in names})
            case dict():
                return {key: filled(each) for key, each in value.items()}
            case _ if type(value) in (list, tuple):
                return type(value)(map(filled, value))
        return value

    called = []
    for number, node in trace.graph.nodes:
        match node:
            case Start():
                states[number] = start(filled(node.keywords))
                called.append(states[number])
            case Fork():
                states.update(zip(node.states, states[number].fork(len(node.states)), strict=True))
            case Join():
                states[number]._join([states[each] for each in node.states], node.mode)
            case Read():
                values[node.result.name] = states[number][node.name]
            case Assign():
                states[number][node.name] = filled(node.value)
            case _:
                states[number] += filled(node)
    for state in called:
        assert isinstance(state, ProgramState)
        state.sync()
    return filled(trace.ret_value)
