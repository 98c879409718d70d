"""Checks a request's tools, and writes the schema of a forced call."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from sapwood.protocol.errors import RequestError
from sapwood.protocol.schema import convert

_ADD_ARGUMENTS = (
    *("required", "patternProperties", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
)

Schema = dict[str, Any]
ToolName = Annotated[str, Meta(pattern=r"^[\w./-]{1,256}$(?!\n)")]
TOOL_LIST = Meta(max_length=1024)


class FunctionSpec(Struct):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class ChatTool(Struct):
    function: FunctionSpec
    type: Literal["function"] | None = None


ChatTools = Annotated[list[ChatTool], TOOL_LIST]


@dataclass(frozen=True)
class Tools:
    declared: list[dict[str, Any]]  # as a chat template takes them
    schemas: dict[str, Schema]  # of each function's arguments, by name and in order
    strict: frozenset[str]

    @classmethod
    def of(cls, given: Any) -> Self:
        """From OpenAI-style tools. A function's other keys reach the template too."""
        convert(given, ChatTools | None, "tools")
        return cls.of_functions(tool["function"] for tool in given or ())

    @classmethod
    def of_functions(cls, checked: Iterable[dict[str, Any]]) -> Self:
        """Each has the fields of a `FunctionSpec`."""
        functions: dict[str, dict[str, Any]] = {}
        for index, given in enumerate(checked):
            function = {key: value for key, value in given.items() if value is not None}
            where = f"tools[{index}].function"
            if function.get("parameters", {}).get("type", "object") != "object":
                raise RequestError(f"{where}.parameters", "must be the schema of an object")
            if functions.setdefault(function["name"], function) is not function:
                raise RequestError(f"{where}.name", "is another tool's name too")
        return cls(
            [{"type": "function", "function": function} for function in functions.values()],
            {name: _arguments(function) for name, function in functions.items()},
            frozenset(name for name, function in functions.items() if function.get("strict")),
        )

    def marked(self, name: str, schema: Schema | None = None, *path: str) -> Schema:
        """The tool's schema, or one for a part of it, with what a grammar must know of the tool."""
        mark = {"name": name, "strict": name in self.strict, "path": [*path]}
        return (self.schemas[name] if schema is None else schema) | {"x-tool": mark}

    def array_schema(
        self, names: list[str], max_calls: int | None, otherwise: Schema | None = None
    ) -> Schema:
        """Of one or more calls in the format `JSON_ARRAY`, or else of a reply like `otherwise`."""
        definitions: dict[str, Schema] = {}

        def defined(schema: Schema) -> Schema:
            key = f"schema{len(definitions)}"
            definitions[key] = moved(schema, f"#/$defs/{key}")
            return {"$ref": f"#/$defs/{key}"}

        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": defined(self.marked(name))},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for name in names
        ]
        array = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
        array |= {"maxItems": max_calls} if max_calls else {}
        root = array if otherwise is None else {"anyOf": [array, defined(otherwise)]}
        return root | {"$defs": definitions}


def _arguments(function: dict[str, Any]) -> Schema:
    """A function that lists no parameters, and says nothing else of them, takes none."""
    schema: Schema = function.get("parameters") or {"properties": {}}
    if schema.get("properties") == {} and not any(map(schema.get, _ADD_ARGUMENTS)):
        schema = {"additionalProperties": False} | schema
    return {"type": "object"} | schema


def moved(schema: Any, root: str) -> Any:
    """The schema, for a place inside another: its references to itself follow it to `root`."""
    if isinstance(schema, list):
        return [moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: moved(value, root) for key, value in schema.items()}
    reference = result.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        result["$ref"] = root + reference[1:]
    if isinstance(result.get("$id"), str):  # it would make the schema a root again
        del result["$id"]
    return result
