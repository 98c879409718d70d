"""A JSON schema as a regular expression, for programs that constrain with `regex`."""

import json
import math
import re
import sys
from functools import cache
from typing import Any

import regex

from sapwood.grammar.formats import CALENDAR
from sapwood.grammar.schemas import Schema, resolve

_CHARACTER = r'(?:[^"\\\x00-\x1f\x7f]|\\["\\/bfnrt])'
_ESCAPED = "".join(map(chr, range(32))) + '"\\'
# A class, an escape, an anchor, or a bare character that may need an escape.
_ATOM = re.compile(
    r"\[\^?\]?(?:\\.|[^\\\]])*\]|\\(?:[pP]\{.*?\}|x..|u.{4}|U.{8}|.)|[.^$\"\x00-\x1f]", re.DOTALL
)
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_FORMATS = CALENDAR | {"uuid": r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"}
_KEYWORDS = {
    "null": set(),
    "boolean": set(),
    "number": set(),
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}
_FREE_DEPTH = 2  # how deep a value of any type may nest: a regex cannot count


def build_regex_from_object(object: Any, whitespace_pattern: str | None = None) -> str:
    """Takes a pydantic model, a schema, or its JSON. Raises ValueError on what no regex can say."""
    schema = object.model_json_schema() if hasattr(object, "model_json_schema") else object
    schema = json.loads(schema) if isinstance(schema, str) else schema
    return _Builder(schema, whitespace_pattern).value(schema)


class _Builder:
    def __init__(self, root: Schema, whitespace_pattern: str | None) -> None:
        self._root = root
        self._gap = gap = "" if whitespace_pattern is None else f"(?:{whitespace_pattern})"
        self._comma, self._colon = (f"{gap},{gap}", f"{gap}:{gap}") if gap else (", ", ": ")
        self._open_references: list[str] = []

    def value(self, schema: object, depth: int = _FREE_DEPTH) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object, not {schema!r}")
        keywords = schema.keys() - _ANNOTATIONS
        if not keywords:
            kinds = ["null", "boolean", "number", "string", *["array", "object"] * (depth > 0)]
            return _either([self._typed(kind, {}, depth - 1) for kind in kinds])
        if keywords == {"$ref"}:
            return self._referred(schema["$ref"])
        if keywords == {"anyOf"} or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            return _either([self.value(each) for each in schema[keywords.pop()]])
        if keywords == {"oneOf", "discriminator"}:  # so no value suits two
            return _either([self.value(each) for each in schema["oneOf"]])
        if keywords & {"const", "enum"}:
            _refuse(keywords - {"const", "enum", "type"})
            listed = [schema["const"]] if "const" in schema else schema["enum"]
            return _either([_literal(each) for each in listed])
        kinds = schema.get("type", "object" if "properties" in schema else [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if not set(kinds) <= _KEYWORDS.keys():
            raise ValueError(f"type: must be one of {', '.join(_KEYWORDS)}")
        _refuse(keywords.difference({"type"}, *(_KEYWORDS[kind] for kind in kinds)))
        return _either([self._typed(kind, schema, depth) for kind in kinds])

    def _referred(self, reference: str) -> str:
        if reference in self._open_references:
            raise ValueError(f"$ref: {reference} is recursive; use json_schema instead of regex")
        if (target := resolve(reference, self._root)) is None:
            raise ValueError(f"$ref: {reference} is not in this schema")
        self._open_references.append(reference)
        pattern = self.value(target)
        self._open_references.pop()
        return pattern

    def _typed(self, kind: str, schema: Schema, depth: int) -> str:
        match kind:
            case "integer":
                return _integer(schema)
            case "string":
                return _string(schema)
            case "array":
                return rf"\[{self._gap}{self._items(schema, depth)}{self._gap}\]"
            case "object":
                return rf"\{{{self._gap}{self._members(schema, depth)}{self._gap}\}}"
        return {"null": "null", "boolean": "(?:true|false)", "number": _NUMBER}[kind]

    def _items(self, schema: Schema, depth: int) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if leading := schema.get("prefixItems"):
            if not least <= len(leading) <= (len(leading) if most is None else most):
                _refuse({"prefixItems"})
            return self._comma.join(map(self.value, leading))
        if most == 0:
            return ""
        return self._repeated(self.value(schema.get("items", True), depth), least, most)

    def _members(self, schema: Schema, depth: int) -> str:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        listed = schema.get("properties", {})
        properties = listed | {name: others for name in required if name not in listed}
        if not properties and others is not False:
            return self._repeated(
                f'"{_CHARACTER}*"{self._colon}{self.value(others, depth)}', 0, None
            )
        members = [
            (_literal(name) + self._colon + self.value(each), name in required)
            for name, each in properties.items()
        ]
        # The first that is present has no comma before it: one choice for each that can be first.
        choices = []
        for first, (member, is_required) in enumerate(members):
            rest = (f"(?:{self._comma}{m}){'' if r else '?'}" for m, r in members[first + 1 :])
            choices.append(member + "".join(rest))
            if is_required:
                return _either(choices)
        return _either([*choices, ""])

    def _repeated(self, item: str, least: int, most: int | None) -> str:
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f"(?:{item}(?:{self._comma}{item}){more}){'' if least else '?'}"


def _string(schema: Schema) -> str:
    given = schema.keys() & _KEYWORDS["string"]
    if given == {"pattern"}:
        return f'"(?:{_ATOM.sub(_inside_string, schema["pattern"])})"'
    if given == {"format"} and schema["format"] in _FORMATS:
        return f'"{_FORMATS[schema["format"]]}"'
    _refuse(given - {"minLength", "maxLength"})
    return f'"{_CHARACTER}{{{schema.get("minLength", 0)},{schema.get("maxLength", "")}}}"'


def _inside_string(atom: re.Match[str]) -> str:
    """Part of a pattern, with the characters that JSON escapes matched as their escapes."""
    if atom[0] in ("^", "$", r"\A", r"\Z"):
        return ""
    try:
        escaped = [each for each in _ESCAPED if regex.fullmatch(atom[0], each)]
    except regex.error as error:
        raise ValueError(f"pattern: {error}") from None
    if not escaped:
        return atom[0]
    runs = regex.finditer(f"(?:(?![{regex.escape(_ESCAPED)}\ud800-\udfff]){atom[0]})+", _unicode())
    spans = "".join(rf"\U{run.start():08x}-\U{run.end() - 1:08x}" for run in runs)
    return _either([f"[{spans}]"] * bool(spans) + [_literal(each)[1:-1] for each in escaped])


@cache
def _unicode() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


def _integer(schema: Schema) -> str:
    lows = [math.ceil(schema["minimum"])] if "minimum" in schema else []
    lows += [math.floor(schema["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in schema else []
    highs = [math.floor(schema["maximum"])] if "maximum" in schema else []
    highs += [math.ceil(schema["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in schema else []
    low, high = max(lows, default=None), min(highs, default=None)
    if low is not None and high is not None and low > high:
        raise ValueError("minimum: leaves no integer up to the maximum")
    choices = []
    if low is None or low < 0:
        nearest = 1 if high is None else max(1, -high)
        choices.append("-" + _naturals(nearest, None if low is None else -low))
    if high is None or high >= 0:
        choices.append(_naturals(max(low or 0, 0), high))
    return _either(choices)


def _naturals(low: int, high: int | None) -> str:
    """Covers the range with the largest runs of 10^k numbers that start at a multiple of that."""
    choices = []
    if high is None:
        choices.append(f"[1-9][0-9]{{{len(str(low))},}}")
        high = 10 ** len(str(low)) - 1
    while low <= high:
        k = 0
        while low and low % 10 ** (k + 1) == 0 and low + 10 ** (k + 1) - 1 <= high:
            k += 1
        stem, first = divmod(low // 10**k, 10)
        last = min(9, first + (high + 1 - low) // 10**k - 1)
        choices.append(f"{stem or ''}[{first}-{last}]" + f"[0-9]{{{k}}}" * (k > 0))
        low += (last - first + 1) * 10**k
    return _either(choices)


def _literal(value: object) -> str:
    return re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", json.dumps(value, ensure_ascii=False))


def _either(choices: list[str]) -> str:
    return f"(?:{'|'.join(choices)})"


def _refuse(keywords: set[str]) -> None:
    if keywords:
        problem = "a regex cannot enforce this here; use json_schema instead of regex"
        raise ValueError(f"{min(keywords)}: {problem}")
