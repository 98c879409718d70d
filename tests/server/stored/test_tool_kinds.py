"""Namespaces, custom tools, deferred tools and references, as coding agents send them."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from sapwood.protocol.errors import RequestError
from sapwood.server.anthropic.request import CountBody
from sapwood.server.openai.chat import ChatBody
from sapwood.server.stored.responses.request import ResponsesBody

EVENT = TypeAdapter(ResponseStreamEvent)
SCHEMA = {"type": "object", "properties": {"kind": {"const": "oak"}}, "required": ["kind"]}
SCHEMA |= {"additionalProperties": False}
PLANT = {"type": "function", "name": "plant", "parameters": SCHEMA}
GRAMMAR = {"syntax": "lark", "definition": 'start: "dig" LF KIND\nKIND: "\\"森\\""\nLF: /\\n/'}
NOTE = {"type": "custom", "name": "note", "format": {"type": "grammar", **GRAMMAR}}
NOTED = 'dig\n"森"'
GARDEN = {"type": "namespace", "name": "garden", "description": "Out.", "tools": [PLANT, NOTE]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
HI = {"role": "user", "content": "Hi"}


def streamed(talker, **request):
    request |= {"max_output_tokens": 99, "parallel_tool_calls": False}
    request["reasoning"] = {"effort": "none"}
    stream = talker.openai.responses.create(input="Hi", stream=True, temperature=0, **request)
    return [EVENT.validate_python(event.to_dict()) for event in stream]


def read(**request):
    return ResponsesBody.read(request).conversation([])[0]


def listed(asked):
    return [tool["function"]["name"] for tool in asked.tool_use.tools.declared]


def test_a_custom_tool_in_a_namespace_is_held_to_its_grammar_and_streamed(talker):
    tools = [{"type": "web_search"}, GARDEN]
    events = streamed(talker, tools=tools, tool_choice={"type": "custom", "name": "note"})
    (call,) = events[-1].response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "garden", "note")
    *deltas, done = (x for x in events if x.type.startswith("response.custom_tool_call_input"))
    assert "".join(x.delta for x in deltas) == done.input == call.input == NOTED

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Noted"}
    asked = read(input=[HI, call.to_dict(), result], tools=tools)
    assert listed(asked) == ["garden__plant", "garden__note"]
    _, made, answer = asked.turns
    function = {"name": "garden__note", "arguments": {"input": NOTED}}
    assert made["tool_calls"][0]["function"] == function
    assert (answer["tool_call_id"], answer["content"]) == (call.call_id, ["Noted"])


def test_a_custom_tool_in_chat(talker):
    grammar = {"syntax": "regex", "definition": '^dig\\n"森"$'}
    custom = {"name": "note", "format": {"type": "grammar", "grammar": grammar}}
    tools = [{"type": "custom", "custom": custom}, {"type": "function", "function": {"name": "f"}}]
    allowed = {"mode": "required", "tools": [{"type": "custom", "custom": {"name": "note"}}]}
    request = {"messages": [HI], "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    request |= {"max_tokens": 99, "reasoning_effort": "none"}
    request["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = talker.post("/v1/chat/completions", **request)
    (call,) = ChatCompletion.model_validate(reply).choices[0].message.tool_calls
    changes = (x["choices"][0]["delta"] for x in talker.stream("/v1/chat/completions", **request))
    pieces = [each["custom"]["input"] for x in changes for each in x.get("tool_calls", ())]
    assert call.custom.input == "".join(pieces) == NOTED

    result = {"role": "tool", "tool_call_id": call.id, "content": "Noted"}
    ids = talker.post("/v1/tokenize", messages=[HI, reply["choices"][0]["message"], result])
    prompt = talker.post("/v1/detokenize", tokens=ids["tokens"])["text"]
    assert json.dumps({"input": NOTED}, ensure_ascii=False) in prompt


def test_a_clients_search_loads_a_deferred_tool_and_leaves_the_prompts_start(talker):
    later = PLANT | {"defer_loading": True}
    events = streamed(talker, tools=[SEARCH, later], tool_choice="required")
    (call,) = events[-1].response.output
    assert (call.type, call.arguments) == ("tool_search_call", {"kind": "oak"})
    assert "plant" not in read(input="Hi", tools=[SEARCH, later]).tool_use.tools.schemas

    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [later]}
    for tools in [SEARCH], [SEARCH, later]:
        asked = read(input=[HI, call.to_dict(), found], tools=tools)
        assert listed(asked) == ["tool_search"] and "plant" in asked.tool_use.tools.schemas
        assert json.dumps(SCHEMA) in asked.turns[-1]["content"][0]
    assert listed(read(input="Hi", tools=[{"type": "tool_search"}, later, NOTE])) == [
        "plant",
        "note",
    ]


def test_tools_that_come_in_an_item_and_allowed_ones():
    added = {"type": "additional_tools", "role": "developer", "tools": [GARDEN]}
    assert listed(read(input=[added, HI], tools=[PLANT])) == [
        "plant",
        "garden__plant",
        "garden__note",
    ]
    for allowed, names in (PLANT, ["plant"]), (GARDEN, ["garden__plant", "garden__note"]):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [allowed]}
        assert listed(read(input="Hi", tools=[PLANT, GARDEN], tool_choice=choice)) == names


def test_a_choice_that_leaves_nothing_to_call_says_why():
    with pytest.raises(RequestError, match="no hosted tool"):
        read(
            input="Hi", tools=[{"type": "web_search"}], tool_choice="required"
        ).tool_use.forced_names()
    declared, mistyped = ({"type": "function", "function": {"name": x}} for x in ("plant", "plnt"))
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [mistyped]}}
    with pytest.raises(RequestError, match=r"tool_choice.*plnt"):
        ChatBody.read({"messages": [HI], "tools": [declared], "tool_choice": choice}).conversation()


def test_a_reference_in_messages_loads_a_deferred_tool():
    tools = [{"name": name, "input_schema": SCHEMA} for name in ("find", "plant", "fell")]
    tools[1:] = (each | {"defer_loading": True} for each in tools[1:])
    found = [{"type": "tool_reference", "tool_name": "plant"}]
    said = [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}]}
    ]
    asked = CountBody.read({"messages": said, "tools": tools}).conversation()
    assert (listed(asked), [*asked.tool_use.tools.schemas]) == (["find"], ["find", "plant"])
    assert json.dumps(SCHEMA) in asked.turns[0]["content"][0]
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    asked = CountBody.read({"messages": [HI], "tools": [hosted, *tools]}).conversation()
    assert listed(asked) == ["find", "plant", "fell"]


def test_a_reference_stands_for_a_stored_item(talker, says):
    api = talker.openai.responses
    first = api.create(input="Hi", tools=[PLANT], extra_body=says("thought", "text", "oak"))
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[0]["type"]
    second = api.create(input=[HI, *references], extra_body=says("text"))
    _, thought, message, call = api.input_items.list(second.id, order="asc").data
    assert (thought.content[0].text, message.content[0].text) == ("Old trees…", first.output_text)
    assert (call.call_id, call.arguments) == (first.output[2].call_id, '{"kind": "oak"}')
    with pytest.raises(openai.BadRequestError, match="repeats"):
        api.create(input=references * 2)
    api.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=first.output[1].id):
        api.create(input=references[1:2])


def test_a_text_model_is_told_of_an_image_that_a_tool_gave(talker):
    def count(block):
        result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
        said = [{"role": "user", "content": [result]}]
        return talker.post("/v1/messages/count_tokens", messages=said)["input_tokens"]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "a"}}
    assert count(image) > count({"type": "text", "text": "a"})
