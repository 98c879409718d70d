"""What a request demands of its output: a constraint, and calls to its tools."""

from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.protocol.errors import RequestError
from sapwood.server.common.spellings import AskedConstraint
from sapwood.text.tools.declared import Schema, Tools
from sapwood.text.tools.formats.base import ToolFormat
from sapwood.text.tools.formats.objects import HERMES, JSON_ARRAY
from sapwood.text.tools.strict import structural_tag
from sapwood.text.turn import Calling

ToolMode = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class ToolUse:
    tools: Tools
    mode: ToolMode = "auto"
    is_parallel: bool = True
    named: str | None = None  # the one function that is required, once

    def forced_names(self) -> list[str]:
        if self.mode != "required":
            return []
        names = [name for name in self.tools.schemas if self.named in (None, name)]
        if not (names or self.named):
            problem = "requires a call, but leaves no function to call, and no hosted tool is run"
            raise RequestError("tool_choice", problem)
        if not names:
            raise RequestError("tool_choice", "asks for a function that `tools` does not declare")
        return names


@dataclass(frozen=True)
class Demands:
    constraint: AskedConstraint | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)  # for the prompt
    calling: Calling | None = None
    told_format: ToolFormat | None = None  # where the constraint cannot admit the model's own


def demands_of(
    use: ToolUse, constraint: AskedConstraint | None, layout: ToolFormat, continues: bool
) -> Demands:
    """`layout` is how the model writes calls of its own accord. It `continues` a begun answer."""
    tools, forced = use.tools, use.forced_names()
    if not tools.declared or use.mode == "none":
        return Demands(constraint)
    max_calls = 1 if use.named or not use.is_parallel else None

    # A response's format is for replies that call nothing. Any other constraint leaves no room.
    if constraint and constraint.is_format and constraint.parameter == "json_schema":
        otherwise: Schema | None = constraint.value
    elif constraint and (forced or tools.strict):
        raise RequestError(constraint.origin, "cannot be combined with forced or strict tools")
    else:
        otherwise = None
    if forced and (tag := structural_tag(tools, layout, forced, max_calls)):
        calling = Calling(layout, tools.schemas, max_calls, is_forced=True, is_held=True)
        return Demands(AskedConstraint("tools", "structural_tag", tag), tools.declared, calling)
    # Only a grammar that is all JSON can take up a value that has been begun.
    own = None if forced or continues or otherwise is None else layout.only_first
    if constraint and own and (tag := structural_tag(tools, own, [*tools.schemas], max_calls)):
        either = AskedConstraint(
            constraint.origin, "structural_tag", tag | {"otherwise": otherwise}
        )
        return Demands(either, tools.declared, Calling(own, tools.schemas, max_calls, is_held=True))
    if forced or otherwise is not None:
        names = forced or [*tools.schemas]
        schema = tools.array_schema(names, max_calls, None if forced else otherwise)
        origin = constraint.origin if constraint and not forced else "tools"
        constraint = AskedConstraint(origin, "json_schema", schema)
        calling = Calling(
            JSON_ARRAY, tools.schemas, max_calls, is_forced=bool(forced), is_held=True
        )
        return Demands(constraint, tools.declared, calling, None if forced else JSON_ARRAY)

    told_format = None
    if tools.strict:
        if (tag := structural_tag(tools, layout, max_calls=max_calls)) is None:
            told_format, tag = HERMES, structural_tag(tools, HERMES, max_calls=max_calls)
        constraint = AskedConstraint("tools", "structural_tag", tag)
    calling = Calling(told_format or layout, tools.schemas, max_calls, is_held=bool(tools.strict))
    return Demands(constraint, tools.declared, calling, told_format)
