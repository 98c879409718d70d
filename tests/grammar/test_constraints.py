"""Constraints, through a real engine whose random model would otherwise write anything."""

import json
import random
import re
import threading

import jsonschema
import pytest
from llguidance import LLMatcher

from sapwood.grammar.constraint import Constraint
from sapwood.grammar.matchers import load_tokenizer
from sapwood.grammar.translate import Translator
from sapwood.protocol.errors import RequestError
from tests.engine.jobs import asked_in
from tests.grammar.schemas import random_schema

NEWLINE, EOS, OTHER_EOS = 198, 2, 0
ONE_BOOLEAN = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def replies(engine, n=1, **params):
    params = {"max_new_tokens": 200, "sampling_seed": 0, "n": n} | params
    return engine.generate(["Write:"], params)


def texts(engine, n=1, **params):
    found = replies(engine, n, **params)
    assert {each["meta_info"]["finish_reason"]["type"] for each in found} == {"stop"}
    return [each["text"] for each in found]


@pytest.fixture(scope="module")
def admits(engine):
    """Whether a text can be the whole output. No random model would happen on each."""
    tokenizer = load_tokenizer(engine._core._checker.grammars.vocabulary)

    def check(schema, text, whitespace_pattern=None):
        constraint = Constraint("json_schema", json.dumps(schema))
        grammar = Translator(tokenizer, {}, whitespace_pattern).grammar(constraint)
        matcher = LLMatcher(tokenizer, grammar)
        assert not matcher.is_error()
        token_ids = tokenizer.tokenize_str(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    return check


def test_every_finished_reply_suits_its_random_schema(engine):
    rng = random.Random(0)
    schemas = [random_schema(rng) for _ in range(60)]
    params = [{"json_schema": json.dumps(s), "max_new_tokens": 400, "n": 3} for s in schemas]
    found = engine.generate(["Write:"] * 60, [each | {"sampling_seed": 1} for each in params])
    for index, reply in enumerate(found):
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"
        jsonschema.validate(json.loads(reply["text"]), schemas[index // 3])


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("regex", "([a-", "unclosed character class"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "a++a", "possessive"),
        ("regex", r"[^\s\S]", "unsatisfiable"),
        ("regex", "(" * 50_000 + ")" * 50_000, "nest"),
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", '{"properties": {"k": 7}}', "must be an object"),
        ("json_schema", '{"$ref": "#/nowhere"}', "/nowhere"),
        ("json_schema", '{"type": "array", "uniqueItems": "yes"}', "uniqueItems"),
        ("json_schema", '{"not": {}, "x-guidance": {"lenient": true}}', "x-guidance"),
        ("json_schema", '{"type": "integer", "minimum": 3, "maximum": 1}', "Unsatisfiable"),
        ("json_schema", '{"items": {"enum": [[9007199254740993]]}}', "enum holds an integer"),
        ("json_schema", '{"type": "integer", "minimum": 1e30}', "minimum"),
        ("json_schema", "false", "unsatisfiable"),
        ("json_schema", '{"items":' * 50_000 + "{}" + "}" * 50_000, "nested too deeply"),
        ("ebnf", 'start ::= "a"', "root"),
        ("ebnf", 'root ::= "a" root', "never end"),
        ("structural_tag", '{"structures": []}', "structures"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_constraint_is_refused_with_its_cause(engine, field, value, cause):
    with pytest.raises(RequestError, match=f"^{field}: .*{cause}") as raised:
        replies(engine, **{field: value})
    assert len(str(raised.value)) < 400
    assert texts(engine, regex="ok") == ["ok"]


@pytest.mark.parametrize(
    ("impossible", "possible"),
    [
        ({"minItems": 3, "items": {"type": "boolean"}}, {"minItems": 0, "maxItems": 1}),
        ({"minItems": 3, "items": {"const": 1}}, {"minItems": 1, "maxItems": 1}),  # all forced
        ({"type": "integer", "enum": [1, 12], "not": {"maximum": 12}}, {"not": {"const": 0}}),
    ],
)
def test_a_reply_that_fails_its_check_is_no_success(engine, impossible, possible):
    schema = {"type": "array", "uniqueItems": True, "maxItems": 3} | impossible
    for reply in replies(engine, json_schema=schema, n=4):
        finish = reply["meta_info"]["finish_reason"]
        assert finish["type"] == "abort" and "the value fails" in finish["message"]
    for text in texts(engine, json_schema=schema | possible, n=4):
        jsonschema.validate(json.loads(text), schema | possible)


def test_two_constraints_are_refused(engine):
    with pytest.raises(RequestError, match=r"^ebnf: cannot be combined with regex"):
        replies(engine, regex="a", ebnf='root ::= "a"')


def test_a_slow_grammar_is_refused_while_others_are_served(engine):
    # No limit on size stops so many companions: they only take too long.
    slow = {"allOf": [{"properties": {f"k{i}": {}}} for i in range(20_000)]}
    errors = []

    def ask():
        try:
            replies(engine, json_schema=slow)
        except RequestError as error:
            errors.append(error)

    asking = threading.Thread(target=ask)
    asking.start()
    assert texts(engine, regex="meanwhile") == ["meanwhile"]
    asking.join()
    (error,) = errors
    assert error.field == "json_schema" and "within 3 s" in str(error)


def test_a_recursive_schema_works(admits):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    schema = {"$defs": {"node": node}, "$ref": "#/$defs/node"}
    assert admits(schema, '{"next": {"next": {}}}')
    assert not admits(schema, '{"next": {"other": 1}}')


def test_whitespace_is_bounded(engine, admits):
    (text,) = texts(engine, json_schema=ONE_BOOLEAN, logit_bias={NEWLINE: 100})
    assert text in ('{"ok": true}', '{"ok": false}')
    spaced = [admits(ONE_BOOLEAN, f'{{\n"ok":{" " * k}true}}', "[ \n]{0,2}") for k in range(4)]
    assert spaced == [True, True, True, False]


def test_escapes_count_as_one_character(admits):
    schema = {"type": "string", "maxLength": 3}
    assert admits(schema, r'"a\n\""')
    assert not admits(schema, r'"a\n\"b"') and not admits(schema, '"a\n"')


def test_number_ranges_are_exact(admits):
    integers = {"type": "integer", "minimum": -12, "maximum": -3}
    assert [n for n in range(-30, 30) if admits(integers, str(n))] == list(range(-12, -2))
    numbers = {"type": "number", "exclusiveMinimum": 0, "maximum": 2}
    assert [x for x in ("0", "0.0", "0.25", "2", "2.5") if admits(numbers, x)] == ["0.25", "2"]


def test_long_bounds_let_nothing_past(admits):
    for low, high in (-(2**63), 2**63 - 1), (2**53 + 1, 2**60 + 1), (-1e308, 10**400):
        for kind in "integer", "number":
            schema = {"type": kind, "minimum": low, "maximum": high}
            assert admits(schema, str(10**18))
            assert not admits(schema, str(int(low) - 1)) and not admits(schema, str(high + 1))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, "a", None),
        ({"patternProperties": {"^a": {"type": "integer"}}}, {"ab": 1}, {"ab": "x"}),
        ({"additionalProperties": {"type": "string"}}, {"a": "x"}, {"a": 1}),
        ({"type": "object", "minProperties": 1, "maxProperties": 1}, {"a": 1}, {"a": 1, "b": 1}),
        ({"type": "number", "multipleOf": 0.5}, 1.5, 1.25),
        ({"type": "string", "pattern": "b"}, "abc", "ac"),
        ({"type": "string", "format": "date"}, "2024-02-01", "2024-13-01"),
        ({"type": "array", "uniqueItems": False, "x-note": 1, "maxItems": 2}, [1, 1], [1, 1, 1]),
    ],
)
def test_keywords_that_no_random_schema_has_are_enforced(admits, schema, good, bad):
    assert admits(schema, json.dumps(good)) and not admits(schema, json.dumps(bad))


@pytest.mark.parametrize(
    ("regex", "text"),
    [(r'{"a": \<x[\>]}\Z', '{"a": <x>}'), (r"a{,0}\{2}b{2}[{]\x{41}", "{2}bb{A")],
)
def test_a_regex_may_be_spelled_as_in_python(engine, regex, text):
    assert texts(engine, regex=regex) == [text]


def test_a_special_tokens_name_is_text_unless_a_lark_grammar_names_it(engine):
    (spelled,) = replies(engine, regex="<repo_name>")
    (named,) = replies(engine, ebnf='start: <repo_name> "<repo_name>" // <file_sep>')
    assert spelled["text"] == "<repo_name>" and named["output_ids"] == [3, *spelled["output_ids"]]


def test_listed_properties_close_an_object_unless_it_says_otherwise(admits):
    a, b = ({"properties": {name: {"type": "integer"}}} for name in "ab")
    assert admits(a, '{"a": 1}') and not admits(a, '{"a": 1, "z": 2}')
    assert admits(a | {"additionalProperties": True}, '{"a": 1, "z": 2}')
    assert admits(a | {"required": ["z"]}, '{"a": 1, "z": 2}')
    assert admits({"type": "object"}, '{"z": 2}')
    for joint in {"allOf": [a, b]}, {"$defs": {"a": a}, "$ref": "#/$defs/a"} | b:
        assert admits(joint, '{"a": 1, "b": 2}') and not admits(joint, '{"a": 1, "z": 2}')
    assert admits({"const": a}, json.dumps(a))


def test_a_regex_matches_in_any_script(engine):
    found = texts(engine, 40, regex=r"(杉|松|Åsen)\d", temperature=5)
    assert all(re.fullmatch("(杉|松|Åsen)[0-9]", text) for text in found)
    assert {text[:-1] for text in found} == {"杉", "松", "Åsen"}


def test_a_stream_never_splits_a_character(engine):
    params = {"regex": "go 森[xy]🌲 ok", "logit_bias": {104: 100}}
    for logprobs in False, True:  # in jumps, and token by token
        sent = [
            e["text"] for e in engine.generate("a", params, return_logprob=logprobs, stream=True)
        ]
        assert sent[-1] == "go 森x🌲 ok" and all(map(sent[-1].startswith, sent))


def test_forced_tokens_are_the_tokenizers_and_obey_limits(engine):
    regex = "Tree: [a-z]{3,8}, age [0-9]{1,3}"
    (whole,) = replies(engine, regex=regex)
    assert re.fullmatch(regex, whole["text"])
    (opening,) = engine._core.tokenizer.encode(["Tree:"])
    assert whole["output_ids"][: len(opening)] == opening
    meta = whole["meta_info"]
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (2, len(whole["output_ids"]))
    for limit in range(1, len(whole["output_ids"])):
        (cut,) = replies(engine, regex=regex, max_new_tokens=limit)
        assert cut["output_ids"] == whole["output_ids"][:limit]
        assert cut["meta_info"]["finish_reason"]["type"] == "length"
    assert texts(engine, regex=regex, stop=" ag") == [whole["text"].partition(" ag")[0]]
    assert texts(engine, regex=regex, stop="ee") == ["Tr"]


@pytest.mark.parametrize("stop_id", [OTHER_EOS, 33])  # the second is the text "1"
def test_stop_ids_wait_for_the_whole_value(engine, stop_id):
    params = {"logit_bias": {stop_id: 100}, "stop_token_ids": [stop_id]}
    (text,) = texts(engine, json_schema=ONE_BOOLEAN, **params)
    assert json.loads(text).keys() == {"ok"}
    (reply,) = replies(engine, regex="[0-9]{3,9}", **params)
    assert re.fullmatch("[0-9]{3}", reply["text"])
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop_id}


