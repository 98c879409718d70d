"""Writes the structural tag that holds a model's calls to their schemas, in its own format."""

import json
import re
from contextlib import suppress
from typing import Any

from sapwood.protocol.json import Json
from sapwood.text.tools.declared import Schema, Tools, moved
from sapwood.text.tools.formats.base import ToolFormat
from sapwood.text.tools.values import FENCE, FENCED, bare, referent

_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_OF_PLAIN_OBJECTS = _NOTES | {"type", "properties", "required", "additionalProperties"}
_OF_PLAIN_STRINGS = _NOTES | {"type", "pattern", "minLength", "maxLength"}
_NOT_STRINGS = ("integer", "number", "boolean", "array", "object", "null")
_MAX_REFERENCES = 32  # in a tool: each argument gets its own copy of what it refers to
_MAX_LENGTH = 1 << 20
_MAX_PATTERNED_LENGTH = 128  # with both rules, a mask of bare text takes more than its allowance

# The parts of a regex that mean the same to JSON Schema and to a grammar.
_CODE = "x[0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"
_ESCAPE = rf"\\(?:[dDwWsSnrt]|{_CODE}|[^\w<>\x80-\U0010ffff])"
_REGEX_PART = re.compile(
    rf"{_ESCAPE}|\[(?:{_ESCAPE}|(?!&&|--|~~)[^\\\[\]])++\]|\((?:\?[is]*:|(?!\?))"
    r"|(?:[*+?]|\{\d{1,4}(?:,\d{0,4})?\})(?!\+)|[^\\\[({*+?^$]"
)


class _UnfitError(Exception):
    """The format's own way to write arguments cannot be held to this schema."""


def structural_tag(
    tools: Tools, layout: ToolFormat, forced: list[str] | None = None, max_calls: int | None = None
) -> Json | None:
    """Leaves the model free until it begins a call, or has it call some of `forced` at once.

    None if the format cannot be held so.
    """
    with suppress(_UnfitError):
        structures = [
            structure
            for name in forced or tools.schemas
            for structure in _structures(tools, name, layout, bool(forced) or name in tools.strict)
        ]
        begin, end = ("", "") if layout.held_calls else layout.around
        return {
            "type": "structural_tag",
            "structures": structures,
            "triggers": [] if forced else [*layout.triggers],
            "first_triggers": [] if forced else [*layout.first_triggers],
            "run": {"begin": begin, "separator": layout.between, "end": end},
            "stop_after_first": layout.is_message or max_calls == 1,
        }
    return None


def _structures(tools: Tools, name: str, layout: ToolFormat, is_strict: bool) -> list[Json]:
    """A tool's call in each spelling. Arguments that pairs cannot hold are one JSON object."""
    calls = layout.held_calls or (layout.call,)
    arguments: Json = {"schema": tools.marked(name) if is_strict else {"type": "object"}}
    if layout.pair:
        try:
            arguments = {"fields": _fields(tools, name, layout, is_strict)}
            arguments["separator"] = layout.pair_separator
        except _UnfitError:
            if layout.json_call is None:
                raise
            calls = (layout.json_call, *calls[1:])
    ends = (each.partition("$ARGUMENTS") for each in calls)
    return [
        {"begin": begin.replace("$NAME", name), **arguments, "end": end} for begin, _, end in ends
    ]


def _fields(tools: Tools, name: str, layout: ToolFormat, is_strict: bool) -> list[Json]:
    """One for each argument, in their order."""
    schema = tools.schemas[name]
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and schema.keys() <= _OF_PLAIN_OBJECTS
        and not schema.get("additionalProperties")
        and json.dumps(schema).count('"$ref"') <= _MAX_REFERENCES
        and all(re.fullmatch(r"[\w$@.-]+", key) for key in properties)
    ):
        raise _UnfitError
    assert layout.pair
    before, _, end = layout.pair.partition("$VALUE")
    fields: list[Json] = []
    # Gemma 4 has only ever seen its arguments in the alphabet's order.
    for key in sorted(properties, key=str.lower) if layout.notation is FENCED else properties:
        own, begin = properties[key], before.replace("$KEY", key)
        if layout.notation is None:
            value = _bare_value(own, schema) if is_strict else {}
            # Free text runs up to the closing tag, with or without the line break before that.
            field: Json = {"begin": begin, "end": end if value else end.lstrip(), **value}
        elif layout.notation is FENCED and isinstance(own, dict) and own.get("type") == "string":
            value = _bare_value(own, schema) if is_strict else {}
            field = {"begin": begin + FENCE, "end": FENCE, **value}
        else:  # either notation reads JSON too
            field = {"begin": begin, "end": "", "schema": _rooted(own, schema) if is_strict else {}}
        if isinstance(held := field.get("schema"), dict):
            field["schema"] = tools.marked(name, held, key)
        fields.append(field | {"optional": not (is_strict and key in required)})
    return fields


