"""Plain data to declared types. One declaration checks a field, words its refusal and documents it.

class Planting(Struct):
    depth_cm: Annotated[int, doc("Below the turf.", ge=1)] = 30

convert({"depth_cm": 0}, Planting)  # depth_cm: must be an integer of at least 1, not 0
"""

import difflib
import json
import operator
import re
from collections.abc import Mapping
from functools import cache, reduce
from os import PathLike
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from msgspec import UNSET, Meta, Struct, inspect

from sapwood.protocol.errors import RequestError, shown
from sapwood.protocol.json import Json

S = TypeVar("S", bound=Struct)

INT64_MAX = 2**63 - 1
Count = Annotated[int, Meta(ge=0, le=INT64_MAX)]
Positive = Annotated[int, Meta(ge=1, le=INT64_MAX)]
HIDDEN = Meta(extra_json_schema={"readOnly": True})  # a field that is not for clients to use

_MAX_PYTHON_DEPTH = 200
_type_info = cache(inspect.type_info)
_FAULT = re.compile(r"(.*?)(?: - at (`key` in )?`\$([^`]*)`)?", re.DOTALL)
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\[\.\.\.\]")
_ABOUT_A_FIELD = re.compile(r"Object (missing required|contains unknown) field `(.*)`", re.DOTALL)
_NOUNS = {
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
    "boolean": "true or false",
    "object": "an object",
    "array": "a list",
}
_BOUNDS = {
    "exclusiveMinimum": "above {}",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "maxProperties": "at most {} keys",
}


def doc(description: str, **bounds: Any) -> Meta:
    return Meta(description=description, **bounds)


def shaped(*kinds: Any) -> Meta:
    """Documents an `Any` field that is kept as given, and checked where it is used.

    Token ids are checked as an array, and a chat template must see every key of a message.
    """
    return Meta(extra_json_schema={"anyOf": [json_schema(kind) for kind in kinds]})


def convert(given: object, kind: Any, name: str = "", *, strict: bool = True) -> Any:
    """Raises RequestError, for the field `name` or one within it.

    A null in `given` itself takes its field's default, unless that is UNSET.
    """
    if isinstance(given, dict) and isinstance(kind, type) and issubclass(kind, Struct):
        kept = _nullable(kind)
        given = {key: value for key, value in given.items() if value is not None or key in kept}
    try:
        return msgspec.convert(given, kind, strict=strict)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, RequestError):  # from a `__post_init__`
            raise error.__cause__ from None
        if "got `float`" in str(error):
            whole = _with_integers(given, _type_info(kind))
            if whole is not given:
                return convert(whole, kind, name, strict=strict)
        raise _refusal(str(error), given, json_schema(kind), name) from None


def from_python(arguments: Mapping[str, Any], kind: type[S]) -> S:
    """From those of a call's arguments that are fields of `kind`. An `Any` stays as it is."""
    given = {
        name: as_plain(arguments[name], name) if name in checked_fields(kind) else arguments[name]
        for name in kind.__struct_fields__
        if name in arguments
    }
    converted: S = convert(given, kind)
    return converted


