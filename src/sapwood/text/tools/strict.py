"""Writes the structural tag that holds a model's calls to their schemas, in its own format."""

import json
from contextlib import suppress
from typing import Any

from sapwood.protocol.json import Json
from sapwood.text.tools.declared import Schema, Tools, moved
from sapwood.text.tools.formats import ToolFormat
from sapwood.text.tools.values import bare, referent

_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_OF_PLAIN_OBJECTS = _NOTES | {"type", "properties", "required", "additionalProperties"}
_NOT_STRINGS = ("integer", "number", "boolean", "array", "object", "null")
_MAX_REFERENCES = 32  # in a tool: each argument gets its own copy of what it refers to


class _UnfitError(Exception):
    """Bare text cannot be held to this schema."""


def structural_tag(tools: Tools, layout: ToolFormat) -> Json | None:
    """Leaves the model free until it begins a call. None if the format cannot be held so."""
    if not layout.triggers:
        return None
    structures = []
    with suppress(_UnfitError):
        for call in layout.json_calls or [layout.call.join(layout.around)]:
            begin, _, end = call.partition("$ARGUMENTS")
            for name in tools.schemas:
                is_strict = name in tools.strict
                arguments: Json = {
                    "schema": tools.marked(name) if is_strict else {"type": "object"}
                }
                if layout.pair and not layout.json_calls:
                    arguments = {"fields": _fields(tools, name, layout.pair)}
                structures.append({"begin": begin.replace("$NAME", name), **arguments, "end": end})
        tag = {"type": "structural_tag", "structures": structures, "triggers": [*layout.triggers]}
        return tag | {"stop_after_first": layout.is_message}
    return None


def _fields(tools: Tools, name: str, pair: str) -> list[Json]:
    """One for each argument, in their order."""
    schema, is_strict = tools.schemas[name], name in tools.strict
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and schema.keys() <= _OF_PLAIN_OBJECTS
        and not schema.get("additionalProperties")
        and json.dumps(schema).count('"$ref"') <= _MAX_REFERENCES
    ):
        raise _UnfitError
    before, _, end = pair.partition("$VALUE")
    fields = []
    for key, own in properties.items():
        value = _value(own, schema) if is_strict else {}
        if "schema" in value:
            value["schema"] = tools.marked(name, value["schema"], key)
        # Free text runs up to the closing tag, with or without the line break before that.
        ends = {"begin": before.replace("$KEY", key), "end": end if value else end.lstrip()}
        fields.append(ends | value | {"optional": not (is_strict and key in required)})
    return fields


def _value(schema: Any, root: Schema) -> Json:
    """JSON if it cannot be a string, or else one of some texts, or else any text."""
    branches = _branches(schema, root)
    if all(each.keys() & {"enum", "const"} for each in branches):
        if any(each.keys() - _NOTES - {"type"} not in ({"enum"}, {"const"}) for each in branches):
            raise _UnfitError
        listed = [each.get("enum", [each.get("const")]) for each in branches]
        if not all(values and isinstance(values, list) for values in listed):
            raise _UnfitError
        return {"choices": [bare(value) for values in listed for value in values]}
    if all(kind in _NOT_STRINGS for each in branches for kind in _types(each)):
        own = moved(schema, "#/$defs/root")
        is_referring = own != schema
        return {
            "schema": own | {"$defs": {"root": moved(root, "#/$defs/root")}}
            if is_referring
            else own
        }
    if any(each.keys() <= _NOTES | {"type"} and "string" in _types(each) for each in branches):
        return {}
    raise _UnfitError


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
