"""A schema admits no invalid value, and loses no valid shape."""

import calendar
import ipaddress
import json
import random
import re

import jsonschema
import pytest

from sapwood.grammar.schema_regex import build_regex_from_object
from sapwood.text.tools.declared import Tools
from tests.grammar.matching import admits, judge_of, matcher_of, wander
from tests.grammar.schemas import random_schema

INTEGER = {"type": "integer"}
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def having(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def admitted(schema, *values):
    matcher = matcher_of("json_schema", schema)
    return [admits(matcher, json.dumps(value, ensure_ascii=False)) for value in values]


def random_value(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice([1, "a", None])
    if rng.random() < 0.2:
        return [random_value(rng, depth - 1)]
    return {name: random_value(rng, depth - 1) for name in rng.sample("abc", rng.randint(1, 2))}


def described(rng, value, definitions, depth=3):
    """A schema that `value` suits, and that names each of its keys somewhere."""

    def again(value):
        return described(rng, value, definitions, depth - 1)

    match rng.choice(["plain", "plain", "allOf", "beside", "anyOf", "ref"]) if depth > 0 else "":
        case "allOf":
            return {"allOf": rng.sample([again(value), again(part_of(rng, value))], 2)}
        case "beside":
            return described(rng, part_of(rng, value), definitions, 0) | {"anyOf": [again(value)]}
        case "anyOf":
            return {"anyOf": [again(random_value(rng, 2)), again(value)]}
        case "ref":
            schema = again(value)
            definitions[name := f"d{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}
    if isinstance(value, dict):
        return having(**{name: again(each) for name, each in value.items()})
    if isinstance(value, list):
        return {"type": "array", "items": again(value[0]), "maxItems": 1}
    return {"const": value}


def part_of(rng, value):
    if isinstance(value, dict):
        return {name: part_of(rng, each) for name, each in value.items() if rng.random() < 0.6}
    return [part_of(rng, value[0])] if isinstance(value, list) else value


def orders(value):
    """Each way to write it. No object here has more than two keys."""
    if isinstance(value, list):
        return [[each] for each in orders(value[0])]
    if not isinstance(value, dict):
        return [value]
    found = [{}]
    for name, member in value.items():
        found = [each | {name: way} for each in found for way in orders(member)]
    return found + [dict(reversed(each.items())) for each in found if len(each) > 1]


def test_schemas_that_describe_one_value_together_admit_it():
    rng = random.Random(0)
    for _ in range(200):
        value, definitions = random_value(rng, 3), {}
        schema = described(rng, value, definitions) | {"$defs": definitions}
        jsonschema.validate(value, schema)
        assert any(admitted(schema, *orders(value))), (schema, value)


def test_whatever_the_masks_allow_is_valid_or_fails_its_check():
    rng, num_checked = random.Random(0), 0
    for _ in range(150):
        definitions = {}
        branches = [described(rng, random_value(rng, 2), definitions, 1) for _ in range(2)]
        for branch in branches:
            if rng.random() < 0.3:
                branch.pop("required", None)
        schema = rng.choice([random_schema(rng), {"oneOf": branches, "$defs": definitions}])
        matcher = matcher_of("json_schema", schema)
        validator = jsonschema.Draft202012Validator(schema)
        for text in {wander(matcher, rng, b'"}],1a\\u0') for _ in range(4)} - {None}:
            value = json.loads(text)
            assert validator.is_valid(value) or "is not met" in judge_of(schema)(value), (
                schema,
                text,
            )
            num_checked += 1
    assert num_checked > 150


def test_branches_may_each_require_a_key_of_one_inner_object():
    schema = {"allOf": [having(size=having(w=INTEGER)), having(size=having(h=INTEGER))]}
    sizes = [{"w": 1, "h": 2}, {}, {"w": 1}, {"w": 1, "h": 2, "d": 3}]
    assert admitted(schema, *({"size": each} for each in sizes)) == [True, False, False, False]


def test_a_constant_keeps_its_keys():
    assert admitted(having(a=INTEGER) | {"enum": [{"a": 1, "b": 2}]}, {"a": 1, "b": 2}) == [True]


def test_a_one_of_is_checked_if_a_value_could_suit_two_branches():
    a, b = having(a=INTEGER), having(b=INTEGER)
    assert admitted({"oneOf": [a, b]}, {"a": 1}, {"b": 1}, {"a": 1, "b": 1}) == [True, True, False]
    judge = judge_of({"oneOf": [a, b | {"required": []}]})
    assert judge({"b": 1}) is None and "fails oneOf" in judge({"a": 1})


def test_no_spelling_takes_a_key_past_its_schema():
    matcher = matcher_of("json_schema", {"properties": {"a": INTEGER}, "additionalProperties": {}})
    assert admits(matcher, r'{"b\n": "x"}') and not admits(matcher, r'{"\u0061": "x"}')


def test_dates_are_real():
    years = [0, 4, 100, 400, 1900, 2000, 2023, 2024, 2025, 2100, 9996]
    days = [(y, m, d) for y in years for m in range(14) for d in (0, 1, 28, 29, 30, 31, 32)]
    real = [bool(y and 0 < m < 13 and 0 < d <= calendar.monthrange(y, m)[1]) for y, m, d in days]
    for name, end in ("date", ""), ("date-time", "T23:59:59.5+01:00"):
        texts = [f"{y:04}-{m:02}-{d:02}{end}" for y, m, d in days]
        assert admitted({"type": "string", "format": name}, *texts) == real


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date", "pattern": "^2"}, "2024-02-29", "1996-02-29"),
        ({"format": "date", "pattern": "^2"}, "2024-02-29", "2025-02-29"),
        ({"format": "time"}, "10:00:59Z", "10:00:60Z"),
        ({"format": "hostname"}, "a." * 126 + "a", "a." * 127 + "a"),
        ({"pattern": "^a|b$"}, "ax", "xa"),
        ({"pattern": "^a$|^b$"}, "b", "ab"),
        ({"pattern": r"^a\$"}, "a$b", "a"),
        ({"pattern": "b"}, "a\nb\nc", "a"),
        ({"pattern": r"^\d$"}, "1", "٣"),
        ({"type": "integer", "minimum": 0.5, "exclusiveMaximum": 2}, 1, 0),
        ({"type": "number", "minimum": -0.25, "maximum": -0.05}, -0.1, -0.04),
        ({"name": "person", "strict": True, "schema": PERSON}, {"name": "Ash"}, {}),
        ({"type": "json_schema", "json_schema": {"schema": PERSON}}, {"name": "Ash"}, {}),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.001, 0),
        ({"type": "number", "minimum": -23.1, "exclusiveMaximum": -23}, -23.01, -23),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, 1, 2),
        ({"$ref": "#/x/day", "x": {"day": {"format": "date"}}}, "2024-02-29", "2025-02-29"),
        ({"minProperties": 2, "allOf": [PERSON, having(a=INTEGER)]}, {"name": "", "a": 1}, {}),
        (
            {"$defs": {"p": PERSON | {"$anchor": "p"}}, "allOf": [{"$ref": "#p"}, having(a={})]},
            {"name": "Ash", "a": 1},
            {"a": 1},
        ),
        (having(schema=INTEGER), {"schema": 1}, 1),
    ],
)
def test_one_value_either_side_of_a_keyword(schema, good, bad):
    assert admitted(schema, good, bad) == [True, False]


