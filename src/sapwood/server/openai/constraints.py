"""What a request demands of its output: a constraint, and calls to its tools."""

from dataclasses import dataclass, field
from typing import Any

from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.server.common.spellings import Constraint, constraint_of
from sapwood.server.http.body import Body
from sapwood.text.tools.declared import Schema, Tools
from sapwood.text.tools.formats import HERMES, JSON_ARRAY, ToolFormat
from sapwood.text.turn import Calling


@dataclass(frozen=True)
class Demands:
    constraint: Constraint | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)  # for the prompt
    calling: Calling | None = None
    told_format: ToolFormat | None = None  # where the constraint cannot admit the model's own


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
