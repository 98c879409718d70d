"""Sessions in the shapes that the clients of docs/agents.md send, with words of our own.

Each client offers `plant`, gets a call, and sends it back with a result, spelled its own way.
"""

import json

import pytest

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"kind": {"type": "string"}},
    "required": ["kind"],
    "additionalProperties": False,
}
PLANT = {"name": "plant", "description": "Plants a tree."}
RULES, PLACE, TASK, RESULT = "You tend a wood.", "The soil is clay.", "Plant one.", "It stands."
THOUGHT, OAK = "Old trees…", {"kind": "oak"}
MARK = {"cache_control": {"type": "ephemeral"}}
PICTURE = "aGk="  # never decoded: the model reads only text


def events(talker, path, body):
    response = talker.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    lines = (line for line in response.text.splitlines() if line.startswith("data: {"))
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def codex(ask):
    def message(role, *texts):
        content = [text(each, "input_text") for each in texts]
        return {"type": "message", "id": f"msg_{len(texts)}", "role": role, "content": content}

    function = {"type": "function", **PLANT, "strict": False, "parameters": SCHEMA}
    shed = {"type": "namespace", "name": "shed", "description": "Gear.", "tools": [function]}
    items = [message("developer", RULES), message("developer", "Dig.", "Water.")]
    items += [message("user", PLACE), message("user", TASK)]
    body = {
        "input": items,
        "tools": [function, shed, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "wood",
        "client_metadata": {"session_id": "wood"},
    }
    while True:
        *steps, last = ask("/v1/responses", body)
        assert last["type"] == "response.completed"
        thought, call = (x["item"] for x in steps if x["type"] == "response.output_item.done")
        usage = last["response"]["usage"]
        counts = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        yield thought["content"][0]["text"], call["arguments"], *counts
        del thought["status"]
        picture = {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"}
        output = [text(RESULT, "input_text"), picture | {"detail": "high"}]
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
        items += [thought | {"encrypted_content": None}, call, result | {"id": "fco_1"}]


def ai_sdk(ask):
    """Its OpenAI provider sends reasoning back by reference, and calls without their ids."""
    items = [{"role": "system", "content": f"{RULES} {PLACE}"}]
    items += [{"role": "user", "content": [text(TASK, "input_text")]}]
    function = {"type": "function", **PLANT, "parameters": SCHEMA, "strict": False}
    body = {"input": items, "max_output_tokens": 200, "tools": [function], "tool_choice": "auto"}
    while True:
        response = ask("/v1/responses", body)[-1]["response"]
        (thought, call), usage = response["output"], response["usage"]
        counts = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        yield thought["content"][0]["text"], call["arguments"], *counts
        items += [
            {"type": "item_reference", "id": thought["id"]},
            {key: call[key] for key in ("type", "call_id", "name", "arguments")},
            {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT},
        ]


def claude_code(ask):
    tools = [PLANT | {"input_schema": SCHEMA}]
    tools += [{"name": "idle", "input_schema": {"type": "object"}, "defer_loading": True}]
    messages = [{"role": "user", "content": [text("<note>Be kind.</note>"), text(TASK)]}]
    messages += [{"role": "system", "content": [text(PLACE) | MARK]}]
    body = {
        "messages": messages,
        "tools": tools,
        "metadata": {"user_id": '{"session_id": "wood"}'},
        "max_tokens": 32000,  # beyond the context
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    while True:
        billing = f"x-anthropic-billing-header: cc_version=2.{len(messages)}; cc_entrypoint=cli;"
        body["system"] = [text(billing), text(RULES) | MARK, text("Dig.") | MARK]
        *steps, ending, _ = ask("/v1/messages?beta=true", body)
        assert ending["delta"]["stop_reason"] == "tool_use"
        _, call = (x["content_block"] for x in steps if x["type"] == "content_block_start")
        thought, signature, arguments = (
            "".join(x.get("delta", {}).get(key, "") for x in steps)
            for key in ("thinking", "signature", "partial_json")
        )
        num_cached = ending["usage"]["cache_read_input_tokens"]
        yield thought, arguments, ending["usage"]["input_tokens"] + num_cached, num_cached
        messages[1]["content"] = PLACE  # a plain string, once the mark has moved on
        found = f"fell_{len(messages)}"  # a search adds its tool in the midst of the list
        tools.insert(0, {"name": found, "input_schema": SCHEMA, "defer_loading": True})
        source = {"type": "base64", "data": PICTURE}
        content = [
            text(RESULT),
            {"type": "tool_reference", "tool_name": found},
            {"type": "image", "source": source | {"media_type": "image/png"}},
            {"type": "document", "source": source | {"media_type": "application/pdf"}},
        ]
        thinking = {"type": "thinking", "thinking": thought, "signature": signature}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
        messages += [
            {"role": "assistant", "content": [thinking, call | {"input": json.loads(arguments)}]},
            {"role": "user", "content": [result | {"is_error": False} | MARK]},
        ]


def opencode(ask):
    messages = [{"role": "system", "content": f"{RULES}\n{PLACE}"}]
    messages += [{"role": "user", "content": TASK}]
    body = {
        "max_tokens": 16384,  # beyond the context
        "messages": messages,
        "tools": [{"type": "function", "function": PLANT | {"parameters": SCHEMA}}],
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
    }
    while True:
        *steps, last = ask("/v1/chat/completions", body)
        assert steps[-1]["choices"][0]["finish_reason"] == "tool_calls"
        changes = [x["choices"][0]["delta"] for x in steps]
        thought = "".join(x.get("reasoning_content", "") for x in changes)
        pieces = [each for x in changes for each in x.get("tool_calls", ())]
        arguments = "".join(x["function"]["arguments"] for x in pieces)
        usage, call_id = last["usage"], pieces[0]["id"]
        counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        yield thought, arguments, *counts
        function = {"name": "plant", "arguments": arguments.replace(" ", "")}
        calls = [{"id": call_id, "type": "function", "function": function}]
        messages += [
            {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": calls},
            {"role": "tool", "tool_call_id": call_id, "content": RESULT},
            {"role": "user", "content": [text("The tool also showed:"), text("A picture.")]},
        ]


@pytest.mark.parametrize("client", [codex, ai_sdk, claude_code, opencode])
def test_a_session_goes_on_from_the_cache(talker, says, client):
    script = says("thought", "oak") | {"model": "local"}
    session = client(lambda path, body: events(talker, path, body | script))
    num_sent = 0
    for _ in range(3):
        thought, arguments, num_tokens, num_cached = next(session)
        assert (thought, json.loads(arguments)) == (THOUGHT, OAK)
        # The template ends a prompt in "[assistant]", but a past turn has more before the bracket.
        assert num_sent - 1 <= num_cached < num_tokens
        assert num_tokens > num_sent + 20  # the thought, the call and its result
        num_sent = num_tokens
