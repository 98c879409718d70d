"""A full context, as each API's clients recognise it."""

import json
import re

import openai
import pytest

CONTEXT = 8192
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("text", [" oak" * 9000, " oak" * 20_000, " " * 10**6], ids=len)
def test_an_overflow_has_each_apis_code_and_words(server, text):
    for path, body in (CHAT, {"messages": said(text)}), (RESPONSES, {"input": text}):
        response = server.http.post(path, json=body)
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
        assert f"This model's maximum context length is {CONTEXT} tokens" in error["message"]
        assert "prompt is too long" in error["message"]  # LangChain never sees the code
    response = server.http.post(MESSAGES, json={"messages": said(text), "max_tokens": 1})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    counts = re.search(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"])
    assert int(counts[1]) > int(counts[2]) == CONTEXT


def test_a_stream_of_responses_fails_with_the_code(server):
    body = {"input": " oak" * 9000, "stream": True}
    last = json.loads(server.http.post(RESPONSES, json=body).text.rpartition("data: ")[2])
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="exceeds the context window"):
        list(server.openai.responses.create(**body))


@pytest.mark.long
@pytest.mark.parametrize(
    ("provider", "root"), [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")]
)
def test_litellm_knows_an_overflow(server, monkeypatch, provider, root):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(
            f"{provider}/m", said(" oak" * 9000), api_base=server.url + root, api_key="none"
        )


def test_a_limit_beyond_the_context_means_as_many_as_fit(server):
    asked = {"messages": said(" oak" * (CONTEXT - 14)), "max_tokens": 32_000, "ignore_eos": True}
    reply = server.post(CHAT, **asked)
    assert reply["usage"]["total_tokens"] == CONTEXT
    assert reply["choices"][0]["finish_reason"] == "length"
    assert server.post(MESSAGES, **asked)["stop_reason"] == "model_context_window_exceeded"
    assert server.post(MESSAGES, **asked | {"max_tokens": 1})["stop_reason"] == "max_tokens"
