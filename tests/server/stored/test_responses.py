import json
import uuid

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.running import wait_until

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["oak"]}},
    "required": ["kind"],
    "additionalProperties": False,
}
FUNCTION = {"name": "plant", "description": "Plants a tree.", "parameters": SCHEMA}
TOOLS = [{"type": "function", **FUNCTION}]
ENDLESS = {"input": "Go on.", "max_output_tokens": 7000, "extra_body": {"ignore_eos": True}}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def api(talker):
    return talker.openai.responses


def valid(response):
    """The SDK builds its objects unchecked."""
    return Response.model_validate(response.to_dict())


def gist(response):
    items = [item.to_dict() for item in response.output]
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def test_a_response_is_stored_until_it_is_deleted(api, says):
    made = api.create(model="m", input="Hi", metadata={"a": "b"}, extra_body=says("text"))
    assert (valid(made).status, made.output_text) == ("completed", "Planting 森 now.")
    assert (made.metadata, made.usage.output_tokens) == ({"a": "b"}, 3)
    assert api.retrieve(made.id) == made
    with pytest.raises(openai.BadRequestError, match="background"):
        api.cancel(made.id)
    api.delete(made.id)
    unstored = api.create(input="Hi", store=False, extra_body=says("text"))
    for response_id in (made.id, unstored.id):
        with pytest.raises(openai.NotFoundError):
            api.retrieve(response_id)
        with pytest.raises(openai.NotFoundError):
            api.create(input="And?", previous_response_id=response_id)


@pytest.mark.parametrize(("limit", "status"), [(20, "completed"), (5, "incomplete")])
def test_a_stream_adds_up_to_the_plain_reply(api, says, limit, status):
    script = says("thought", "text", "oak", "ash")
    request = {"input": "Hi", "tools": TOOLS, "max_output_tokens": limit, "extra_body": script}
    plain = valid(api.create(**request))
    events = [EVENT.validate_python(x.to_dict()) for x in api.create(**request, stream=True)]

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    final = events[-1].response
    assert gist(final) == gist(plain)
    assert api.retrieve(final.id).to_dict() == final.to_dict()
    assert [x.item for x in events if x.type == "response.output_item.done"] == final.output
    deltas = [event for event in events if event.type.endswith(".delta")]
    written = ["".join(x.delta for x in deltas if x.item_id == item.id) for item in final.output]
    assert written[:2] == ["Old trees…", "Planting 森 now."]
    assert written[2:] == [call.arguments for call in final.output[2:]]
    assert (final.output[-1].status, plain.status) == (status, status)
    assert plain.usage.output_tokens_details.reasoning_tokens == 2
    if status == "completed":
        assert [json.loads(text) for text in written[2:]] == [{"kind": "oak"}, {"kind": "ash"}]
    else:
        assert plain.incomplete_details.reason == "max_output_tokens"
        assert api.create(input="Go on", previous_response_id=plain.id, extra_body=says()).output


