"""Finds the way around a JSON schema, which may be malformed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

COMBINERS = ("allOf", "anyOf", "oneOf")
TOOL = "x-tool"  # marks the schema of a tool's arguments: its name, strict, and any path

# The keywords that hold schemas: one or a list of them, and several by name.
_HOLDERS = {
    *(*COMBINERS, "not", "if", "then", "else"),
    *("prefixItems", "items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_HOLDERS_BY_NAME = {
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
}
_IN_WRAPPERS = {"type", "name", "description", "strict", "schema", "json_schema"}


def unwrapped(given: Any) -> Any:
    """The schema inside OpenAI's `{"name": ..., "schema": ...}`, or inside a whole format."""
    while isinstance(given, dict) and given.keys() <= _IN_WRAPPERS:
        inner = given.get("schema", given.get("json_schema"))
        if not isinstance(inner, dict | bool):
            break
        given = inner
    return given


def resolve(reference: object, root: Schema) -> object:
    """What a local `$ref` points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    if reference[1:2] not in ("", "/"):
        return next((each for each in _nested(root) if each.get("$anchor") == reference[1:]), None)
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target


def subschemas(root: Schema) -> Iterator[Schema]:
    """Itself too, and all that a `$ref` leads to. Not a `const` or a name that looks like one."""
    tops: list[object] = [root]
    seen = set()
    for top in tops:  # it grows meanwhile
        for schema in _nested(top) if id(top) not in seen else ():
            if id(schema) not in seen:
                seen.add(id(schema))
                tops.append(resolve(schema.get("$ref"), root))
                yield schema


def _nested(schema: object) -> Iterator[Schema]:
    if not isinstance(schema, dict):
        return
    yield schema
    for child in children(schema):
        yield from _nested(child)


def children(schema: Schema) -> list[Schema]:
    found: list[Schema] = []
    with_children(schema, found.append)
    return found


def with_children(schema: Schema, change: Callable[[Schema], object]) -> Schema:
    """A copy, in which each schema directly inside it is changed."""

    def changed(value: object) -> object:
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLDERS:
            copy[keyword] = [*map(changed, value)] if isinstance(value, list) else changed(value)
        elif keyword in _HOLDERS_BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: changed(each) for name, each in value.items()}
    return copy


def fields(root: Schema) -> Iterator[tuple[tuple[str, ...], Schema]]:
    """Each schema that is in use, with the keys that first lead to it."""
    found: list[tuple[tuple[str, ...], Schema]] = [((), root)]
    seen = {id(root)}
    for path, schema in found:  # it grows meanwhile
        yield path, schema
        names = {id(each): (name,) for name, each in typed(schema, "properties", dict).items()}
        for inner in *children(schema | {"$defs": None}), resolve(schema.get("$ref"), root):
            if isinstance(inner, dict) and id(inner) not in seen:
                seen.add(id(inner))
                found.append((path + names.get(id(inner), ()), inner))


def placed(problem: str, schema: Schema, path: Iterable[str | int]) -> str:
    """Names the schema's tool, if it has one, and the field."""
    tool = typed(schema, TOOL, dict)
    steps = ".".join(map(str, [*typed(tool, "path", list), *path]))[-80:]
    place = [f"in tool {tool.get('name')!r}"] * bool(tool) + [f"at {steps!r}"] * bool(steps)
    return f"{', '.join(place)}: {problem}" if place else problem


def demand(schema: Schema, keyword: str, value: object) -> None:
    """Adds the keyword, beside any that is there."""
    if keyword not in schema:
        schema[keyword] = value
    elif isinstance(others := schema.setdefault("allOf", []), list):
        others.append({keyword: value})


def typed(schema: Schema, key: str, kind: type) -> Any:
    """The keyword's value, or an empty one where it is absent or of another type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()
