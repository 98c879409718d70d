"""What a client asks in another engine's words is obeyed or refused, on every route."""

import json
import re

import pytest

from tests.server.replies import CHAT, COMPLETIONS, MESSAGES

GENERATE, RESPONSES, ANTHROPIC = "/generate", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 20},
    COMPLETIONS: {"prompt": "Name a tree."},
    GENERATE: {"text": "Name a tree.", "sampling_params": {"max_new_tokens": 20}},
    RESPONSES: {"input": "Name a tree.", "max_output_tokens": 20, "store": False},
    ANTHROPIC: {"model": "any", "messages": MESSAGES, "max_tokens": 20},
}
SCHEMA, GBNF = {"const": 17}, 'root ::= "17"'
BESIDE = [
    *[{"grammar": GBNF}, {"guided_grammar": GBNF}, {"guided_regex": "17"}, {"format": SCHEMA}],
    *[{"guided_json": SCHEMA}, {"guided_json": json.dumps(SCHEMA)}, {"guided_choice": ["17"]}],
    *[{"structured_outputs": {"json": SCHEMA}}, {"structured_outputs": {"choice": ["17"]}}],
    *[{"nvext": {"guided_regex": "17"}}, {"grammar": {"type": "json", "value": SCHEMA}}],
    *[{"json_schema": {"name": "age", "schema": SCHEMA}}, {"regex": "17", "guided_regex": "17"}],
]
FORMATS = [
    *[{"type": "json_object", "schema": SCHEMA}, {"type": "json_schema", "schema": SCHEMA}],
    *[{"type": "regex", "pattern": "17"}, {"type": "grammar", "grammar": GBNF}],
]
CITY = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}


def text_of(server, path, **fields):
    match server.post(path, **BODIES[path] | fields):
        case {"choices": [{"message": {"content": text}} | {"text": text}]}:
            return text
        case {"output": [{"content": [{"text": text}]}]} | {"content": [{"text": text}]}:
            return text
        case reply:
            return reply["text"]


def refusal(server, path, **fields):
    response = server.http.post(path, json=BODIES[path] | fields)
    assert response.status_code == 400, fields
    return response.json()["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_a_constraint_is_obeyed_in_every_spelling(server, path):
    formats = [{"response_format": each} for each in FORMATS]
    if path == RESPONSES:
        formats = [{"text": {"format": each}} for each in FORMATS[:2]]
    for fields in BESIDE + formats:
        assert text_of(server, path, **fields) == "17", fields


@pytest.mark.parametrize("path", BODIES)
def test_what_would_change_the_answer_is_refused_unless_it_is_idle(server, path):
    refused = [
        *[("typical_p", 0.9, "top_p"), ("mirostat", 2, "top_p"), ("xtc_probability", 1, "top_p")],
        *[("rep_pen", 1.1, "repetition_penalty"), ("dry_multiplier", 1, "penalty")],
        *[("grammar_lazy", True, "structural_tag")],
        *[("temprature", 0, "temperature"), ("topP", 0.5, "top_p"), ("json_shema", SCHEMA, "json")],
        *[("options", {"temperature": 0}, "top of"), ("extra_body", {"regex": "a"}, "top of")],
        *[("nvext", {"top_k": 1}, "top of"), ("structured_outputs", {"jsn": SCHEMA}, "json")],
    ]
    for name, value, advice in refused:
        assert re.match(f"{name}.*{advice}", refusal(server, path, **{name: value}))
    assert "cannot be combined" in refusal(server, path, regex="a", guided_regex="b")
    idle = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "repeat_penalty": 1, "grammar": ""}
    idle |= {"dry_multiplier": 0, "dry_base": 1.75, "bad_words": [], "top_n": 3, "echo": False}
    assert text_of(server, path, regex="ok", options={"num_ctx": 99}, **idle) == "ok"


@pytest.mark.parametrize("path", BODIES)
def test_a_field_that_agrees_with_the_request_is_taken(server, path):
    assert text_of(server, path, do_sample=False) == text_of(server, path, temperature=0)
    assert re.match("do_sample.*temperature", refusal(server, path, do_sample=False, temperature=1))
    assert text_of(server, path, regex="ok", repeat_penalty=1.1, repetition_penalty=1.1) == "ok"


@pytest.mark.parametrize("empty", [{"schema": {}}, {"json_schema": {"schema": {}}}])
def test_an_empty_schema_of_a_json_object_is_any_object(server, empty):
    wanted = {"type": "json_object", **empty}
    assert text_of(server, CHAT, response_format=wanted, logit_bias={"33": 100}).lstrip()[0] == "{"


