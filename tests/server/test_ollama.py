"""Ollama's routes, through its own client."""

import base64
import json
import math

import numpy as np
import ollama
import pytest
from msgspec import convert

from sapwood.protocol.errors import RequestError
from sapwood.server.ollama.residing import ResidingBody
from tests.server.running import Server
from tests.server.test_tools import CALL, END, THOUGHT, TOOLS, thinker  # noqa: F401
from tests.vision.oracles import FAMILIES
from tests.vision.pictures import file_of, noise

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "num_predict": 6, "num_ctx": 2048, "mirostat": 0, "mirostat_tau": 5}


def test_chat_and_generate_answer_as_openais_routes_do(server):
    client = ollama.Client(server.url)
    asked = {"model": "any", "temperature": 0, "max_tokens": 6}
    expected = server.openai.chat.completions.create(messages=HELLO, logprobs=True, **asked)
    text = expected.choices[0].message.content

    reply = client.chat("any:latest", HELLO, options=GREEDY, logprobs=True, keep_alive=0)
    assert (reply.model, reply.message.content, reply.done_reason) == ("any:latest", text, "length")
    assert (reply.prompt_eval_count, reply.eval_count) == (expected.usage.prompt_tokens, 6)
    assert reply.total_duration >= reply.prompt_eval_duration + reply.eval_duration > 0
    logprobs = [each.logprob for each in expected.choices[0].logprobs.content]
    assert [each.logprob for each in reply.logprobs] == pytest.approx(logprobs, abs=1e-4)

    *pieces, last = client.generate("any", "Hello", options=GREEDY, stream=True)
    assert "".join(each.response for each in pieces) == text
    assert (last.done, last.response, any(each.done for each in pieces)) == (True, "", False)
    completed = server.openai.completions.create(prompt="Hello", **asked).choices[0].text
    assert client.generate("any", "Hello", raw=True, options=GREEDY).response == completed != text

    streamed = server.http.post("/api/chat", json={"messages": HELLO, "options": GREEDY})
    assert streamed.headers["content-type"] == "application/x-ndjson"  # it streams by default
    assert client.chat("any", keep_alive=0).done_reason == "load"  # a lone model stays


def test_formats(server):
    schema = {"type": "object", "properties": {"tree": {"enum": ["oak"]}}, "required": ["tree"]}
    schema["additionalProperties"] = False
    client = ollama.Client(server.url)
    assert json.loads(client.chat("any", HELLO, format=schema).message.content) == {"tree": "oak"}
    assert client.generate("any", "Hi", format="json", options=GREEDY).response.startswith("{")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"temperature": "hot"}}, "temperature"),
        ({"options": {"n": 2}}, "n"),
        ({"suffix": "end"}, "suffix"),
        ({"context": [1]}, "context"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"images": ["AAAA"]}, "prompt"),
        ({"prompt": "oak " * 9000}, "prompt"),
    ],
)
def test_refusals_are_in_its_form(server, fields, named):
    reply = server.http.post("/api/generate", json={"prompt": "Hi"} | fields)
    assert reply.status_code == 400 and reply.json()["error"].startswith(named)


def test_descriptions_and_no_downloads(server):
    client = ollama.Client(server.url)
    assert server.http.head("/").status_code == 200  # or Ollama's command goes no further
    (listed,), (running,) = client.list().models, client.ps().models
    assert listed.model == running.model == "grove/tiny:latest"
    assert (listed.details.family, running.context_length) == ("llama", 8192)
    assert running.size > 0 == running.size_vram
    shown = client.show(listed.model)
    assert shown.capabilities == ["completion", "tools"] and "[assistant" in shown.template
    assert shown.modelinfo["llama.context_length"] == 8192
    with pytest.raises(ollama.ResponseError, match="no such route"):
        client.delete("any")
    assert [each.status for each in client.pull("any", stream=True)] == ["success"]


@pytest.mark.long
@pytest.mark.parametrize("streams", [False, True])
def test_thinking_and_tools(thinker, streams):  # noqa: F811
    client = ollama.Client(thinker.url)
    options = thinker.wanting(*THOUGHT, *CALL, END) | {"temperature": 0}
    reply = client.chat("any", HELLO, tools=TOOLS, think=True, options=options, stream=streams)
    messages = [each.message for each in (reply if streams else [reply])]
    assert "".join(each.thinking or "" for each in messages).strip() == "Well so"
    assert not any(each.content for each in messages)
    (said,) = [each for each in messages if each.tool_calls]
    (call,) = said.tool_calls
    assert (call.function.name, call.function.arguments) == ("plant", {"kind": "oak"})

    turns = [*HELLO, said, {"role": "tool", "tool_name": "plant", "content": "Planted."}]
    options = thinker.wanting(" Done", END) | {"temperature": 0}
    reply = client.chat("any", turns, tools=TOOLS, think=False, options=options)
    assert (reply.message.content.strip(), reply.message.thinking) == ("Done", None)


@pytest.mark.long
def test_images(tmp_path):
    kind, options = FAMILIES["llava"]
    with Server(kind(tmp_path, **options).folder) as server:
        client, picture = ollama.Client(server.url), file_of(noise(40, 30))
        url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        parts = [{"type": "image_url", "image_url": url}, {"type": "text", "text": "What?"}]
        messages = [{"role": "user", "content": parts}]
        expected = server.post("/v1/chat/completions", messages=messages, **GREEDY)
        reply = client.generate("any", "What?", images=[picture], options=GREEDY)
        assert reply.response == expected["choices"][0]["message"]["content"]
        assert reply.prompt_eval_count == expected["usage"]["prompt_tokens"]
        assert "vision" in client.show("any").capabilities


@pytest.mark.long
def test_embeddings_behind_a_key():
    with Server("sentence-transformers/all-MiniLM-L6-v2", "--api-key", "acorn") as server:
        with pytest.raises(ollama.ResponseError, match="Unauthorized"):
            ollama.Client(server.url).list()
        client = ollama.Client(server.url, headers={"Authorization": "Bearer acorn"})
        texts = ["Oaks grow.", "Owls hunt at night. " * 100]
        create = server.openai.with_options(api_key="acorn").embeddings.create
        expected = create(model="any", input=texts, extra_body={"truncate": True})
        vectors = [each.embedding for each in expected.data]
        reply = client.embed("any", texts)
        assert np.allclose(reply.embeddings, vectors, atol=1e-5)
        assert reply.prompt_eval_count == expected.usage.prompt_tokens
        assert np.allclose(client.embeddings("any", texts[0]).embedding, vectors[0], atol=1e-5)
        (short,) = client.embed("any", texts[0], dimensions=8).embeddings
        assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
        with pytest.raises(ollama.ResponseError, match=r"input: item 1.*truncate left true"):
            client.embed("any", texts, truncate=False)
        with pytest.raises(ollama.ResponseError, match=r"prompt: .* cut by /api/embed"):
            client.embeddings("any", texts[1])
        assert client.show("any").capabilities == ["embedding"]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("0", 0), (7, 7), ("-1m", math.inf)],
)
def test_durations(given, seconds):
    assert convert({"keep_alive": given}, ResidingBody).idle_s() == seconds
    with pytest.raises(RequestError, match="keep_alive"):
        ResidingBody(keep_alive=f"{given}x").idle_s()
