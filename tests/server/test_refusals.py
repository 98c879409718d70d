"""Bad input gets a 4xx that names the field. The `server` fixture then checks for harm."""

import json
import socket

import pytest

from sapwood.server.common.spellings import CONSTRAINT_FIELDS, SAMPLING_FIELDS
from sapwood.server.http.connection import MAX_HEAD_BYTES
from sapwood.server.http.json_pieces import MAX_DEPTH
from sapwood.server.openai.chat import ChatBody
from sapwood.server.openai.completions import CompletionBody
from tests.server.replies import CHAT, COMPLETIONS, PROMPTS
from tests.server.running import strict_json

MAX_BODY_BYTES = 64 << 20
VOCAB_SIZE = 49152
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
SHARED = [
    *[("temperature", -1), ("temperature", "1"), ("top_p", 0), ("top_k", -2), ("min_p", 2)],
    *[("n", 0), ("n", 10**9), ("n", True), ("seed", 2**63), ("seed", 1.5), ("stream", "yes")],
    *[("max_tokens", -3), ("min_tokens", 8192), ("min_tokens", -1), ("presence_penalty", 3)],
    *[("logit_bias", {str(VOCAB_SIZE): 1}), ("logit_bias", {"oak": 1}), ("logit_bias", [1])],
    *[("stop", [1]), ("stop_token_ids", [-1]), ("stop_regex", "(["), ("model", 3)],
    *[("stream_options", []), ("rid", 3), ("best_of", 2), ("suffix", "x"), ("lora_path", "a")],
    *[("regex", "([a-"), ("ebnf", "root ::= 'a'"), ("json_schema", "{"), ("guided_json", 3)],
    *[("response_format", {"type": "oak"}), ("session_params", 3)],
    *[("tools", [{"type": "function"}]), ("tool_choice", "required")],
    *[("priority", 1), ("session_id", "a"), ("return_routed_experts", True), ("input_ids", [5])],
    *[("image_data", "abcd"), ("structural_tag", "{}"), ("model", "grove/tiny:oak"), ("rid", "")],
]
OWN = {
    COMPLETIONS: [
        *[("prompt", None), ("prompt", []), ("prompt", [[]]), ("prompt", 3), ("prompt", [1.5])],
        *[("prompt", [5, VOCAB_SIZE]), ("prompt", [-3]), ("prompt", ["a", [5]])],
        *[("prompt", [[5], "a"]), ("logprobs", 900_000), ("logprobs", True), ("echo", 1)],
        ("top_logprobs", 2),
    ],
    CHAT: [
        *[("messages", None), ("messages", []), ("messages", ["a"]), ("messages", IMAGE)],
        *[("messages", [{"role": "oak", "content": "a"}]), ("top_logprobs", 1), ("logprobs", 1)],
        *[("max_completion_tokens", "a"), ("continue_final_message", True), ("echo", True)],
        *[("chat_template_kwargs", {"messages": []}), ("chat_template_kwargs", "a")],
    ],
}


def problem(response, status=400, code=None):
    """Checks the route's error shape, and returns the inner object."""
    assert response.status_code == status, response.text
    body = strict_json(response.text)
    error = body["error"]
    if response.url.path.startswith("/v1/"):
        assert body == {"object": "error", **error, "code": status, "error": error}
        assert error.keys() == {"message", "type", "param", "code"}
        assert error["code"] == (code or status)
    else:
        assert body == {"error": {"message": error["message"]}}
    assert len(error["message"]) < 400
    return error


@pytest.mark.parametrize(
    ("path", "name", "value"), [(path, *case) for path in OWN for case in SHARED + OWN[path]]
)
def test_a_bad_field_is_named_as_the_client_named_it(server, path, name, value):
    error = problem(server.http.post(path, json=PROMPTS[path] | {"stream": True, name: value}))
    assert error["param"].partition("[")[0].partition(".")[0] == name
    assert error["message"].startswith(name) and error["type"] == "BadRequestError"


