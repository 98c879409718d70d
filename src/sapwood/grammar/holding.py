"""Splits a schema into what a grammar holds, and what is left to check in the finished value."""

import json
from copy import deepcopy
from functools import cache
from typing import NamedTuple

from llguidance import LLTokenizer

from sapwood.grammar.closing import close_objects
from sapwood.grammar.formats import narrow_formats
from sapwood.grammar.matchers import new_matcher, problem_of
from sapwood.grammar.numbers import fit_numbers
from sapwood.grammar.patterns import widened
from sapwood.grammar.references import UNRESOLVED, flattened
from sapwood.grammar.rewriting import rewrite_keywords
from sapwood.grammar.schemas import (
    TOOL,
    Schema,
    demand,
    fields,
    placed,
    subschemas,
    typed,
    with_children,
)
from sapwood.grammar.validation import require_checkable

_CONDITIONAL = ("then", "else", "dependentSchemas", "dependentRequired")
_NEVER_HELD = (
    *("not", "if", *_CONDITIONAL, "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
# By a word of llguidance's refusal.
_HELD_AT_TIMES = {
    "oneOf": "oneOf",
    "patternProperties": "patternPropert",
    **dict.fromkeys(("minProperties", "maxProperties"), "maxProperties"),
    "multipleOf": "'multipleOf' has too many digits",
}


class HeldSchema(NamedTuple):
    grammar: Schema  # in llguidance's keywords
    check: Schema | None  # if that admits too much, what a value has to suit


def hold(root: Schema) -> HeldSchema:
    """Takes a `modernized` schema. Raises ValueError, which names the tool and the field."""
    if isinstance(held := _attempt(root), HeldSchema):
        return held
    for tool in [each for each in subschemas(root) if typed(each, TOOL, dict)]:
        alone = flattened(tool | {"$defs": root.get("$defs")})
        if isinstance(problem := _attempt(alone), str):
            if tool[TOOL].get("strict"):
                raise ValueError(_blamed(problem, alone))
            anything = {"type": "object"} if tool.get("type") == "object" else {}
            tool.clear()
            tool |= anything
    if isinstance(held := _attempt(root := flattened(root)), str):
        raise ValueError(_blamed(held, root))
    return held


def _attempt(root: Schema) -> HeldSchema | str:
    try:
        return _split(root)
    except ValueError as error:
        return str(error)


def _blamed(problem: str, root: Schema) -> str:
    """On the first field that has such a problem by itself."""
    for path, schema in fields(root):
        own = {key: value for key, value in schema.items() if key not in ("$ref", "$defs")}
        own |= {"not": False} if isinstance(own.get("not"), dict) else {}
        found = _attempt(with_children(own, lambda _: True))
        if isinstance(found, str) and found[:12] == problem[:12]:
            return placed(found, root, path)
    return placed(problem, root, ())


def _split(root: Schema) -> HeldSchema:
    narrow_formats(root := deepcopy(root))  # so that the check tells them apart too
    grammar = deepcopy(root)
    rewrite_keywords(grammar)
    fit_numbers(grammar)
    unheld = [each for schema in [*subschemas(grammar)] for each in _drop_unheld(schema)]
    # Before closing, which would only seem to part the branches.
    if any("oneOf" in each for each in subschemas(grammar)):
        unheld += _drop_refused(grammar)[0]
    close_objects(grammar)
    dropped, problem = _drop_refused(grammar)
    if problem:
        raise ValueError(problem)
    # A grammar cannot keep a model from writing a key of its own twice.
    counts_keys = any(typed(each, "minProperties", int) > 1 for each in subschemas(grammar))
    if not (unheld or dropped or counts_keys):
        return HeldSchema(grammar, None)
    require_checkable(root, unheld + dropped)
    return HeldSchema(grammar, root)


def _drop_unheld(schema: Schema) -> list[Schema]:
    """Returns what it took out."""
    if UNRESOLVED in schema:
        raise ValueError(f"the reference {schema[UNRESOLVED]!r:.80} leads to no one schema in it")
    if names := _conditional_keys(schema):  # or closing would forbid them
        demand(schema, "allOf", [{"properties": dict.fromkeys(names, True)}])
    dropped = [{key: schema.pop(key)} for key in _NEVER_HELD if key in schema]
    if isinstance(pattern := schema.get("pattern"), str) and not _is_regular(pattern):
        dropped.append({"pattern": schema.pop("pattern")})
        if _is_regular(wider := widened(pattern)):
            schema["pattern"] = wider
    if not all(map(_is_regular, typed(schema, "patternProperties", dict))):
        dropped += _drop(schema, "patternProperties")
    return dropped


def _conditional_keys(schema: Schema) -> list[str]:
    needs = typed(schema, "dependentRequired", dict).values()
    branches = [schema.get("then"), schema.get("else"), *({"required": each} for each in needs)]
    branches += typed(schema, "dependentSchemas", dict).values()
    names = [
        name
        for branch in branches
        if isinstance(branch, dict)
        for name in (*typed(branch, "properties", dict), *typed(branch, "required", list))
    ]
    return [x for x in names if isinstance(x, str) and x not in typed(schema, "properties", dict)]


def _drop_refused(root: Schema) -> tuple[list[Schema], str | None]:
    """Takes out what llguidance holds only at times. Returns that, and any problem that is left."""
    dropped: list[Schema] = []
    while problem := _problem_with(root):
        named = [keyword for keyword, sign in _HELD_AT_TIMES.items() if sign in problem]
        found = [(each, key) for each in subschemas(root) for key in named if key in each]
        if not found or problem.startswith("Unsatisfiable"):
            break
        for schema, keyword in found:
            dropped += _drop(schema, keyword)
    return dropped, problem


def _drop(schema: Schema, keyword: str) -> list[Schema]:
    value = schema.pop(keyword)
    if keyword == "oneOf":
        demand(schema, "anyOf", value)
        return [{keyword: [True]}]  # its branches stay, for llguidance to judge
    if keyword == "patternProperties":
        schema["additionalProperties"] = True
    return [{keyword: value}]


@cache
def _is_regular(pattern: str) -> bool:
    return not _problem_with({"anyOf": [{"type": "string", "pattern": pattern}, {"type": "null"}]})


def _problem_with(schema: Schema) -> str | None:
    return problem_of(new_matcher(_bytes(), json.dumps({"grammars": [{"json_schema": schema}]})))


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