def test_a_sample_value_is_no_schema():
    with pytest.raises(ValueError, match="'name' is no keyword"):
        matcher_of("json_schema", {"name": "string"})


@pytest.mark.parametrize(
    ("parameters", "takes_any"),
    [
        (None, False),
        ({"type": "object", "properties": {}, "required": []}, False),
        ({"type": "object", "properties": {}, "additionalProperties": True}, True),
        ({"type": "object"}, True),
    ],
)
def test_a_tool_that_lists_no_parameters_gets_none(parameters, takes_any):
    tools = Tools.of([{"function": {"name": "f", "parameters": parameters}}])
    calls = ([{"name": "f", "arguments": each}] for each in ({}, {"a": 1}))
    assert admitted(tools.array_schema(["f"], 1), *calls) == [True, takes_any]


@pytest.mark.parametrize(
    "pattern",
    [
        *[r"^a$|^b$", r"(^a|b)c$", r"\Aa.c\Z", r"(?s)a.c", r"[\d/]+", r"[^\D]", r"\D", r"\w\s\W"],
        *[r"a\$", r"[$^]", r"(?i)a+?C", r"[]a]", r"[^]a]", r"a\/\-c", r"\\d", r"a|", r"[\w-]+"],
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_regex_means_what_it_does_in_python(pattern):
    texts = [*"abc1/$^]é&~\b[", "", "aa", "ac", "bc", "a\nc", "a\rc", "a$", "é\xa0!", "a/-c", r"\d"]
    matcher = matcher_of("regex", pattern)
    assert [t for t in texts if admits(matcher, t)] == [
        t for t in texts if re.fullmatch(pattern, t)
    ]


@pytest.mark.parametrize("whitespace_pattern", [None, "[ ]?"])
@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_json_may_be_begun_in_any_layout(layout, whitespace_pattern):
    schema = having(city={"type": "string"}, sizes={"type": "array", "items": INTEGER})
    text = json.dumps({"city": 'Å: "a,  b"', "sizes": [12, 3]}, **layout)
    rng = random.Random(0)
    for end in range(1, len(text) + 1):
        if re.search(r"\\u\w*$|\d\s+$", text[:end]):
            continue
        matcher = matcher_of("json_schema", schema, text[:end], whitespace_pattern)
        jsonschema.validate(json.loads(text[:end] + wander(matcher, rng, b'"]1')), schema)


@pytest.mark.parametrize(
    "begun", ['Sure: {"b', "[1", '"a', '{"town"', '{"a": 1 2', '{"a": 1 ', '{"a": 1}}']
)
def test_json_that_cannot_go_on_is_refused(begun):
    with pytest.raises(ValueError, match="no match starts with the final message"):
        matcher_of("json_schema", having(a=INTEGER), begun)


@pytest.mark.parametrize("pattern", ["^.*$", r"^[\w\s]+$", r"^\S+$|^a b$", '^[^a]"?$'])
def test_a_pattern_inside_a_schemas_regex_keeps_the_json_whole(pattern):
    regex = build_regex_from_object({"type": "string", "pattern": pattern})
    matcher = matcher_of("regex", regex)
    for value in "a b", "é", 'b"', "a\\b", "a\tb":
        assert admits(matcher, json.dumps(value, ensure_ascii=False)) == bool(
            re.match(pattern, value)
        )
    assert not any(admits(matcher, text) for text in ('"b""', '"a\tb"', '"\\"'))


@pytest.mark.parametrize(
    ("kind", "constraint", "begun", "reply"),
    [
        ("regex", "(Rome|Milan)", "The capital is ", "Rome"),
        ("regex", "(Rome|Milan)", "Ro", "me"),
        ("regex", "(Rome|Milan)", "Right: ", "Milan"),
        ("ebnf", 'root ::= "yes"', '{"answer": "', "yes"),
        ("json_schema", {"type": "object"}, "```json\n", "{}"),
        ("json_schema", having(a=INTEGER), "[Answer] for {name}: ", '{"a": 1}'),
        ("json_schema", having(a=INTEGER), 'Like {"b": 2}, see [1, p. 2]:', '{"a": 1}'),
        ("json_schema", having(a=INTEGER), '"Oaks", as JSON: ', '{"a": 1}'),
        ("json_schema", having(a=INTEGER), "Sure: {", '"a": 1}'),
        ("json_schema", having(a=INTEGER), '```json\n{\n  "a":', " 1}"),
        ("json_schema", {"type": "array"}, "List: [", "1]"),
    ],
)
def test_a_lead_in_is_no_part_of_the_match(kind, constraint, begun, reply):
    assert admits(matcher_of(kind, constraint, begun), reply)


@pytest.mark.parametrize(
    ("draft", "key", "name", "reference"),
    [
        ("07", "$id", "#a", "#a"),
        ("04", "id", "#a", "#a"),
        ("04", "id", "http://example.com/a.json#", "http://example.com/a.json"),
        ("07", "$id", "#/definitions/a", "#/definitions/a"),
    ],
)
def test_older_drafts_name_a_schema_by_its_id(draft, key, name, reference):
    schema = having(id={"$ref": reference}) | {
        "$schema": f"http://json-schema.org/draft-{draft}/schema#",
        "definitions": {"a": {key: name, **having(n=INTEGER)}},
    }
    matcher = matcher_of("json_schema", schema)
    assert admits(matcher, '{"id": {"n": 1}}') and not admits(matcher, '{"id": {"n": ""}}')


@pytest.mark.parametrize(
    "inner",
    [INTEGER, INTEGER | {"enum": [1]}, {"const": 1}, {"allOf": [INTEGER]}, {"$ref": "#/$defs/n"}],
)
@pytest.mark.parametrize("is_nullable", [False, True])
def test_nullable_admits_null(inner, is_nullable):
    schema = having(a=inner | {"nullable": is_nullable}) | {"$defs": {"n": INTEGER}}
    matcher = matcher_of("json_schema", schema)
    admitted = [admits(matcher, json.dumps({"a": value})) for value in (1, None, "")]
    assert admitted == [True, is_nullable, False]


def test_ipv6_is_what_python_takes_for_it():
    matcher, rng = matcher_of("json_schema", {"type": "string", "format": "ipv6"}), random.Random(0)
    num_valid = 0
    for _ in range(3000):
        groups = rng.choices(["0", "fFff", "1a", "", "12345"], [9, 9, 9, 1, 1], k=rng.randrange(9))
        groups += rng.choice([[], [], ["192.0.2.255"], ["1.2.3.256"], ["01.2.3.4"]])
        cut = rng.randint(0, len(groups))
        text = ":".join(groups[:cut]) + rng.choice([":", "::"]) + ":".join(groups[cut:])
        try:
            is_valid = bool(ipaddress.IPv6Address(text).packed)
        except ValueError:
            is_valid = False
        assert admits(matcher, f'"{text}"') == is_valid, text
        num_valid += is_valid and "." in text
    assert num_valid > 50
