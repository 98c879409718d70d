"""The values of arguments that are not written in JSON. Nothing is evaluated."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec

from sapwood.text.markup import APOSTROPHE

_MAX_LITERAL_CHARACTERS = 1 << 18  # Python's parser takes hundreds of bytes for each
_WORDS = {"true": True, "false": False, "null": None}
_TYPE_NAMES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_INNER_APOSTROPHE = re.compile(rf"(?<=\w){APOSTROPHE.pattern}")
_OF_STRINGS = frozenset({"pattern", "minLength", "maxLength"})

FENCE = '<|"|>'  # Gemma 4's quote, inside which nothing is escaped
_FENCED_PART = re.compile(
    r'<\|"\|>(?P<string>.*?)(?:<\|"\|>|\Z)|"(?:\\.|[^"\\])*+"?'
    r'|(?P<word>(?:(?!<\|"\|>)[^"{}\[\],:])++)(?P<colon>:)?',
    re.DOTALL,
)

# Python would warn of each odd escape in a model's literals.
_SOURCE = "<model output>"
warnings.filterwarnings("ignore", module=_SOURCE)


@dataclass(frozen=True)
class Notation:
    """A syntax in which a value shows its type."""

    write: Callable[[Any], str]
    read: Callable[[str], Any]  # what is no value stays text


def bare(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed(text: str, key: str, schema: Mapping[str, Any]) -> Any:
    """Bare text says nothing of its type, so the `schema` of the tool's arguments does."""
    value, kinds = literal(text.strip()), set[str]()
    for part in _parts(_schemas_of(key, schema), schema):
        named = part.get("type", "string" if part.keys() & _OF_STRINGS else None)
        listed = [part["const"]] if "const" in part else part.get("enum")
        if part.get("nullable") is True:
            kinds.add("null")
        if isinstance(listed, list):
            if text in listed:
                return text
            kinds.update(map(_type_name, listed))
        else:
            kinds.update(each for each in _as_list(named) if isinstance(each, str))
    if "integer" in kinds and not (isinstance(value, float) and value % 1):
        kinds.add("number")
    is_text = isinstance(value, str) or ("string" in kinds and _type_name(value) not in kinds)
    return text if is_text else value


def literal(text: str) -> Any:
    """The value of JSON or of a Python literal. Anything else stays text."""
    for parse in msgspec.json.decode, _python_literal:
        with suppress(
            ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError
        ):
            # The round trip refuses what JSON cannot hold, such as infinities and lone surrogates.
            return msgspec.json.decode(json.dumps(parse(text), ensure_ascii=False))
    return text


def members(text: str) -> dict[str, Any]:
    """Those of an object, with or without its braces. Any other text has none."""
    values = map(literal, (text, f"{{{text}}}"))
    return next((value for value in values if isinstance(value, dict)), {})


def listed_keys(schema: Mapping[str, Any]) -> list[str]:
    """The names of a tool's arguments, in their order."""
    listed = (each.get("properties") for each in _parts([schema], schema))
    return [key for each in listed if isinstance(each, dict) for key in each]


def _schemas_of(key: str, root: Mapping[str, Any]) -> list[Any]:
    """Those that an argument may be held to."""
    objects = list(_parts([root], root))
    listed = (each.get("properties") for each in objects)
    if named := [each[key] for each in listed if isinstance(each, dict) and key in each]:
        return named
    patterned = (each.get("patternProperties") for each in objects)
    return [
        *(each.get("additionalProperties") for each in objects),
        *(schema for each in patterned if isinstance(each, dict) for schema in each.values()),
    ]


def _parts(schemas: list[Any], root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The schemas, and all that they refer to or are combined of, each once."""
    seen = set()
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            for keyword in "anyOf", "oneOf", "allOf", "then", "else":
                schemas += _as_list(schema.get(keyword))
            schemas.append(referent(schema.get("$ref"), root))


def referent(reference: object, root: Any) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            root = root[int(name) if isinstance(root, list) else name]
        return root
    return None


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def _python_literal(text: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARACTERS:
        return text
    try:
        tree = ast.parse(text, _SOURCE, mode="eval")
    except SyntaxError:  # some templates show strings with their line breaks as they are
        tree = ast.parse(text.replace("\n", "\\n"), _SOURCE, mode="eval")
    return ast.literal_eval(_JsonWords().visit(tree))


class _JsonWords(ast.NodeTransformer):
    """Models mix JSON's true, false and null into Python."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _read_python(text: str) -> Any:
    """Some templates show strings with their quotes unescaped, and models follow them."""
    for spelling in text, _INNER_APOSTROPHE.sub(r"\\'", text):
        if (value := literal(spelling)) != spelling:
            return value
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if is_quoted else text


def _write_fenced(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_write_fenced(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write_fenced, value))}]"
    return f"{FENCE}{value}{FENCE}" if isinstance(value, str) else json.dumps(value)


def _read_fenced(text: str) -> Any:
    """It is JSON but for its fences and its bare keys, and may be plain JSON."""

    def as_json(part: re.Match[str]) -> str:
        if part["colon"] and part["word"].strip():
            return f"{json.dumps(part['word'].strip())}:"
        return part[0] if part["string"] is None else json.dumps(part["string"], ensure_ascii=False)

    respelled = _FENCED_PART.sub(as_json, text)
    return text if (value := literal(respelled)) == respelled else value


PYTHON, FENCED = Notation(repr, _read_python), Notation(_write_fenced, _read_fenced)