def _bare_value(schema: Any, root: Schema) -> Json:
    """JSON if it cannot be a string. Or else any text, some texts, or those of some patterns."""
    branches = _branches(schema, root)
    listing = [each for each in branches if each.keys() & {"enum", "const"}]
    others = [each for each in branches if not each.keys() & {"enum", "const"}]
    if others and all(kind in _NOT_STRINGS for each in branches for kind in _types(each)):
        return {"schema": _rooted(schema, root)}
    if any(each.keys() <= _NOTES | {"type"} and "string" in _types(each) for each in others):
        return {}
    if any(each.keys() - _NOTES - {"type"} not in ({"enum"}, {"const"}) for each in listing):
        raise _UnfitError
    listed = [each.get("enum", [each.get("const")]) for each in listing]
    if len(others) > 1 or not all(values and isinstance(values, list) for values in listed):
        raise _UnfitError
    choices = [bare(value) for values in listed for value in values]
    return {"choices": choices, "patterns": _patterns(others[0]) if others else []}


def _patterns(schema: Schema) -> list[str]:
    """A string that suits the schema matches each of these whole."""
    least, most = schema.get("minLength", 0), schema.get("maxLength", _MAX_LENGTH)
    pattern = schema.get("pattern", "")
    if not (
        schema.keys() <= _OF_PLAIN_STRINGS
        and schema.get("type") == "string"
        and type(least) is type(most) is int
        and 0 <= least <= most <= _MAX_LENGTH
        and isinstance(pattern, str)
        and not (pattern and max(least, schema.get("maxLength", 0)) > _MAX_PATTERNED_LENGTH)
    ):
        raise _UnfitError
    length = f"(?s:.{{{least},{most if 'maxLength' in schema else ''}}})"
    return [length, _whole(pattern)] if pattern else [length]


def _whole(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    is_begun, at = pattern.startswith("^"), int(pattern.startswith("^"))
    depth, has_branches = 0, False
    while part := _REGEX_PART.match(pattern, at):
        depth += part[0].startswith("(") - (part[0] == ")")
        has_branches |= part[0] == "|" and not depth
        at = part.end()
    rest = pattern[at:]
    if rest not in ("", "$") or (has_branches and (is_begun or rest)):
        raise _UnfitError
    try:
        re.compile(pattern)
    except (re.error, RecursionError):
        raise _UnfitError from None
    anything = "(?s:.*)"
    return f"{anything * (not is_begun)}(?:{pattern[is_begun:at]}){anything * (not rest)}"


def _rooted(schema: Any, root: Schema) -> Any:
    """An argument's schema, with whatever it refers to."""
    own = moved(schema, "#/$defs/root")
    return own | {"$defs": {"root": moved(root, "#/$defs/root")}} if own != schema else own


def _branches(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value has to suit one. Null is a constant."""
    waiting, seen, branches = [schema], set[int](), list[Schema]()
    for each in waiting:  # it grows meanwhile
        if not isinstance(each, dict) or id(each) in seen:
            raise _UnfitError
        seen.add(id(each))
        keywords = each.keys() - _NOTES
        if keywords == {"$ref"}:
            waiting.append(referent(each["$ref"], root))
        elif keywords == {"anyOf"} and isinstance(each["anyOf"], list) and each["anyOf"]:
            waiting += each["anyOf"]
        else:
            branches.append(each | {"const": None} if each.get("type") == "null" else each)
    return branches


def _types(schema: Schema) -> list[Any]:
    named = schema.get("type", "string")  # of all that it admits, this is what matters here
    return named if isinstance(named, list) else [named]
