"""Whatever stands in any place of a body, the answer is a reply or a refusal."""

import random

import pytest

ODD = [None, True, -1, 1e99, "", "é", [], [[]], [{}], {}, {"type": []}, {"type": "text"}]
TEXT = {"type": "text", "text": "Hi"}
SCHEMA = {"type": "object"}
RESPONSES = {
    "model": "m",
    "max_output_tokens": 1,
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "developer", "content": [TEXT]},
        {"role": "user", "content": [TEXT, TEXT]},
        {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
        {"role": "assistant", "content": [TEXT], "status": "completed"},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
    ],
    "tools": [{"type": "function", "name": "f", "description": "d", "parameters": SCHEMA}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
    "text": {"format": {"type": "text"}, "verbosity": "medium"},
    "reasoning": {"effort": "low"},
    "include": ["message.output_text.logprobs"],
    "metadata": {"a": "b"},
    **dict.fromkeys(("previous_response_id", "truncation", "top_logprobs", "n", "rid", "store")),
}
DOCUMENT = {"type": "document", "title": "t", "source": {"type": "text", "data": "d"}}
MESSAGES = {
    "model": "m",
    "max_tokens": 1,
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT, DOCUMENT]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}],
        },
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low", "format": None},
    "stop_sequences": ["a"],
    "n": None,
}


def variants(value, odd_values):
    yield from odd_values()
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: each} for each in variants(child, odd_values))
    elif isinstance(value, list):
        for place, child in enumerate(value):
            for each in variants(child, odd_values):
                yield [*value[:place], each, *value[place + 1 :]]


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/responses", RESPONSES), ("/v1/messages", MESSAGES)],
    ids=["responses", "messages"],
)
def test_no_odd_value_fails_the_server(talker, path, body):
    chance, quick = random.Random(0), {"logit_bias": {"2": 100}}  # EOS at once
    talker.post(path, **body, **quick)
    for variant in variants(body | quick, lambda: chance.sample(ODD, 2)):
        assert talker.http.post(path, json=variant).status_code in (200, 400, 404), variant
