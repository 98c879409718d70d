"""The native routes, called as SGLang's clients call them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.replies import CHAT, COMPLETIONS, PROMPTS, joined
from tests.server.running import events_of, read_chunks

NUM_LONG = 4000


def long_request(path, **fields):
    if path == "/generate":
        params = {"max_new_tokens": NUM_LONG, "ignore_eos": True, "n": fields.pop("n", 1)}
        return {"text": "Oak", "sampling_params": params, **fields}
    return PROMPTS[path] | {"max_tokens": NUM_LONG, "ignore_eos": True, **fields}


@pytest.mark.parametrize("path", ["/health", "/ping", "/ready", "/health_generate"])
def test_health(server, path):
    response = server.http.get(path)
    assert (response.status_code, response.content) == (200, b"")


def test_info_under_all_its_names(server, model):
    for path in "/get_model_info", "/model_info":
        info = server.http.get(path).json()
        assert (info["model_path"], info["tokenizer_path"]) == (str(model), str(model))
    for path in "/get_server_info", "/server_info", "/get_server_args":
        info = server.http.get(path).json()
        assert (info["status"], info["port"], info["dtype"]) == ("ready", server.port, "float32")


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_generate_with_every_key_that_the_frontend_sends(server, method):
    params = {"max_new_tokens": 3, "min_new_tokens": 0, "n": 1, "ignore_eos": False}
    params |= {"stop": [], "stop_token_ids": [], "stop_regex": [], "regex": None}
    params |= {"temperature": 0.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "json_schema": None}
    params |= {"skip_special_tokens": True, "spaces_between_special_tokens": True}
    body = {"text": "Oak", "sampling_params": params, "lora_path": None, "unheard_of": 1}
    response = server.http.request(method, "/generate", json=body)
    assert "\n" not in response.text
    assert response.json()["meta_info"]["finish_reason"] == {"type": "length", "length": 3}


def test_flush_empties_the_cache(server):
    server.post("/generate", input_ids=list(range(200)), sampling_params={"max_new_tokens": 1})
    assert server.wait_for(num_running=0)["cached_tokens"] > 0
    response = server.http.post("/flush_cache", headers={"Content-Type": "application/json"})
    assert response.status_code == 200 and response.headers["content-type"].startswith("text/plain")
    assert server.load()["cached_tokens"] == 0


def test_a_busy_flush_fails_or_waits(server):
    with ThreadPoolExecutor(1) as pool:
        with server.send("/generate", **long_request("/generate")):
            server.wait_for(num_running=1)
            waiting = pool.submit(server.http.post, "/flush_cache?timeout=60.0")
            assert server.http.get("/flush_cache?timeout=0.1").status_code == 400
            assert not waiting.done()
        assert waiting.result().status_code == 200
    for timeout in "soon", "nan", "-1", "1e9":
        response = server.http.get("/flush_cache", params={"timeout": timeout})
        assert response.json()["error"]["message"].startswith("timeout: ")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/generate", CHAT, COMPLETIONS])
def test_a_client_that_leaves_stops_its_work(server, path, stream):
    with server.send(path, **long_request(path, n=4, stream=stream)):
        server.wait_for(num_running=4)
        with server.send(path, **long_request(path, stream=stream)):
            before = server.wait_for(num_running=4, num_waiting=1)
        server.wait_for(num_running=4, num_waiting=0)
    after = server.wait_for(num_running=0)
    assert after["num_steps"] - before["num_steps"] < NUM_LONG / 10
    assert after["used_tokens"] == 0


def test_abort_by_prefix_and_then_all(server):
    with (
        server.send(CHAT, **long_request(CHAT, n=2, rid="oak-1", stream=True)) as oak,
        server.send("/generate", **long_request("/generate", rid="ash", stream=True)) as ash,
    ):
        server.wait_for(num_running=3)
        assert server.http.post("/abort_request", json={"rid": ""}).status_code == 400
        assert (
            server.http.post("/abort_request", json={"rid": "oak", "prefix": True}).status_code
            == 200
        )
        events = events_of("".join(read_chunks(oak)))
        assert [choice["finish"] for choice in joined(events)] == ["abort", "abort"]
        assert events[0]["id"] == "oak-1"
        server.wait_for(num_running=1)
        server.http.post("/abort_request", json={"abort_all": True})
        last = events_of("".join(read_chunks(ash)))[-1]
        assert last["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_full_server_is_still_healthy(server):
    with server.send("/generate", **long_request("/generate", n=4)):
        server.wait_for(num_running=4)
        assert server.http.get("/health_generate").status_code == 200
        server.wait_for(num_running=4)