def test_other_names_of_a_parameter_are_obeyed(server):
    reply = server.post(CHAT, messages=MESSAGES, n_predict=3, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 3
    assert text_of(server, COMPLETIONS, regex="oak ash", stop_sequences=[" a"]) == "oak"
    counts = [
        server.post(COMPLETIONS, prompt="Oak", add_special_tokens=adds)["usage"]["prompt_tokens"]
        for adds in (True, False)
    ]
    assert counts[0] == counts[1] + 1


@pytest.mark.parametrize("path", BODIES)
def test_numbers_in_other_engines_spellings(server, path):
    greedy = text_of(server, path, temperature=0, n=1)
    assert text_of(server, path, temperature=1, top_k=1.0, seed=3.0, n=1.0) == greedy
    assert text_of(server, path, regex="ok", top_k=0, logit_bias=[]) == "ok"
    assert "integer" in refusal(server, path, top_k=1.5)
    if path in (CHAT, COMPLETIONS, GENERATE):
        unlimited = {"max_tokens": -1, "sampling_params": None}
        assert text_of(server, path, regex="ok", **unlimited) == "ok"


def test_fields_of_vllm_and_llama_cpp_are_obeyed(server):
    def text(**fields):
        return text_of(server, COMPLETIONS, **{"temperature": 0, "max_tokens": 6} | fields)

    assert text(regex="oak ash", stop=" a", include_stop_str_in_output=True) == "oak a"
    assert text(logit_bias=[[33, 100.0]]) == "111111"
    assert text(regex="[12]{6}", logit_bias=[[33, False]]) == "222222"
    penalised = text(logit_bias={"33": 1}, repetition_penalty=0.01)
    assert (
        text(logit_bias={"33": 1}, repeat_penalty=0.01) == penalised != text(logit_bias={"33": 1})
    )
    assert "give -1" in refusal(server, CHAT, repeat_penalty=1.1, repeat_last_n=64)
    assert text(seed=-1, temperature=9) != text(seed=-1, temperature=9)
    assert text_of(server, CHAT, regex="ok", max_completion_tokens=-1) == "ok"


def test_a_prompt_is_truncated_on_request(server):
    def read(prompt, **fields):
        reply = server.post(COMPLETIONS, prompt=prompt, echo=True, max_tokens=0, **fields)
        return reply["choices"][0]["text"]

    assert read([33, 34, 35], truncate_prompt_tokens=2) == "23"
    assert read([33, 34, 35], truncate_prompt_tokens=2, truncation_side="right") == "12"
    assert read([33, 34, 35], truncate_prompt_tokens=-1) == "123"
    context = server.http.get("/server_info").json()["context_length"]
    messages = [{"role": "user", "content": "oak " * 3 * context}]
    for asked, kept in (5, 5), (-1, context - 2):
        reply = server.post(CHAT, messages=messages, truncate_prompt_tokens=asked, max_tokens=2)
        assert reply["usage"]["prompt_tokens"] == kept


def test_what_a_trainer_sends_and_asks(server):
    params = {"regex": "ok", "custom_params": {"return_top_p_token_ids": True}}
    assert text_of(server, GENERATE, sampling_params=params) == "ok"
    assert server.http.get("/get_weight_version").json() == {"weight_version": "default"}
    (load,) = server.http.get("/v1/loads?include=core").json()["loads"]
    assert load["num_waiting_reqs"] == 0 < load["max_total_num_tokens"]


def test_parameters_beside_sampling_params_hold_for_each_prompt(server):
    body = {"text": ["a", "b"], "sampling_params": [{"ignore_eos": True}, None]}
    replies = server.post(GENERATE, **body, max_tokens=2, logit_bias={"33": 100})
    assert [reply["text"] for reply in replies] == ["11", "11"]
    assert "one place" in refusal(server, GENERATE, max_new_tokens=3)
    assert "one place" in refusal(server, GENERATE, regex="a", sampling_params={"ebnf": GBNF})


@pytest.mark.parametrize("path", [CHAT, ANTHROPIC])
@pytest.mark.parametrize(
    ("constraint", "begun", "rest"),
    [
        ({"json_schema": CITY}, '{"city":', ' "Rome"}'),
        ({"json_schema": CITY}, '{\n  "city": "R', 'ome"}'),
        ({"regex": "Oak, (ash|ash)"}, "Oak, a", "sh"),
        ({"ebnf": 'root ::= "(" root ")" | "x"'}, "((x", "))"),
    ],
)
def test_a_continued_message_is_the_start_of_the_match(server, path, constraint, begun, rest):
    def fields(begun):
        messages = [*MESSAGES, {"role": "assistant", "content": begun}]
        return constraint | {"messages": messages, "continue_final_message": True}

    assert text_of(server, path, **fields(begun)) == rest
    if "json_schema" in constraint:
        assert text_of(server, path, **fields("Sure!")) == '{"city": "Rome"}'
        assert "no match starts with" in refusal(server, path, **fields('{"town":'))
    elif "regex" in constraint:
        assert text_of(server, path, **fields("Sure!")) == begun + rest
    if path == CHAT:  # with logprobs there are no jumps
        assert text_of(server, path, **fields(begun), logprobs=True) == rest
        for logprobs in False, True:
            assert not text_of(server, path, **fields(begun + rest), logprobs=logprobs)
