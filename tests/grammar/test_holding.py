"""What programs write as schemas compiles, and what no grammar holds is checked at the end."""

import ipaddress
import itertools
import json
import pathlib
import random
import time
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from sapwood.grammar import checking
from sapwood.grammar.constraint import Constraint
from sapwood.grammar.matchers import new_matcher
from sapwood.grammar.translate import Translator
from sapwood.text.tools.declared import Tools
from tests.grammar.matching import BYTES, judge_of

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SET = {"type": "array", "uniqueItems": True}
UUID4 = "123e4567-e89b-42d3-a456-426614174000"


def having(**properties):
    return {"type": "object", "properties": properties}


def fates(schema, *values):
    """A problem is given as the keyword that it names."""
    found = map(judge_of(schema), values)
    return [each and each.rpartition("fails ")[2].partition(",")[0] for each in found]


@pytest.mark.parametrize(
    ("kind", "good", "bad", "fate"),
    [
        (set[str], ["a", "b"], ["a", "a"], "uniqueItems"),
        (set[Literal["a", "b"]], ["b", "a"], ["a", "a"], "masked"),
        (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}, "masked"),
        (dict[uuid.UUID, int], {UUID4: 1}, {"a": 1}, "masked"),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 1}, {"abc": 1}, "masked"),
        (pydantic.UUID4, UUID4, UUID4.replace("-42", "-12"), "masked"),
        (pydantic.Base64Str, "YQ==", "YQ=", "masked"),
        (ipaddress.IPv4Interface, "10.0.0.1/8", "10.0.0.1/33", "masked"),
        (Decimal, "1.5", True, "masked"),
        *((kind, "a b", 1, "masked") for kind in (pathlib.Path, bytes, pydantic.SecretStr)),
    ],
)
def test_pydantics_types(kind, good, bad, fate):
    schema = pydantic.create_model("Model", v=(kind, ...)).model_json_schema()
    assert fates(schema, {"v": good}, {"v": bad}) == [None, fate]


@pytest.mark.parametrize(
    ("schema", "good", "bad", "fate"),
    [
        ({"propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": ""}, "masked"),
        ({"pattern": r"^(?!.*\.\.)[a-z.]+@[a-z]+$"}, "a.b@c", "a..b@c", "pattern"),
        ({"pattern": r"^(?!.*\.\.)[a-z.]+@[a-z]+$"}, "a.b@c", "a.b", "masked"),
        ({"pattern": r"^[\w-.]+@[^[\]]$"}, "a-b@c", "a b@c", "masked"),
        ({"pattern": r"\bcat\b"}, "écat", "cats", "pattern"),
        ({"pattern": r"^(?=.)(?<x>a|b)\k<x>$"}, "aa", "aa\n", "pattern"),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1, "masked"),
        ({"$ref": "#/$defs/樹 a", "$defs": {"樹 a": INTEGER}}, 1, "a", "masked"),
        ({"$ref": "#/not/anyOf/0", "not": {"anyOf": [INTEGER], "const": 2}}, 1, 2, "not"),
        ({"type": "number", "not": {"multipleOf": 0.1}}, 0.35, 0.3, "not"),
        (
            {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"b": 1},
            {"a": 1, "b": 1},
            "masked",
        ),
        (having(a={}, b={}) | {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "masked"),
        (having(a={}) | {"if": {}, "then": {"required": ["b"]}}, {"b": 1}, {"a": 1}, "required"),
        (having(a={}, b={}, c={}) | {"minProperties": 2}, {"a": 1, "c": 1}, {}, "minProperties"),
        (SET, [1, True, {"a": [0]}, {"a": [False]}], [{"a": 1}, {"a": 1.0}], "uniqueItems"),
        (having(**{f"k{i}": INTEGER for i in range(1000)}), {"k7": 1, "k999": 1}, [], "masked"),
    ],
)
def test_a_grammar_holds_what_it_can_and_the_rest_is_checked(schema, good, bad, fate):
    assert fates(schema, good, bad) == [None, fate]


def random_keywords(rng, depth):
    def inner():
        return random_keywords(rng, depth - 1) if depth else rng.choice([True, False, INTEGER])

    def keys():
        return rng.sample("abc", rng.randint(1, 2))

    makers = {
        **dict.fromkeys(("not", "if", "then", "else", "items", "contains"), inner),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), inner),
        **dict.fromkeys(("anyOf", "allOf", "oneOf", "prefixItems"), lambda: [inner(), inner()]),
        **dict.fromkeys(("properties", "dependentSchemas"), lambda: {k: inner() for k in keys()}),
        **dict.fromkeys(("minProperties", "maxProperties"), lambda: rng.randint(1, 2)),
        "oneOf ": lambda: [{"required": keys()} for _ in range(rng.randint(2, 3))],
        "not ": lambda: rng.choice([{"required": keys()}, {"type": "number"}, {}]),
        "items ": lambda: {"enum": keys()},
        "unevaluatedItems": inner,
        "dependentRequired": lambda: {key: keys() for key in keys()},
        "propertyNames": lambda: rng.choice([{"enum": keys()}, {"pattern": "a"}, {"minLength": 2}]),
        "required": keys,
        "type": lambda: rng.choice(["object", "array", "integer", "string"]),
        "uniqueItems": lambda: True,
    }
    return {name.strip(): makers[name]() for name in rng.sample([*makers], rng.randint(1, 4))}