def as_plain(value: Any, name: str, depth: int = 0) -> Any:
    """What a Python caller gave, as JSON would have brought it."""
    if depth > _MAX_PYTHON_DEPTH:
        raise RequestError(name, f"is nested more than {_MAX_PYTHON_DEPTH} levels deep")
    if isinstance(value, str | PathLike):
        return valid_text(str(value), name)
    if isinstance(value, Mapping):
        keys = as_plain([*value], name)
        if any(isinstance(key, list) for key in keys):
            raise RequestError(name, "has a key that is neither a string nor a number")
        return {
            key: as_plain(each, name if "." in name else f"{name}.{key!s:.40}", depth + 1)
            for key, each in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [as_plain(each, name, depth + 1) for each in value]
    if hasattr(value, "tolist"):  # of NumPy, pandas or PyTorch
        return as_plain(value.tolist(), name, depth + 1)
    return value


def valid_text(text: str, name: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = f"is not valid Unicode: character {error.start} is a lone surrogate"
            raise RequestError(name, problem) from None
    return text


def is_set(value: object) -> bool:
    """Clients send the fields of features they do not use, as null, empty or false."""
    if isinstance(value, list):
        return any(map(is_set, value))
    return not (value is None or value is False or (isinstance(value, str | dict) and not value))


@cache
def json_schema(kind: Any) -> Json:
    """With no references, and without the fields that are `HIDDEN`. Do not change it."""
    (root,), components = msgspec.json.schema_components([kind], ref_template="{name}")

    def inlined(node: Json) -> Json:
        node = components.get(node.get("$ref", ""), {}) | node
        schema = {key: node[key] for key in node if key not in ("$ref", "title", "discriminator")}
        if "anyOf" in node:
            schema["anyOf"] = list(map(inlined, node["anyOf"]))
        if "properties" in node:
            public = (item for item in node["properties"].items() if "readOnly" not in item[1])
            schema["properties"] = {name: inlined(each) for name, each in public}
        for key in "items", "additionalProperties":
            if isinstance(node.get(key), dict):
                schema[key] = inlined(node[key])
        return schema

    return inlined(root)


def alternatives(schema: Json) -> list[Json]:
    members = schema.get("anyOf")
    return [leaf for each in members for leaf in alternatives(each)] if members else [schema]


def in_words(schema: Json) -> str:
    """What a JSON Schema admits, as in "must be ..."."""
    options = [each for each in alternatives(schema) if each.get("type") != "null"]
    return " or ".join(dict.fromkeys(map(_phrase, options))) or "null"


def _phrase(schema: Json) -> str:
    if "enum" in schema:
        return " or ".join(map(json.dumps, schema["enum"]))
    noun = _NOUNS.get(schema.get("type", ""), "anything")
    if "pattern" in schema:
        return f"{noun} that matches {schema['pattern']}"
    # The limits of the machine's own numbers would only distract.
    stated = [key for key in _BOUNDS if abs(schema.get(key, INT64_MAX)) < 2**62]
    if bounds := " and ".join(_BOUNDS[key].format(schema[key]) for key in stated):
        noun += f" {bounds}" if bounds.startswith("above") else f" of {bounds}"
    return f"{noun} (each {in_words(schema['items'])})" if schema.get("items") else noun


def _with_integers(value: Any, kind: inspect.Type) -> Any:
    """To JSON, 40.0 is an integer. A value that holds no such number is given back itself."""
    match kind, value:
        case inspect.Metadata(), _:
            return _with_integers(value, kind.type)
        case inspect.UnionType(), _:
            return reduce(_with_integers, kind.types, value)
        case inspect.IntType(), float() if value.is_integer() and abs(value) <= 2**53:
            return int(value)
        case inspect.LiteralType(), float() if value in kind.values:
            return int(value)
        case inspect.ListType(), list():
            items = [_with_integers(each, kind.item_type) for each in value]
            return value if all(map(operator.is_, items, value)) else items
        case inspect.StructType(), dict():
            given = (each for each in kind.fields if each.encode_name in value)
            new = {x.encode_name: _with_integers(value[x.encode_name], x.type) for x in given}
            return value if all(new[key] is value[key] for key in new) else value | new
    return value


@cache
def _nullable(kind: type[Struct]) -> set[str]:
    return {each.encode_name for each in msgspec.structs.fields(kind) if each.default is UNSET}


@cache
def checked_fields(kind: type[Struct]) -> frozenset[str]:
    """Those that are not `Any`, as a client spells them."""
    hints = get_type_hints(kind)
    declared = msgspec.structs.fields(kind)
    return frozenset(each.encode_name for each in declared if hints[each.name] is not Any)


def _refusal(message: str, value: Any, schema: Json, path: str) -> RequestError:
    """Follows the path in msgspec's message, through the value and its schema alike.

    An object whose `type` says what it is, such as a part of a message, is blamed as a whole
    for the fields that it needs.
    """
    fault = _FAULT.fullmatch(message)
    assert fault
    whole, problem = "", ""
    for step in _STEP.finditer(fault[3] or ""):
        options = _fitting(schema, value)
        if step[1]:
            whole = whole or path * (_is_tagged(options[0]) and step[1] in options[0]["required"])
            schema = {"anyOf": [each["properties"].get(step[1], {}) for each in options]}
            whole, value = "" if _lists_objects(schema) else whole, value[step[1]]
        elif step[2] and _lists_objects(schema):
            schema, value = options[0]["items"], value[int(step[2])]
        elif step[2]:
            problem = f"item {step[2]} is {shown(value[int(step[2])])}"
            problem = f"must be {in_words(schema)}, but {problem}"
            break
        elif (schema := options[0]["additionalProperties"])["type"] == "string":
            key = next(k for k, x in value.items() if not _is_text(x, schema.get("maxLength")))
            path, value = f"{path}.{key:.64}", value[key]
            break
        else:
            problem = f"each of its values must be {in_words(schema)}"
            break
        path = (path + step[0]).lstrip(".")

    if not problem and (about := _ABOUT_A_FIELD.fullmatch(fault[1])):
        holder = _fitting(schema, value)[0]
        if about[1] == "contains unknown":
            closest = difflib.get_close_matches(about[2][:40], holder["properties"], n=1)
            problem = f"has no field {shown(about[2])}"
            problem += "".join(f"; did you mean {each}?" for each in closest)
        else:
            wanted = holder["properties"][about[2]]
            whole = whole or path * (_is_tagged(holder) or wanted.get("type") == "object")
            path, problem = f"{path}.{about[2]}".lstrip("."), "is required"
    elif not problem and fault[2]:
        problem = f"has a wrong key ({fault[1]:.100})"
    problem = problem or f"must be {in_words(schema)}, not {shown(value)}"
    if whole:
        return RequestError(whole, f"{path.removeprefix(f'{whole}.')} {problem}")
    return RequestError(path or "body", problem)


def _is_text(value: object, max_length: int | None) -> bool:
    return isinstance(value, str) and len(value) <= (max_length or INT64_MAX)


def _is_tagged(schema: Json) -> bool:
    tags = schema["properties"].get("type", {}).get("enum", ())
    return len(tags) > 0 and "type" in schema["required"]


def _lists_objects(schema: Json) -> bool:
    items = [leaf for each in alternatives(schema) for leaf in alternatives(each.get("items", {}))]
    return any("properties" in each for each in items)


def _fitting(schema: Json, value: Any) -> list[Json]:
    """The alternatives for a list or an object: of tagged ones, that with its tag, or else all."""
    kind = "object" if isinstance(value, dict) else "array"
    options = [each for each in alternatives(schema) if each.get("type") == kind]
    if len(options) == 1:
        return options
    tagged = [x for x in options if x["properties"]["type"]["enum"] == [value.get("type")]]
    return tagged or options
