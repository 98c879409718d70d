import uuid

import anthropic
import pytest
from anthropic.types import Message

from sapwood.protocol.errors import RequestError
from sapwood.server.anthropic.request import CountBody, MessagesBody
from sapwood.text.messages import MediaPart

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["oak"]}},
    "required": ["kind"],
    "additionalProperties": False,
}
TOOLS = [{"name": "plant", "description": "Plants a tree.", "input_schema": SCHEMA}]
ASK = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "Plant one."}]}


@pytest.fixture
def api(talker):
    return talker.anthropic.messages


def both_ways(api, **request):
    """The plain reply, having checked that the stream adds up to it."""
    plain = Message.model_validate(api.create(**ASK | request).to_dict())
    with api.stream(**ASK | request) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_message()
    assert (kinds[0], kinds[-2:]) == ("message_start", ["message_delta", "message_stop"])
    assert kinds.count("content_block_start") == kinds.count("content_block_stop")

    def gist(message):
        names = {"type", "text", "thinking", "signature", "name", "input"}
        blocks = [block.model_dump(include=names) for block in message.content]
        usage = message.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return blocks, counts, message.stop_reason, message.stop_sequence

    assert gist(streamed) == gist(plain)
    return plain


def test_text(api, says, talker):
    message = both_ways(api, extra_body=says("text"))
    assert [block.text for block in message.content] == ["Planting 森 now."]
    assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", 3)
    assert message.model == talker.http.get("/v1/models").json()["data"][0]["id"]


def test_a_stop_sequence(api, says):
    message = both_ways(api, stop_sequences=["森 n"], extra_body=says("text"))
    assert message.content[0].text == "Planting "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "森 n")


def test_thinking_text_and_calls(api, says):
    thinking, script = {"type": "adaptive"}, says("thought", "text", "oak", "ash")
    message = both_ways(api, tools=TOOLS, thinking=thinking, extra_body=script)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text) == ("Old trees…", "Planting 森 now.")
    assert [call.input for call in calls] == [{"kind": "oak"}, {"kind": "ash"}]
    assert message.stop_reason == "tool_use" and calls[0].id != calls[1].id