def test_a_conversation_gets_the_prompt_that_chat_would_give_it(talker, api, says):
    script = says("thought", "text", "oak")
    with api.stream(
        model="m", input="Plant one.", instructions="Not inherited.", tools=TOOLS, extra_body=script
    ) as stream:
        first = stream.get_final_response()
    call, salt = first.output[-1], {"cache_salt": uuid.uuid4().hex}
    function = {"name": "plant", "arguments": call.arguments}
    chat = talker.post(
        "/v1/chat/completions",
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Plant one."},
            {
                "role": "assistant",
                "reasoning_content": "Old trees…",
                "content": "Planting 森 now.",
                "tool_calls": [{"id": call.call_id, "function": function}],
            },
            {"role": "tool", "tool_call_id": call.call_id, "content": "Done"},
        ],
        tools=[{"type": "function", "function": FUNCTION}],
        reasoning_effort="none",
        max_tokens=1,
        **salt,
    )

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    by_hand = [{"role": "user", "content": "Plant one."}, *first.to_dict()["output"], result]
    common = {"instructions": "Be brief.", "tools": TOOLS, "reasoning": {"effort": "none"}}
    for given in ({"input": by_hand}, {"input": [result], "previous_response_id": first.id}):
        second = api.create(**given, **common, extra_body=says("text") | salt)
        usage = second.usage
        assert usage.input_tokens == chat["usage"]["prompt_tokens"]
        assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1  # the same ones

    api.delete(first.id)
    ResponseItemList.model_validate(
        talker.http.get(f"/v1/responses/{second.id}/input_items").json()
    )
    kinds = ["message", "reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in api.input_items.list(second.id, limit=2, order="asc")] == kinds
    assert [item.type for item in api.input_items.list(second.id, limit=3)] == kinds[::-1]


@pytest.mark.parametrize("seed", range(3))
def test_constraints(api, seed):
    class Tree(BaseModel):
        is_old: bool

    # This model opens a thought about two times in three, if the grammar leaves it room to.
    ask = {"input": "Hi", "reasoning": {"effort": "none"}, "extra_body": {"seed": seed}}
    assert isinstance(api.parse(**ask, text_format=Tree).output_parsed, Tree)
    choice = {"type": "function", "name": "plant"}
    (call,) = api.create(**ask, tools=TOOLS, tool_choice=choice, max_output_tokens=99).output
    assert (call.name, json.loads(call.arguments)) == ("plant", {"kind": "oak"})


def test_logprobs(api, says):
    response = valid(api.create(input="Hi", top_logprobs=2, extra_body=says("text")))
    logprobs = response.output[0].content[0].logprobs
    assert b"".join(bytes(each.bytes) for each in logprobs).decode() == response.output_text
    assert {len(each.top_logprobs) for each in logprobs} == {2}


def test_a_background_response_ends_alone_and_can_be_streamed_again(api, says):
    made = valid(api.create(input="Hi", background=True, extra_body=says("text")))
    assert (made.status, made.output) == ("in_progress", [])
    assert wait_until(lambda: api.retrieve(made.id).output_text) == "Planting 森 now."
    assert api.cancel(made.id).status == "completed"
    with pytest.raises(openai.BadRequestError, match="background and stream"):
        api.retrieve(made.id, stream=True)

    events = list(api.create(input="Hi", background=True, stream=True, extra_body=says("text")))
    assert events[-1].type == "response.completed"
    assert list(api.retrieve(events[0].response.id, stream=True, starting_after=2)) == events[3:]


def test_a_background_response_outlives_its_client_until_it_is_cancelled(talker, api):
    with api.create(**ENDLESS, background=True, stream=True) as stream:
        response_id = next(stream).response.id
    with pytest.raises(openai.BadRequestError, match="in progress"):
        api.create(input="And?", previous_response_id=response_id)
    with api.retrieve(response_id, stream=True, starting_after=0) as stream:
        assert next(stream).sequence_number == 1
        talker.wait_for(num_running=1)
        assert api.cancel(response_id).status == "cancelled"
        assert all(event.type != "response.incomplete" for event in stream)
    assert api.retrieve(response_id).status == "cancelled"


def test_an_abort_fails_the_stream(talker, api):
    stream = api.create(**ENDLESS, stream=True)
    talker.http.post("/abort_request", json={"rid": next(stream).response.id})
    last = list(stream)[-1]
    assert (last.type, valid(last.response).error.code) == ("response.failed", "server_error")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_work(talker, stream):
    body = {"input": "Go on.", "max_output_tokens": 7000, "ignore_eos": True, "stream": stream}
    with talker.send("/v1/responses", **body):
        talker.wait_for(num_running=1)
    assert talker.wait_for(num_running=0)["cached_tokens"] < 7000


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": ["user"], "content": ""}]}, "input[0]"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "reasoning", "summary": [1]}]}, "input[0].summary[0]"),
        ({"max_output_tokens": -7, "stream": True}, "max_output_tokens"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"tools": [{"type": "func", "parameters": {}}]}, "tools[0].type"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"reasoning": {"effort": "utmost"}}, "reasoning.effort"),
        ({"background": True, "store": False}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"n": 2}, "n"),
    ],
)
def test_refusals_name_the_field(talker_server, change, param):
    response = talker_server.http.post("/v1/responses", json={"input": "Hi"} | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