@pytest.mark.parametrize("count", [40, pytest.param(1500, marks=pytest.mark.long)])
def test_no_invalid_value_succeeds_and_no_valid_one_fails_its_check(count):
    plain = [1, 1.5, "a", None, [], {}, [1], [1, 1], ["a", "b"], ["a", "a"], [{"a": 1}, 1]]
    keys = "a", "b", "c", "ab", "ba", "bc", "ac", "abc", ["ab"]
    values = plain + [dict.fromkeys(each, member) for each in keys for member in (1, "a", {})]
    rng, seen = random.Random(0), set()
    for _ in range(count):
        schema = random_keywords(rng, 1)
        try:
            judge = judge_of(schema)
        except ValueError as error:
            assert "nsatisfiable" in str(error) or "cannot go with" in str(error), schema
            continue
        validator = jsonschema.Draft202012Validator(schema)
        for value in values:
            if (fate := judge(value)) != "masked":
                assert (fate is None) == validator.is_valid(value), (schema, value, fate)
                seen.add(fate is None)
    assert seen == {True, False}


def calls_to(strict, **parameters):
    functions = [{"name": k, "parameters": x, "strict": strict} for k, x in parameters.items()]
    return Tools.of_functions(functions).array_schema([*parameters], None)


def test_a_failed_check_names_the_tool_and_the_field():
    judge = judge_of(calls_to(False, f=having(tags=SET), g=having(inner=having(tags=SET))))
    problem = judge([{"name": "g", "arguments": {"inner": {"tags": [1, 1]}}}])
    assert "in tool 'g', at 'inner.tags': the value fails uniqueItems" in problem


@pytest.mark.parametrize(
    "broken", [{"pattern": "("}, {"$ref": "other.json"}, {"type": "text"}, {"not": 7}]
)
def test_a_broken_tool_is_named_if_it_is_strict_and_blocks_nothing_otherwise(broken):
    tools = {"f": having(n=INTEGER), "g": having(inner=having(key=broken))}
    with pytest.raises(ValueError, match=r"^in tool 'g', at 'inner\.key': "):
        judge_of(calls_to(True, **tools))
    calls = ([{"name": name, "arguments": {"n": "x"}}] for name in "gf")
    assert fates(calls_to(False, **tools), *calls) == [None, "masked"]


def test_each_value_of_a_structural_tag_is_checked():
    structure = {"begin": "<a>", "schema": SET, "end": "</a>"}
    judge = judge_of({"structures": [structure], "triggers": ["<a>"]}, "structural_tag")
    assert judge("[1, 1] <a>[1]</a> and <a>[1, 2]</a>") is None
    assert "uniqueItems" in judge("<a>[1, 1]</a> and <a>[1]</a>")


@pytest.mark.parametrize(
    ("around", "text"),
    [({"preamble": 'start: "[1, 1]!"'}, "[1, 1]![1,\n%d]"), ({"begun": "So: [1, "}, "%d ]")],
)
def test_the_check_takes_in_what_was_begun_and_no_preamble(around, text):
    constraint = Constraint("json_schema", json.dumps(SET), **around)
    grammar = Translator(BYTES, {}, "[ \n]?").grammar(constraint)
    for last in 1, 2:
        matcher = new_matcher(BYTES, grammar)
        assert matcher.consume_tokens([*(text % last).encode()])
        problem = checking.ValueChecks(grammar, BYTES).problem(matcher, is_last=True)
        assert bool(problem) == (last == 1)


@pytest.mark.parametrize(("length", "most_s"), [(8, 0.06), (200, 0.25), (5000, 0.5)])
def test_a_reply_earns_its_checks_time_by_its_length(monkeypatch, length, most_s):
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)}
    judge = judge_of({"not": {"$ref": "#/$defs/0"}, "$defs": doubling | {"30": {}}})
    clock = itertools.count(0, 0.001)
    monkeypatch.setattr(time, "thread_time", clock.__next__)
    assert "cannot be checked in time" in judge("a" * length)
    assert next(clock) == pytest.approx(most_s, abs=0.01)


def test_a_check_that_would_not_end_fails(monkeypatch):
    monkeypatch.setattr(checking, "MAX_BUDGET_S", 0.02)
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)}
    for schema in (
        {"not": {"$ref": "#/$defs/0"}, "$defs": doubling | {"30": {}}},
        {"not": {"$ref": "#"}},
        {"pattern": "^(?=(a|aa)+$)"},
    ):
        assert "cannot be checked" in judge_of(schema)("a" * 80 + "b")