def test_only_a_finished_grammar_overrules_min_new_tokens_and_ignore_eos(engine):
    eager = {"regex": "[0-9]{1,6}", "logit_bias": {EOS: 100}}
    lengths = [
        len(texts(engine, **eager, **more)[0])
        for more in ({}, {"min_new_tokens": 4}, {"min_new_tokens": 50}, {"ignore_eos": True})
    ]
    assert lengths == [1, 4, 6, 6]
    assert texts(engine, regex="(?:)", min_new_tokens=5, ignore_eos=True) == [""]


def test_ebnf_takes_gbnf_and_lark(engine):
    gbnf = 'root ::= tree ("," tree){2}\ntree ::= "oak" | "ash"'
    for grammar in gbnf, 'start: TREE "," TREE "," TREE\nTREE: "oak" | "ash"':
        for text in texts(engine, 4, ebnf=grammar):
            assert re.fullmatch("(oak|ash)(,(oak|ash)){2}", text)


@pytest.mark.parametrize(
    ("trigger", "end"), [("<call", "</call>"), ("<|im_start|>", "<repo_name>")]
)
def test_a_structural_tag_constrains_only_after_its_trigger(engine, trigger, end):
    structure = {"begin": f"{trigger}=f ", "schema": ONE_BOOLEAN, "end": end}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": [trigger]}
    params = {"structural_tag": json.dumps(tag), "skip_special_tokens": False}
    encode = engine._core.tokenizer.encode
    # It is pushed to write the trigger, and then for ever a token that the tag allows only last.
    script = [*encode([f"Hi {trigger}"])[0], *[NEWLINE] * 30]
    params |= {"custom_params": {"token_ids": script}, "max_new_tokens": len(script)}
    text = engine.generate("a", params, custom_logit_processor="Nudge")["text"]
    body = re.escape(f"Hi {trigger}=f ") + r'\{"ok": (true|false)\}' + re.escape(end)
    assert re.fullmatch(body + ".*\n+", text)


def test_a_preamble_comes_before_the_constraint(engine):
    core = engine._core
    body = {"text": "a", "sampling_params": {"json_schema": ONE_BOOLEAN}}
    asked, options = asked_in(body)
    asked.preamble = 'start: "Hmm" /[a-c]{2}/'
    job = core.prepare(asked, options)
    (result,) = core.submit(job).results()
    assert re.fullmatch(r'Hmm[a-c]{2}\{"ok": (true|false)\}', result.text)


def test_grammars_outlive_the_process_that_vets_them(engine):
    assert texts(engine, regex="before") == ["before"]
    process, _ = engine._core._checker.grammars._vetter
    process.kill()
    process.wait()
    assert texts(engine, regex="after") == ["after"]
