"""What a request demands of its output: `response_format`, and calls to its tools."""

import json
from dataclasses import dataclass, field
from typing import Any

from sapwood.engine import fields
from sapwood.grammar.constraint import KINDS
from sapwood.protocol.errors import RequestError
from sapwood.server.body import Body
from sapwood.text.tools.declared import Schema, Tools
from sapwood.text.tools.formats import HERMES, JSON_ARRAY, ToolFormat
from sapwood.text.turn import Calling


@dataclass(frozen=True)
class Constraint:
    """A native sampling parameter, which the client's field `origin` asks for."""

    origin: str
    parameter: str
    value: Any  # as plain data, if it was not given as a string

    @property
    def params(self) -> Body:
        text = json.dumps(self.value) if isinstance(self.value, dict) else self.value
        return {**dict.fromkeys(KINDS, ""), self.parameter: text}  # in place of a preferred one


@dataclass(frozen=True)
class Demands:
    constraint: Constraint | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)  # for the prompt
    calling: Calling | None = None
    told_format: ToolFormat | None = None  # where the constraint cannot admit the model's own


def constraint_of(body: Body) -> Constraint | None:
    given = [Constraint(name, name, body[name]) for name in KINDS if _is_set(body.get(name))]
    if constraint := _response_format(body.get("response_format")):
        given.append(constraint)
    if len(given) > 1:
        raise RequestError(given[1].origin, f"cannot be combined with {given[0].origin}: give one")
    return given[0] if given else None


def demands_of(body: Body, layout: ToolFormat) -> Demands:
    """`layout` is how the model writes calls of its own accord."""
    constraint, tools = constraint_of(body), Tools.of(body.get("tools"))
    forced = _forced_names(body.get("tool_choice"), tools)
    is_parallel = fields.flag("parallel_tool_calls", body.get("parallel_tool_calls"), True)
    if not tools.declared or body.get("tool_choice") == "none":
        return Demands(constraint)
    is_named = isinstance(body.get("tool_choice"), dict)
    max_calls = 1 if is_named or not is_parallel else None

    # A response_format is for replies that call nothing. Any other constraint leaves no room.
    if constraint and (constraint.origin, constraint.parameter) == (
        "response_format",
        "json_schema",
    ):
        otherwise: Schema | None = constraint.value
    elif constraint and (forced or tools.strict):
        raise RequestError(constraint.origin, "cannot be combined with forced or strict tools")
    else:
        otherwise = None
    if forced or otherwise is not None:
        names = forced or [*tools.schemas]
        schema = tools.array_schema(names, max_calls, None if forced else otherwise)
        constraint = Constraint("tools" if forced else "response_format", "json_schema", schema)
        calling = Calling(JSON_ARRAY, tools.schemas, max_calls, is_forced=bool(forced))
        return Demands(constraint, tools.declared, calling, None if forced else JSON_ARRAY)

    told_format = HERMES if tools.strict and layout.trigger is None else None
    layout = told_format or layout
    if tools.strict:
        constraint = Constraint("tools", "structural_tag", tools.structural_tag(layout))
    calling = Calling(layout, tools.schemas, max_calls)
    return Demands(constraint, tools.declared, calling, told_format)


def _is_set(value: object) -> bool:
    return value is not None and value != ""


def _response_format(given: object) -> Constraint | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Constraint("response_format", "json_schema", {"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return Constraint("response_format", "json_schema", schema)
        case {"type": "json_schema"}:
            raise RequestError("response_format", 'needs "json_schema": {"schema": {...}}')
        case {"type": "structural_tag"}:
            return Constraint("response_format", "structural_tag", given)
    problem = "must have the type text, json_object, json_schema or structural_tag"
    raise RequestError("response_format", problem)


def _forced_names(choice: object, tools: Tools) -> list[str]:
    match choice:
        case None | "auto" | "none":
            return []
        case "required" if tools.declared:
            return [*tools.schemas]
        case {"function": {"name": str(name)}} if name in tools.schemas:
            return [name]
        case "required" | {"function": {"name": str()}}:
            raise RequestError("tool_choice", "asks for a function that `tools` does not declare")
    problem = 'must be auto, none, required or {"type": "function", "function": {"name": ...}}'
    raise RequestError("tool_choice", problem)
