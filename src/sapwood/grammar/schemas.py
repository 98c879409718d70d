"""Finds the way around a JSON schema, which may be malformed."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

COMBINERS = ("allOf", "anyOf", "oneOf")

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
    children = [schema.get(key) for key in ("items", "additionalItems", "additionalProperties")]
    for key in (*COMBINERS, "prefixItems", "items"):
        children += typed(schema, key, list)
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        children += typed(schema, key, dict).values()
    for child in children:
        yield from _nested(child)


def typed(schema: Schema, key: str, kind: type) -> Any:
    """The keyword's value, or an empty one where it is absent or of another type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()
