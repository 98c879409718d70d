"""A server as an operator would run it: from a config file, with TLS, keys, limits and metrics."""

import asyncio
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from unittest.mock import MagicMock, Mock

import httpx
import openai
import pytest
from starlette.exceptions import HTTPException
from tokenizers import Tokenizer

from sapwood.protocol.messages import Event, Load
from sapwood.protocol.settings import ModelSettings, options
from sapwood.server.admin.metrics import Metrics
from sapwood.server.http.intake import LARGE_BYTES, MAX_FULL_BODIES, NUM_THREADS, Intake
from sapwood.server.native.generate import NativeBody
from tests.server.replies import CHAT, COMPLETIONS, PROMPTS
from tests.server.running import Server, environment, wait_until, worker_of

KEY, ADMIN_KEY = "acorn-1234", "heartwood-5678"
ORIGIN = "https://grove.example"
SHORT = {"text": "Oak", "sampling_params": {"max_new_tokens": 5, "ignore_eos": True}}
KEYLESS = {"/health", "/health_generate", "/ping", "/ready", "/metrics", "/", "/page/x"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    subprocess.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=grove "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
        shell=True,
        cwd=folder,
        check=True,
        capture_output=True,
    )
    return folder


@pytest.fixture(scope="module")
def tls(folder):
    return ssl.create_default_context(cafile=folder / "cert.pem")


@pytest.fixture(scope="module")
def operated(model, folder, tls):
    """Its own client holds the admin's key."""
    (folder / "config.yaml").write_text(f"""
        api-key: {KEY}
        admin-api-key: {ADMIN_KEY}
        ssl-certfile: {folder}/cert.pem
        ssl-keyfile: {folder}/key.pem
        allowed-origins: [{ORIGIN}]
        profile-dir: {folder}/traces
        enable-metrics: true
        max-body-mb: 1
        max-running-requests: 1
        max-queued-requests: 1
    """)
    with Server(model, "--config", folder / "config.yaml") as server:
        server.http.close()
        server.http = httpx.Client(
            base_url=server.url, timeout=120, trust_env=False, verify=tls, headers=bearer(ADMIN_KEY)
        )
        server.tls = tls
        yield server
        server.assert_unharmed()
    assert KEY not in server.output and ADMIN_KEY not in server.output


@pytest.fixture(scope="module")
def stranger(operated, tls):
    with httpx.Client(base_url=operated.url, timeout=120, trust_env=False, verify=tls) as client:
        yield client


def test_every_route_but_the_probes_needs_its_key(operated, stranger):
    managing = set()
    for pattern, methods in operated.http.get("/openapi.json").json()["paths"].items():
        path = re.sub(r"{\w+}", "x", pattern)
        for method, operation in methods.items():
            status = stranger.request(method, path).status_code
            assert status == (401 if path not in KEYLESS else 404 if "{" in pattern else 200), path
            assert ("security" in operation) == (path not in KEYLESS)
            if "management" in operation["tags"]:
                managing.add(path)
                status = stranger.request(method, path, headers=bearer(KEY)).status_code
                assert status == (400 if path == "/abort_request" else 403)
    assert managing >= {"/flush_cache", "/abort_request", "/start_profile", "/stop_profile"}
    assert managing >= {"/configure_logging", "/set_internal_state", "/pause_generation"}


def test_what_counts_as_a_key(operated, stranger):
    for headers in bearer(KEY), bearer(ADMIN_KEY), {"x-api-key": KEY}:
        assert stranger.get("/v1/models", headers=headers).status_code == 200
    wrong = [bearer(KEY[:-1]), bearer(KEY + "4"), {"Authorization": KEY}, {"x-api-key": b"\xff"}]
    for headers in *wrong, {"Host": "x/health?"}:
        assert stranger.get("/v1/models", headers=headers).json() == {"error": "Unauthorized"}
    for path in "/nowhere", "/health/", "/healthy", "/health%2F..%2Fdocs", f"/docs?key={KEY}":
        assert stranger.get(path).status_code == 401
    assert stranger.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_the_sdk_over_tls(operated, tls):
    def models(key):
        http = httpx.Client(verify=tls, trust_env=False)
        with openai.OpenAI(base_url=f"{operated.url}/v1", api_key=key, http_client=http) as client:
            return client.models.list().data

    assert len(models(KEY)) == 1
    with pytest.raises(openai.AuthenticationError):
        models("wrong")
    assert operated.http.get("/health", headers={"x": "a" * 70_000}).status_code == 431


