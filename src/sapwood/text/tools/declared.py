"""Checks a request's tools, and writes the constraints that hold calls to their schemas."""

import re
from dataclasses import dataclass
from typing import Any, Self

from sapwood.protocol.errors import RequestError
from sapwood.text.tools.formats import ToolFormat

MAX_TOOLS = 1024
_NAME = re.compile(r"[\w./-]{1,256}")
_ADD_ARGUMENTS = (
    *("required", "patternProperties", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
)

Schema = dict[str, Any]


@dataclass(frozen=True)
class Tools:
    declared: list[dict[str, Any]]  # as a chat template takes them
    schemas: dict[str, Schema]  # of each function's arguments, by name and in order
    strict: frozenset[str]

    @classmethod
    def of(cls, given: object) -> Self:
        given = [] if given is None else given
        if not isinstance(given, list) or len(given) > MAX_TOOLS:
            raise RequestError("tools", f"must be a list of at most {MAX_TOOLS} tools")
        functions: dict[str, dict[str, Any]] = {}
        for index, tool in enumerate(given):
            function = _function(tool, f"tools[{index}]")
            if functions.setdefault(function["name"], function) is not function:
                raise RequestError(f"tools[{index}].function.name", "is another tool's name too")
        return cls(
            [{"type": "function", "function": function} for function in functions.values()],
            {name: _arguments(function) for name, function in functions.items()},
            frozenset(name for name, function in functions.items() if function.get("strict")),
        )

    def array_schema(
        self, names: list[str], max_calls: int | None, otherwise: Schema | None = None
    ) -> Schema:
        """Of one or more calls in the format `JSON_ARRAY`, or else of a reply like `otherwise`."""
        definitions: dict[str, Schema] = {}

        def defined(schema: Schema) -> Schema:
            key = f"schema{len(definitions)}"
            definitions[key] = _moved(schema, f"#/$defs/{key}")
            return {"$ref": f"#/$defs/{key}"}

        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": defined(self.schemas[name])},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for name in names
        ]
        array = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
        array |= {"maxItems": max_calls} if max_calls else {}
        root = array if otherwise is None else {"anyOf": [array, defined(otherwise)]}
        return root | {"$defs": definitions}

    def structural_tag(self, layout: ToolFormat) -> dict[str, Any]:
        """Leaves the model free until it begins a call."""
        begin, _, end = layout.call.join(layout.around).partition("$ARGUMENTS")
        structures = [
            {
                "begin": begin.replace("$NAME", name),
                "schema": schema if name in self.strict else {"type": "object"},
                "end": end,
            }
            for name, schema in self.schemas.items()
        ]
        return {"type": "structural_tag", "structures": structures, "triggers": [layout.trigger]}


def _function(tool: object, where: str) -> dict[str, Any]:
    if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
        raise RequestError(where, 'must be {"type": "function", "function": {"name": ...}}')
    if tool.get("type") not in (None, "function"):
        raise RequestError(f"{where}.type", "must be function")
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        problem = "must be 1 to 256 letters, digits, underscores, hyphens, dots or slashes"
        raise RequestError(f"{where}.function.name", problem)
    kinds = {
        "description": (str, "text"),
        "parameters": (dict, "a schema"),
        "strict": (bool, "a flag"),
    }
    for key, (kind, noun) in kinds.items():
        if key in function and not isinstance(function[key], kind):
            raise RequestError(f"{where}.function.{key}", f"must be {noun}")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise RequestError(f"{where}.function.parameters", "must be the schema of an object")
    return function


def _arguments(function: dict[str, Any]) -> Schema:
    """A function that lists no parameters, and says nothing else of them, takes none."""
    schema: Schema = function.get("parameters") or {"properties": {}}
    if schema.get("properties") == {} and not any(map(schema.get, _ADD_ARGUMENTS)):
        schema = {"additionalProperties": False} | schema
    return {"type": "object"} | schema


def _moved(schema: Any, root: str) -> Any:
    """The schema, for a place inside another: its references to itself follow it to `root`."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    reference = moved.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = root + reference[1:]
    if isinstance(moved.get("$id"), str):  # it would make the schema a root again
        del moved["$id"]
    return moved
