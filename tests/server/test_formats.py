"""Formats whose markers are special tokens, through each API of a real server."""

import json

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.server import reciting
from tests.server.replies import CHAT
from tests.server.running import Server
from tests.text.families import FAMILIES

pytestmark = pytest.mark.long  # tests/text/test_families.py needs no server

SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
ASKED = [{"role": "user", "content": "Go"}]
# Its reasoning's start and end, its answer, and its call. Neither stop is in the model's config.
OUTPUTS = {
    "harmony": (
        "<|channel|>analysis<|message|>Hm.",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>12<|return|>",
        '<|channel|>commentary to=functions.plant <|constrain|>json<|message|>{"count": 2}<|call|>',
    ),
    "gemma4": (
        "<|channel>thought\nHm.",
        "<channel|>",
        "12<turn|>",
        "<|tool_call>call:plant{count:2}<tool_call|><|tool_response>",
    ),
}


@pytest.fixture(scope="module", params=OUTPUTS)
def reciter(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("reciter"), FAMILIES[request.param]
    backend = family.backend()
    tiny_checkpoint(folder, vocab_size=backend.get_vocab_size())
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(family.source)
    thought, closing, answer, call = OUTPUTS[request.param]

    def scripted(rest, musing=""):
        script = backend.encode(thought + musing + closing + rest).ids
        params = {"script": script, "closing": backend.encode(closing).ids[0]}
        return {"custom_logit_processor": "Recite", "custom_params": params, "temperature": 0}

    with Server(folder, "--custom-logit-processors", f"{reciting.__file__}:Recite") as server:
        server.calls, server.answers = scripted(call), scripted(answer)
        server.rambles = [scripted(each, "x" * 50) for each in (answer, call)]
        yield server
        server.assert_unharmed()


@pytest.mark.parametrize("is_strict", [False, True])
def test_each_api_reasons_and_calls(reciter, is_strict):
    function = {"name": "plant", "parameters": SCHEMA, "strict": is_strict}
    fields = reciter.calls | {"reasoning_effort": "low"}
    (choice,) = reciter.post(CHAT, messages=ASKED, tools=[{"function": function}], **fields)[
        "choices"
    ]
    message = choice["message"]
    assert (choice["finish_reason"], message["reasoning_content"]) == ("tool_calls", "Hm.")
    assert not message["content"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"count": 2}

    tools = [{"name": "plant", "input_schema": SCHEMA, "strict": is_strict}]
    reply = reciter.post("/v1/messages", messages=ASKED, tools=tools, max_tokens=200, **fields)
    thought, call = reply["content"]
    assert (thought["thinking"], call["input"]) == ("Hm.", {"count": 2})
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Done"}
    said = {"role": "assistant", "content": [thought, {"type": "text", "text": "Sure."}, call]}
    messages = [*ASKED, said, {"role": "user", "content": [result]}]
    fields |= reciter.answers
    reply = reciter.post("/v1/messages", messages=messages, tools=tools, max_tokens=200, **fields)
    assert reply["content"][-1] == {"type": "text", "text": "12"}

    tools, fields = [{"type": "function", **function}], fields | reciter.calls
    thought, call = reciter.post("/v1/responses", input=ASKED, tools=tools, **fields)["output"]
    assert (thought["content"][0]["text"], json.loads(call["arguments"])) == ("Hm.", {"count": 2})


def test_an_answer_or_a_call_follows_thinking_that_was_cut_at_its_budget(reciter):
    fields = {"messages": ASKED, "max_tokens": 200}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 30}
    strict = [{"name": "plant", "input_schema": SCHEMA, "strict": True}]
    answers, calls = reciter.rambles
    for more, expected in (
        (answers, {"text": "12"}),
        (answers | {"json_schema": {"type": "integer"}}, {"text": "12"}),
        (calls | {"tools": strict}, {"input": {"count": 2}}),
    ):
        thought, last = reciter.post("/v1/messages", **fields, **more)["content"]
        assert 0 < thought["thinking"].count("x") < 30 and expected.items() <= last.items()