def test_a_setting_is_withheld_until_someone_decides_that_it_is_no_secret(operated):
    response = operated.http.get("/server_info")
    assert {option.name for option in options()} - response.json().keys() == {
        *("api_key", "admin_api_key", "ssl_certfile", "ssl_keyfile", "allowed_origins"),
        "otlp_traces_endpoint",
        *("allowed_media_domains", "allowed_local_media_path"),
        *("download_dir", "file_storage_path", "profile_dir"),
        *("lora_paths", "load_dirs", "dist_init_addr", "cache_dir", "cache_url", "mmproj"),
    }
    assert KEY not in response.text and ADMIN_KEY not in response.text


def test_cors_is_for_named_origins_only(operated, stranger, server):
    def preflight(client, origin):
        asked = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        return client.options(CHAT, headers={"Origin": origin, **asked}).headers

    assert preflight(stranger, ORIGIN)["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-credentials" not in preflight(stranger, ORIGIN)
    assert "access-control-allow-origin" not in preflight(stranger, "https://other.example")
    assert "access-control-allow-origin" not in preflight(server.http, ORIGIN)
    page = {"Origin": ORIGIN, "Sec-Fetch-Site": "cross-site"}
    assert operated.http.post("/flush_cache?timeout=60", headers=page).status_code == 200
    assert server.http.post("/flush_cache", headers=page).status_code == 403


def test_another_sites_page_reaches_no_route_that_works_or_holds_data(server):
    page = {"Origin": ORIGIN, "Sec-Fetch-Site": "cross-site", "Content-Type": "text/plain"}
    reached = {
        (method, pattern)
        for pattern, methods in server.http.get("/openapi.json").json()["paths"].items()
        for method in methods
        if server.http.request(method, re.sub(r"{\w+}", "x", pattern), headers=page).status_code
        != 403
    }
    assert {method for method, _ in reached} == {"get", "head"}
    assert {pattern for _, pattern in reached} == {
        *("/", "/page/{name}", "/docs", "/openapi.json", "/health", "/ping", "/ready"),
        *("/v1/models", "/v1/models/{model_id}", "/model_info", "/get_model_info"),
        *("/server_info", "/get_server_info", "/get_server_args"),
        *("/api/tags", "/api/ps", "/api/version"),
    }


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://other.example", "127.0.0.1:80", 403),
        ("null", "127.0.0.1:80", 403),
        ("http://other.example:80", "other.example:80", 403),
        ("http://localhost:80", "localhost:80", 200),
        ("http://[::1]:80", "[::1]:80", 200),
    ],
)
def test_over_plain_http_a_page_is_known_by_its_origin(server, origin, host, status):
    headers = {"Origin": origin, "Host": host}
    assert server.http.post("/flush_cache?timeout=60", headers=headers).status_code == status


def test_a_full_queue_refuses_at_once_and_is_healthy(operated, stranger, tls):
    long = {"prompt": "Oak", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with ExitStack() as stack:
        worker = worker_of(operated)
        os.kill(worker, signal.SIGSTOP)  # so that nothing ends, and no refusal can wait for it
        try:
            for _ in range(2):
                stack.enter_context(operated.send(COMPLETIONS, **long))
            wait_until(lambda: operated.http.post(CHAT, json={}).status_code == 429)
            vertex = {"instances": [{"text": "Oak"}]}
            for path, body in ("/generate", SHORT), (CHAT, {}), ("/vertex_generate", vertex):
                response = operated.http.post(path, json=body)
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert stranger.get("/health").status_code == 200
        finally:
            os.kill(worker, signal.SIGCONT)
        assert stranger.get("/health_generate").status_code == 200
        metrics = operated.metrics()
        assert (metrics["num_running_reqs"], metrics["num_queue_reqs"]) == (1, 1)
        assert metrics["token_usage"] == metrics["num_used_tokens"] / 8192 > 0

        change = {"server_args": {"max_queued_requests": 2}}
        assert operated.post("/set_internal_state", **change)["updated"]
        stack.enter_context(operated.send(COMPLETIONS, **long))
        operated.wait_for(num_running=1, num_waiting=2)
    operated.wait_for(num_running=0)


@pytest.mark.parametrize(
    "given",
    [
        None,
        {"api_key": "a"},
        {"max_queued_requests": -1},
        {"speculative_accept_threshold_acc": 0.5},
    ],
)
def test_other_state_cannot_be_set(operated, given):
    response = operated.http.post("/set_internal_state", json={"server_args": given})
    assert response.json()["error"]["message"].startswith("server_args")


def test_a_paused_server_is_healthy(operated, stranger):
    assert operated.http.post("/pause_generation", json={}).is_success
    try:
        assert stranger.get("/health").is_success and stranger.get("/health_generate").is_success
    finally:
        assert operated.http.post("/continue_generation", json={}).is_success


def test_a_body_is_judged_by_its_announced_length(operated, tls):
    head = f"POST /generate HTTP/1.1\r\nx-api-key: {KEY}\r\nContent-Length: {2**20 + 1}\r\n\r\n"
    bare = socket.create_connection(("127.0.0.1", operated.port), timeout=60)
    with tls.wrap_socket(bare, server_hostname="127.0.0.1") as connection:
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_slow_requests_leave_memory_and_threads_to_others():
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(NUM_THREADS))
        intake, release = Intake(max_body_mb=1), threading.Event()

        async def request(num_bytes, work, body):
            intake.hold(num_bytes)
            return await intake.run(work, slow=NativeBody.read(body).slow)

        def start(num_bytes, work=lambda: "done", **body):
            return asyncio.create_task(request(num_bytes, work, body))

        num_large = MAX_FULL_BODIES * 2**20 // (LARGE_BYTES + 1)
        large = [start(LARGE_BYTES + 1, release.wait) for _ in range(num_large)]
        for body in {"image_data": ["a"]}, {"sampling_params": {"regex": "a"}}:
            large += [start(100, release.wait, **body) for _ in range(NUM_THREADS)]
        try:
            assert (
                await asyncio.wait_for(start(LARGE_BYTES, image_data=None, regex=""), 60) == "done"
            )
            with pytest.raises(HTTPException, match=r"^429"):
                await start(2**20)
        finally:
            release.set()
        await asyncio.gather(*large)
        assert await start(2**20) == "done"

    asyncio.run(main())


