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
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target


def subschemas(schema: object) -> Iterator[Schema]:
    """Itself too, but not a `const` or a property's name that looks like one."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get(key) for key in ("items", "additionalItems", "additionalProperties")]
    for key in (*COMBINERS, "prefixItems", "items"):
        children += typed(schema, key, list)
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        children += typed(schema, key, dict).values()
    for child in children:
        yield from subschemas(child)


def typed(schema: Schema, key: str, kind: type) -> Any:
    """The keyword's value, or an empty one where it is absent or of another type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()