def test_thinking_is_closed_at_its_budget(api, says):
    endless = says("thought") | {"presence_penalty": 0}  # it repeats the piece that opens a thought
    thinking = {"type": "enabled", "budget_tokens": 3}
    message = both_ways(api, max_tokens=9, thinking=thinking, extra_body=endless)
    thought, text = message.content
    assert (thought.thinking.count("Old"), text.type) == (3, "text")
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 9)

    thinking["budget_tokens"] = 2  # just enough
    message = both_ways(api, thinking=thinking, extra_body=says("thought", "text"))
    assert (message.content[0].thinking, message.usage.output_tokens) == ("Old trees…", 5)
    with pytest.raises(anthropic.BadRequestError, match="budget_tokens"):
        api.create(**ASK, thinking=thinking | {"budget_tokens": 0})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Oaks"}),
        ("/v1/chat/completions", ASK),
        ("/v1/messages", ASK),
        ("/v1/responses", {"input": "Oaks"}),
    ],
)
def test_an_unknown_session_is_refused_before_any_reply(talker, path, body, stream):
    body = body | {"stream": stream, "session_params": {"id": "felled"}}
    response = talker.http.post(path, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"] == "session_params.id: no such session is open"


def test_generate_counts_reasoning_too(talker, says):
    params = says("thought", "text")
    for text, count in (("Hi", 2), ("Hi<think></think>", 0)):
        plain = talker.post("/generate", text=text, sampling_params=params)
        last = talker.stream("/generate", text=text, sampling_params=params)[-1]
        assert [each["meta_info"]["reasoning_tokens"] for each in (plain, last)] == [count] * 2


def test_no_field_of_chats_changes_the_number_or_length_of_messages():
    assert MessagesBody.read(ASK).params(None).n == 1
    with pytest.raises(RequestError, match="max_completion_tokens"):
        MessagesBody.read(ASK | {"max_completion_tokens": 500})


def test_a_call_cut_short(api, says):
    message = api.create(**ASK | {"max_tokens": 1}, tools=TOOLS, extra_body=says("oak"))
    assert message.stop_reason == "max_tokens"
    assert [block.input for block in message.content] == [{"INVALID_JSON": '{"kind":'}]


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_messages_and_blocks_are_kept_apart(role):
    blocks = [{"type": "text", "text": text} for text in ("34", "56")]
    messages = [{"role": role, "content": content} for content in ("12", blocks)]
    (turn,) = CountBody.read({"messages": messages}).conversation().turns
    assert turn["content"] == ["12\n\n34\n56"]


def test_constraints(api, says):
    # It may think first. If so, it stops at once.
    ask = ASK | {"extra_body": {"logit_bias": {list(says("thought")["logit_bias"])[1]: 100}}}
    for choice in ({"type": "tool", "name": "plant"}, {"type": "any"}):
        choice["disable_parallel_tool_use"] = True
        *_, call = api.create(**ask, tools=TOOLS, tool_choice=choice).content
        assert (call.name, call.input) == ("plant", {"kind": "oak"})
    output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    *_, block = api.create(**ask, output_config=output_config).content
    assert "".join(block.text.split()) == '{"kind":"oak"}'


def test_a_conversation_gets_the_prompt_that_chat_would_give_it(talker, api, says):
    first = api.create(**ASK, tools=TOOLS, extra_body=says("thought", "text", "oak"))
    call, salt = first.content[-1], {"cache_salt": uuid.uuid4().hex}
    function = {"name": "plant", "description": "Plants a tree.", "parameters": SCHEMA}
    chat = talker.post(
        "/v1/chat/completions",
        messages=[
            {"role": "system", "content": "Be kind.\n\nBe brief."},
            *ASK["messages"],
            {
                "role": "assistant",
                "reasoning_content": "Old trees…",
                "content": "Planting 森 now.",
                "tool_calls": [
                    {"id": call.id, "function": {"name": "plant", "arguments": call.input}}
                ],
            },
            {"role": "tool", "tool_call_id": call.id, "content": "Error: Frost"},
            {"role": "user", "content": "Well?"},
        ],
        tools=[{"type": "function", "function": function}],
        reasoning_effort="none",
        max_tokens=1,
        **salt,
    )

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Frost", "is_error": True}
    prompt = {
        "model": "m",
        "system": [{"type": "text", "text": text} for text in ("Be kind.", "Be brief.")],
        "messages": [
            *ASK["messages"],
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
            {"role": "user", "content": "Well?"},
        ],
        "tools": TOOLS,
        "thinking": {"type": "disabled"},
    }
    usage = api.create(**prompt, max_tokens=1, extra_body=salt).usage
    num_tokens = chat["usage"]["prompt_tokens"]
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (num_tokens - 1, 1)
    assert api.count_tokens(**prompt).input_tokens == num_tokens


def test_a_prompt_too_long_is_counted_but_not_answered(api):
    messages = [{"role": "user", "content": " oak" * 9000}]
    assert api.count_tokens(model="m", messages=messages).input_tokens > 9000
    with pytest.raises(anthropic.BadRequestError, match="messages"):
        api.create(**ASK | {"messages": messages}, stream=True)


def test_images_and_a_begun_answer_are_translated():
    sources = [
        {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        {"type": "url", "url": "data:image/png;base64,AAAA"},
    ]
    content = [{"type": "image", "source": source} for source in sources]
    begun = {"role": "assistant", "content": "It is"}
    body = CountBody.read({"messages": [{"role": "user", "content": content}, begun]})
    asked, part = body.conversation(), MediaPart("image", "data:image/png;base64,AAAA")
    assert [turn["content"] for turn in asked.turns] == [[part, part], ["It is"]]
    assert asked.continues and asked.slow == "media"


def test_an_abort_is_an_error_event(talker, api):
    stream = api.create(**ASK | {"max_tokens": 7000}, stream=True, extra_body={"ignore_eos": True})
    talker.http.post("/abort_request", json={"rid": next(stream).message.id})
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(stream)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0]",
        ),
        ({"system": 5}, "system"),
        ({"stop_sequences": [5]}, "stop_sequences"),
        ({"tools": [{"name": "bash"}]}, "tools[0]"),
        ({"tool_choice": "auto"}, "tool_choice"),
        ({"thinking": {"type": "deep"}}, "thinking"),
        ({"output_config": {"effort": "utmost"}}, "output_config.effort"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_refusals_have_anthropics_shape(talker_server, change, field):
    response = talker_server.http.post("/v1/messages", json=ASK | change)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert body["error"]["message"].startswith(f"{field}: ")