def test_a_tenant_that_floods_the_intake_leaves_turns_and_memory_to_another():
    async def main():
        intake, order = Intake(max_body_mb=1, num_tenants=2), []

        async def request(tenant):
            intake.hold(LARGE_BYTES + 1, tenant)
            await intake.run(order.append, tenant, tenant=tenant)

        flood = [request("ash") for _ in range(MAX_FULL_BODIES * 2**20 // LARGE_BYTES)]
        *_, last, other = await asyncio.gather(*flood, request("oak"), return_exceptions=True)
        assert (last.status_code, other) == (429, None)
        assert order.index("oak") <= 2 * os.cpu_count() + 4

    asyncio.run(main())


def test_a_client_that_never_reads_holds_up_nobody(server):
    params = {"max_new_tokens": 150, "ignore_eos": True}
    # Each event repeats all before it, so this is far more than the sockets can hold.
    body = {"sampling_params": params, "return_logprob": True, "top_logprobs_num": 500}
    with server.send("/generate", text="Oak", stream=True, **body) as connection:
        connection.recv(1, socket.MSG_PEEK)
        server.assert_unharmed()  # which also waits until the worker has finished the stream


def test_metrics_count_what_replies_report(operated):
    before = operated.metrics()
    body = SHORT | {"text": "Oak " * 100}
    replies = [operated.post("/generate", **body)["meta_info"] for _ in range(2)]
    operated.post("/generate", **body, log_metrics=False)
    operated.http.get("/health_generate")
    after = operated.metrics()
    grown = {name: after[name] - before[name] for name in after}
    for name in "prompt_tokens", "cached_tokens":
        assert grown[f"{name}_total"] == sum(reply[name] for reply in replies) > 0
    assert (grown["generation_tokens_total"], grown["num_requests_total"]) == (10, 2)
    assert grown["inter_token_latency_seconds_count"] == 8
    for name in "time_to_first_token", "time_per_output_token", "e2e_request_latency":
        assert grown[f"{name}_seconds_count"] == 2
    first_s = grown["time_to_first_token_seconds_sum"]
    whole_s = first_s + grown["inter_token_latency_seconds_sum"]
    assert 0 < first_s < whole_s <= grown["e2e_request_latency_seconds_sum"]
    assert 0 < after["cache_hit_rate"] < 1 and after["max_total_num_tokens"] == 8192
    assert re.search(
        r'sglang:func_latency_seconds_count{.*name="/generate"', operated.http.get("/metrics").text
    )


def test_metrics_count_a_draft_only_up_to_its_stop_string(operated, model):
    (oak,) = Tokenizer.from_file(f"{model}/tokenizer.json").encode(" oak", None, False, False).ids
    params = {"temperature": 0, "logit_bias": {oak: 100}, "stop": [" oak" * 3]}
    before = operated.metrics()
    reply = operated.post("/generate", text=" oak" * 40, sampling_params=params)["meta_info"]
    assert reply["spec_verify_ct"] < reply["completion_tokens"] == 3
    assert operated.metrics()["generation_tokens_total"] - before["generation_tokens_total"] == 3


def test_the_tokens_of_one_step_share_its_wait(monkeypatch):
    metrics, event = Metrics(Mock(settings=ModelSettings("m"))), Event(0, [7], 0)
    monkeypatch.setattr("sapwood.server.admin.metrics.time", Mock(perf_counter=count().__next__))
    metrics.began(0, MagicMock(), 0, 0)
    metrics.stepped([[event]])
    metrics._histograms["inter_token_latency"] = waits = Mock()
    metrics.stepped([[event] * 4])
    waits.add.assert_called_once_with(1 / 4, 4)


def test_the_pages_of_windows_do_not_take_used_tokens_past_all_there_are():
    model = Mock(settings=ModelSettings("m"), line={})
    model.core.supervisor.replicas = [Mock(failure=None, info=Mock(max_total_tokens=1000))]
    metrics = Metrics(model)
    metrics._load = Load(1, 0, used_tokens=3000, cached_tokens=2000, free_tokens=1000, num_steps=1)
    gauges = metrics._gauges()
    assert (gauges["num_used_tokens"][1], gauges["token_usage"][1]) == (500, 0.5)


def test_prompts_are_logged_only_when_asked_for(operated):
    def logged(**logging):
        assert operated.http.post("/configure_logging", json=logging).is_success
        start = len(operated.output)
        text = "first\nFORGED " + "oak " * 100 + "middle " + "oak " * 100 + "last"
        operated.post("/generate", **SHORT | {"text": text, "rid": "a\nFORGED"})
        assert "\nFORGED" not in operated.output
        words = ["Request", "Finished", "first", "last", "middle"]
        return [word for word in words if word in operated.output[start:]]

    assert logged() == []
    assert logged(log_requests=True) == ["Request", "Finished"]
    assert logged(log_requests_level=1) == ["Request", "Finished", "first", "last"]
    assert "middle" in logged(log_requests_level=2)
    assert logged(log_requests=False) == []
    dump = operated.http.post("/configure_logging", json={"dump_requests_folder": "dumps"})
    assert dump.status_code == 400


def test_traces_stay_in_the_operators_folder(operated, folder, server):
    for output_dir in "..", str(folder / "other"), "a\0":
        response = operated.http.post("/start_profile", json={"output_dir": output_dir})
        assert response.json()["error"]["message"].startswith("output_dir: ")
    assert server.http.post("/start_profile", json={"output_dir": "a"}).status_code == 400

    assert operated.http.get("/start_profile").is_success
    assert operated.http.get("/start_profile").status_code == 400
    operated.post("/generate", **SHORT)
    summary = operated.http.get("/stop_profile").text
    (trace,) = (folder / "traces").iterdir()
    assert " ms " in summary and trace.name in summary
    assert json.loads(trace.read_text())["traceEvents"]

    body = {"output_dir": "a", "num_steps": 2}
    assert operated.http.post("/start_profile", json=body).is_success
    operated.post("/generate", **SHORT)
    wait_until(lambda: "The profile has ended" in operated.output)
    assert len([*(folder / "traces" / "a").iterdir()]) == 1
    assert operated.http.get("/stop_profile").status_code == 400


def test_the_command_that_flushes(operated, folder):
    def flush(*flags):
        command = [sys.executable, "-m", "sapwood.srt.flush_cache", "--url", operated.url, *flags]
        trusting = environment() | {"SSL_CERT_FILE": str(folder / "cert.pem")}
        return subprocess.run(command, capture_output=True, text=True, env=trusting)

    operated.post("/generate", **SHORT | {"text": "Oak " * 100})
    refused = flush()
    assert refused.returncode == 1 and "401" in refused.stderr
    assert operated.load()["cached_tokens"] > 0
    assert flush("--api-key", ADMIN_KEY, "--timeout", "60").returncode == 0
    assert operated.load()["cached_tokens"] == 0


def test_the_routes_of_hosting_services(server):
    chat = PROMPTS[CHAT] | {"temperature": 0, "max_tokens": 3}
    assert server.post("/invocations", **chat)["choices"] == server.post(CHAT, **chat)["choices"]

    parameters = {"sampling_params": {"max_new_tokens": 3, "temperature": 0}}
    instances = [{"text": "Oak"}, {"text": "Ash"}]
    reply = server.post("/vertex_generate", instances=instances, parameters=parameters)
    expected = server.post("/generate", text=["Oak", "Ash"], **parameters)
    assert [each["text"] for each in reply["predictions"]] == [each["text"] for each in expected]
    for instances in [], ["Oak"], [{}], [{"text": "Oak"}, {"input_ids": [5]}]:
        response = server.http.post("/vertex_generate", json={"instances": instances})
        assert response.status_code == 400
    assert server.http.post("/concate_and_append_request", json={"src_rids": []}).is_success
