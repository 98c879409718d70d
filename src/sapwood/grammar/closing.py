"""An object that lists its properties gets no others, since models invent keys without end."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_COMBINERS = ("allOf", "anyOf", "oneOf")
_ON_KEYS = ("properties", "required", "additionalProperties", "patternProperties", "minProperties")


def close_objects(root: Schema) -> None:
    """In place. Whatever is malformed is left for the compiler to refuse.

    Schemas that describe one object together, as under `allOf`, would forbid each other's keys
    if each were closed. So only the outermost is, with the keys of them all.
    """
    schemas = list(subschemas(root))
    groups = {id(each): _joined(each, root) for each in schemas if _is_joint(each)}
    inner = {id(member) for group in groups.values() for member in group[1:]}
    for schema in schemas:
        group = groups.get(id(schema), [schema])
        if id(schema) in inner or not any(each.get("properties") for each in group):
            continue
        if any("additionalProperties" in each or "patternProperties" in each for each in group):
            continue
        listed = [name for each in group for name in _typed(each, "properties", dict)]
        required = [name for each in group for name in _typed(each, "required", list)]
        names = dict.fromkeys(name for name in listed + required if isinstance(name, str))
        least = max(_typed(each, "minProperties", int) for each in group)
        if least <= len(names) and isinstance(properties := schema.get("properties", {}), dict):
            schema["properties"] = {name: properties.get(name, True) for name in names}
            schema["additionalProperties"] = False


def _is_joint(schema: Schema) -> bool:
    """Whether several schemas apply to one value at once. A bare `anyOf` or `$ref` is not so."""
    num_parts = len(_typed(schema, "allOf", list)) + any(key in schema for key in _ON_KEYS)
    return bool(num_parts + sum(key in schema for key in ("anyOf", "oneOf", "$ref")) > 1)


def _joined(schema: Schema, root: Schema) -> list[Schema]:
    """The schema, and then all that it combines or refers to."""
    group, seen = [schema], {id(schema)}
    for each in group:
        members = [member for key in _COMBINERS for member in _typed(each, key, list)]
        for member in [*members, resolve(each.get("$ref"), root)]:
            if isinstance(member, dict) and id(member) not in seen:
                group.append(member)
                seen.add(id(member))
    return group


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
    for key in (*_COMBINERS, "prefixItems", "items"):
        children += _typed(schema, key, list)
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        children += _typed(schema, key, dict).values()
    for child in children:
        yield from subschemas(child)


def _typed(schema: Schema, key: str, kind: type) -> Any:
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()
