"""Says what llguidance has no keyword for in the keywords that it has, wherever that is exact."""

import math
from itertools import permutations

from sapwood.grammar.schemas import COMBINERS, Schema, demand, resolve, subschemas, typed

MAX_UNIQUE_CHOICES = 5  # whose 326 arrangements are listed
MAX_WAYS = 64  # into which the choices among a schema's keys may split it

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_NOTES = {"title", "description", "default", "examples", "$comment"}
_IN_PLACE = {*COMBINERS, "$ref", "if", "dependentSchemas", "contains"}


def rewrite_keywords(root: Schema) -> None:
    """In place. The schema admits the same values afterwards."""
    ways_left = MAX_WAYS
    for schema in [*subschemas(root)]:
        _unevaluated(schema)
        _negation(schema)
        _property_names(schema, root)
        _unique_items(schema, root)
        _exclusive_keys(schema)
        needs = typed(schema, "dependentRequired", dict)
        if needs and 2 ** len(needs) <= ways_left:
            ways_left //= 2 ** len(needs)
            for name, others in schema.pop("dependentRequired").items():
                both = {"allOf": [{"required": [name]}, {"required": others}]}
                demand(schema, "anyOf", [_without(name), both])


def _said(schema: object, root: Schema | None = None) -> Schema | None:
    """Its keywords, or those of what it refers to, less the notes."""
    if not isinstance(schema, dict):
        return {} if schema is True else None
    said = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
    return _said(resolve(said["$ref"], root)) if root and said.keys() == {"$ref"} else said


def _strings(schema: Schema | None) -> list[str] | None:
    """All that it admits, if it lists them."""
    rest = {key: x for key, x in (schema or {}).items() if (key, x) != ("type", "string")}
    listed = [rest["const"]] if rest.keys() == {"const"} else rest.get("enum")
    if len(rest) == 1 and isinstance(listed, list) and all(isinstance(x, str) for x in listed):
        return [*dict.fromkeys(listed)]
    return None


def _without(name: str) -> Schema:
    return {"properties": {name: False}}


def _unevaluated(schema: Schema) -> None:
    plain = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
    for keyword in schema.keys() & plain:
        if plain[keyword] in schema or schema[keyword] is True:
            del schema[keyword]
        elif not schema.keys() & _IN_PLACE:
            schema[plain[keyword]] = schema.pop(keyword)


def _negation(schema: Schema) -> None:
    match _said(schema.get("not")):
        case {"required": [str(name)], **rest} if not rest:
            demand(schema, "allOf", [{"type": "object"} | _without(name)])
        case {"type": str(kind), **rest} if not rest and kind in _TYPES:
            demand(schema, "type", [each for each in _TYPES if each != kind])
        case {**rest} if not rest:
            demand(schema, "allOf", [False])
        case _:
            return
    del schema["not"]


def _property_names(schema: Schema, root: Schema) -> None:
    if (names := _said(schema.get("propertyNames"), root)) is None:
        return
    if names.get("type") == "string":
        del names["type"]
    listed, member = typed(schema, "properties", dict), schema.get("additionalProperties", True)
    if not names:
        del schema["propertyNames"]
    elif "patternProperties" in schema:
        return
    elif (keys := _strings(names)) is not None:
        schema["properties"] = {key: listed.get(key, member) for key in keys}
        schema["additionalProperties"] = False
        del schema["propertyNames"]
    elif not listed and (pattern := _pattern_in(names)):
        schema |= {"patternProperties": {pattern: member}, "additionalProperties": False}
        if not names:
            del schema["propertyNames"]


def _pattern_in(names: Schema) -> str | None:
    """Takes out the keywords that it stands for."""
    if typed(names, "pattern", str):
        return str(names.pop("pattern"))
    lengths = {key: names.pop(key) for key in ("minLength", "maxLength") if typed(names, key, int)}
    least, most = lengths.get("minLength", 0), lengths.get("maxLength", "")
    return rf"^[\s\S]{{{least},{most}}}$" if lengths else None


def _unique_items(schema: Schema, root: Schema) -> None:
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("uniqueItems") is not True or "prefixItems" in schema:
        return
    choices = _strings(_said(schema.get("items"), root))
    if choices is not None and len(choices) <= MAX_UNIQUE_CHOICES and schema.get("type") == "array":
        sizes = range(len(choices) + 1)
        demand(schema, "enum", [[*each] for size in sizes for each in permutations(choices, size)])
        del schema["uniqueItems"]


def _exclusive_keys(schema: Schema) -> None:
    """A `oneOf` of bare `required`s: one branch's keys, and not all of any other's."""
    branches = [_said(each) or {} for each in typed(schema, "oneOf", list)]
    groups = [typed(each, "required", list) for each in branches if each.keys() == {"required"}]
    if len(groups) < max(2, len(branches)) or math.prod(map(len, groups)) > MAX_WAYS:
        return
    if not all(isinstance(name, str) for group in groups for name in group):
        return
    options: list[object] = []
    for own in groups:
        lacking = [
            [_without(x) for x in each if x not in own] for each in groups if each is not own
        ]
        if all(lacking):
            rivals = [{"anyOf": each} for each in lacking]
            options.append({"type": "object", "required": own, "allOf": rivals})
    del schema["oneOf"]
    demand(schema, "anyOf", options or [False])
