"""What real clients send without meaning anything by it, and lists that are too long to check."""

import anthropic
import jsonschema
import pytest

from sapwood.server.http.json_pieces import MAX_KEYS, decode

MESSAGES = [{"role": "user", "content": "Name a tree."}]
BODIES = {
    "/generate": {"text": "Oaks", "max_new_tokens": 1},
    "/v1/completions": {"prompt": "Oaks", "max_tokens": 1},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": "Oaks", "max_output_tokens": 1},
}


def refusal(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("field", ["lora_path", "custom_logit_processor"])
def test_false_names_nothing(shared_server, path, field):
    for idle in False, "", [], [None], [False]:
        shared_server.post(path, **BODIES[path], **{field: idle})
    assert refusal(shared_server, path, **BODIES[path], **{field: True}).startswith(field)


@pytest.mark.parametrize("path", BODIES)
def test_every_optional_field_may_be_null(shared_server, path):
    operation = shared_server.http.get("/openapi.json").json()["paths"][path]["post"]
    names = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    shared_server.post(path, **dict.fromkeys(names) | BODIES[path])


def test_an_empty_list_and_an_empty_object_stand_for_each_other_in_calls(shared_server):
    def tokens(calls):
        messages = [*MESSAGES, {"role": "assistant", "content": "Oak.", "tool_calls": calls}]
        return shared_server.post("/v1/tokenize", messages=messages)["tokens"]

    assert tokens({}) == tokens("") == tokens(None)
    as_list, as_object = ([{"function": {"name": "plant", "arguments": x}}] for x in ([], {}))
    assert tokens(as_list) == tokens(as_object) != tokens(None)


def test_a_responses_output_is_as_described(shared_server):
    path = "/v1/responses"
    reply = shared_server.post_as_described(path, **BODIES[path])
    responses = shared_server.http.get("/openapi.json").json()["paths"][path]["post"]["responses"]
    schema = responses["200"]["content"]["application/json"]["schema"]
    for wrong in {"output": [{"type": "message"}]}, {"usage": {}}:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(reply | wrong, schema)


def test_the_sdks_replies_go_back_as_history(server):
    chat = server.openai.chat.completions.create
    said = chat(model="", messages=MESSAGES, max_tokens=2).choices[0].message.model_dump()
    assert chat(model="", messages=[*MESSAGES, said, *MESSAGES], max_tokens=1).choices

    respond = server.openai.responses.create
    first = respond(model="", input=MESSAGES, max_output_tokens=2)
    items = [*MESSAGES, *first.model_dump()["output"], *MESSAGES]
    echoed = first.model_dump(include={"text", "reasoning", "tools", "tool_choice", "metadata"})
    sent = respond(model="", input=items, max_output_tokens=1, **echoed)
    stored = respond(model="", input=MESSAGES, max_output_tokens=1, previous_response_id=first.id)
    assert sent.usage.input_tokens == stored.usage.input_tokens

    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        first = client.messages.create(model="", messages=MESSAGES, max_tokens=2)
        history = [*MESSAGES, first.model_dump(), *MESSAGES]
        assert client.messages.create(model="", messages=history, max_tokens=1).usage.output_tokens


@pytest.mark.parametrize("field", ["sampling_params", "priority", "session_params"])
def test_a_long_list_is_refused_before_its_items_are_read(shared_server, field):
    body = {"text": "Oaks", field: ["wrong"] * 16_385}
    vertex = {"instances": [{"text": "Oaks"}], "parameters": body}
    for path, given in ("/generate", body), ("/vertex_generate", vertex):
        assert refusal(shared_server, path, **given).startswith(f"{field}: has 16385 items")


def test_an_object_has_a_limit_of_keys():
    def biases(count):
        return b'{"logit_bias": {%b}}' % b",".join(b'"%d":1' % each for each in range(count))

    assert len(decode(biases(MAX_KEYS))["logit_bias"]) == MAX_KEYS
    with pytest.raises(ValueError, match="more than 524288 keys"):
        decode(biases(MAX_KEYS + 1))


def test_tools_results_count_toward_the_limit_of_turns(shared_server):
    results = [{"type": "tool_result", "tool_use_id": "a"}] * 8193
    messages = [{"role": "user", "content": results}] * 2
    message = refusal(shared_server, "/v1/messages", messages=messages, max_tokens=1)
    assert message == "messages: make 16386 turns, but the limit is 16384"