def test_a_huge_count_of_logprobs(server):
    body = PROMPTS[CHAT] | {"logprobs": True, "top_logprobs": 900_000}
    assert problem(server.http.post(CHAT, json=body))["param"] == "top_logprobs"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({}, "text"),
        ({"input_ids": [5, VOCAB_SIZE]}, "input_ids"),
        ({"text": "a", "sampling_params": {"max_tokens": 1}}, "max_tokens"),
        ({"text": "a", "image_data": "abcd"}, "image_data"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": 9}, "logprob_start_len"),
    ],
)
def test_a_bad_native_field(server, body, name):
    assert name in problem(server.http.post("/generate", json=body))["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"input_ids": [5] * 9000}),
        (COMPLETIONS, {"prompt": " oak" * 8999}),
        (CHAT, {"messages": [{"role": "user", "content": " oak" * 8990}]}),
    ],
)
def test_a_long_prompt_is_refused_before_the_stream_with_both_lengths(server, path, body):
    response = server.http.post(path, json=body | {"stream": True})
    message = problem(response, code="context_length_exceeded")["message"]
    assert "9000" in message and "8192" in message


@pytest.mark.parametrize("path", ["/generate", "/abort_request", CHAT, COMPLETIONS])
def test_bodies_that_are_not_usable_json(server, path):
    def nested(depth):
        return b'{"a": %b}' % (b"[" * depth + b"]" * depth)

    bodies = [
        *[b"", b"{", b"[]", b"null", b'{"a": 1} x', b"\xff\xfe{\x00}\x00", b'{"a": "\xff"}'],
        *[b'{"a": NaN}', b'{"a": -Infinity}', b'{"a": 1e999}', b'{"a": %b}' % (b"9" * 5000)],
        *[b'{"a": "\\ud80"}', nested(MAX_DEPTH), nested(100_000)],
    ]
    for body in bodies:
        assert problem(server.http.post(path, content=body))["message"].startswith("body: "), body


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_no_value_of_any_field_is_a_server_error(server, path):
    values = [True, -1, 10**30, 1e308, "", "\0", [], [None], [[]], {}, {"a": None}]
    declared = {*ChatBody.__struct_encode_fields__, *CompletionBody.__struct_encode_fields__}
    lacking = {"modalities", "store", "input_ids", "session_id", *ChatBody.inert}
    for name in sorted({*declared, *lacking, *CONSTRAINT_FIELDS, *SAMPLING_FIELDS}):
        for value in values:
            # EOS comes at once, even where -1 lifts the limit.
            body = PROMPTS[path] | {"max_tokens": 0, "logit_bias": {"2": 100}, name: value}
            response = server.http.post(path, json=body)
            assert response.status_code == 200 or problem(response)


def test_a_declared_size_is_refused_before_the_body_is_sent(server):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_an_undeclared_size_is_counted(server):
    chunks = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert str(MAX_BODY_BYTES) in problem(server.http.post(CHAT, content=chunks), 413)["message"]


def test_large_headers(server):
    response = server.http.get("/health", headers={"Padding": "x" * MAX_HEAD_BYTES})
    assert problem(response, 431)["message"].startswith("headers: ")


def test_a_client_that_leaves_inside_its_body(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    server.assert_unharmed()
    assert "Traceback" not in server.output


def test_unknown_routes_and_methods(server):
    assert problem(server.http.get("/v1/oaks"), 404)["message"].startswith("GET /v1/oaks: ")
    problem(server.http.get("/generate/"), 404)
    response = server.http.get(CHAT)
    assert problem(response, 405)["message"].startswith(f"GET {CHAT}: ")
    assert response.headers["allow"] == "POST"


def test_other_origins_get_no_permission(server):
    headers = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    body = json.dumps(PROMPTS[CHAT] | {"max_tokens": 1})
    for method in "OPTIONS", "POST":
        response = server.http.request(method, CHAT, headers=headers, content=body)
        assert not any(name.startswith("access-control") for name in response.headers)
