"""Starting, stopping, and losing the worker. These tests find processes through Linux's /proc."""

import multiprocessing
import os
import signal
import socket
from pathlib import Path

import httpx
import pytest

from sapwood.protocol.errors import StartupError
from sapwood.srt.entrypoints import http_server
from sapwood.srt.server import launch_server
from sapwood.srt.server_args import ServerArgs
from tests.server.replies import CHAT, COMPLETIONS, PROMPTS, joined
from tests.server.running import (
    Server,
    children_of,
    events_of,
    free_port,
    read_chunks,
    status_of,
    wait_until,
    worker_of,
)

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")
LONG = {"prompt": "Oak", "max_tokens": 8000, "ignore_eos": True}


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_the_start_is_announced_and_torch_stays_in_the_worker(server):
    for fact in "grove/tiny", "cpu", " attention, ", "8,192 tokens", "kept in /", f":{server.port}":
        assert fact in server.output.partition(" after ")[0]
    assert "libtorch" in Path(f"/proc/{worker_of(server)}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_ctrl_c_ends_streams_and_leaves_nothing(model):
    flags = ["--incremental-streaming-output", "--sampling-defaults", "openai"]
    with Server(model, *flags, "--log-level-http", "warning") as server:
        params = {"max_new_tokens": 9, "ignore_eos": True}
        events = server.stream("/generate", text="Oak", sampling_params=params)
        assert sum(len(event["output_ids"]) for event in events) == 9
        chat = PROMPTS[CHAT] | {"seed": 1, "max_tokens": 8}
        stated = server.post(CHAT, **chat, temperature=1, top_k=-1)
        assert server.post(CHAT, **chat)["choices"] == stated["choices"]

        worker = worker_of(server)
        with server.send(COMPLETIONS, **LONG, stream=True) as connection:
            connection.recv(1, socket.MSG_PEEK)
            os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
            (choice,) = joined(events_of("".join(read_chunks(connection))))
        assert choice["finish"] == "abort"
        assert server.process.wait(30) == 0
        assert status_of(worker) is None
        assert server.output.splitlines()[-1].startswith("Ready at")


def test_sigterm_drains_a_server_without_a_tokenizer(model):
    flags = ["--skip-tokenizer-init", "--skip-server-warmup", "--enable-metrics"]
    with Server(model, *flags, command=["-m", "sapwood", "serve"]) as server:
        assert server.load()["num_steps"] == 0
        params = {"max_new_tokens": 1}
        assert "text" not in server.post("/generate", input_ids=[5], sampling_params=params)
        for path in CHAT, COMPLETIONS:
            assert "--skip-tokenizer-init" in server.http.post(path, json=PROMPTS[path]).text
        worker = worker_of(server)
        params = {"max_new_tokens": 300, "ignore_eos": True}
        body = {"input_ids": [5], "sampling_params": params, "stream": True}
        os.kill(worker, signal.SIGSTOP)  # so that the request is sure to be running
        with server.send("/generate", **body) as connection:
            wait_until(lambda: 'replica="0"} 2.0' in server.http.get("/metrics").text)
            server.process.terminate()
            wait_until(lambda: is_closed(server.port))
            os.kill(worker, signal.SIGCONT)
            last = events_of("".join(read_chunks(connection)))[-1]
        assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 300}
        assert server.process.wait(30) == 0
        assert status_of(worker) is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_model_loads(model, number):
    server = Server(model, "--port", port := free_port(), "--log-level-http", "error")
    server.port, server.http = (
        port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False),
    )
    try:
        worker = wait_until(lambda: worker_of(server))
        wait_until(lambda: "libtorch" in Path(f"/proc/{worker}/maps").read_text())
        wait_until(lambda: "Loading" in server.output)
        with server.http, server.send(COMPLETIONS, **LONG) as early:
            assert server.http.get("/health").status_code == 503
            server.process.send_signal(number)
            reply = b"".join(iter(lambda: early.recv(4096), b""))
        assert reply.startswith(b"HTTP/1.1 503") and b"stopped before it was ready" in reply
        assert server.process.wait(30) == 0
        assert (server.output.partition(" ")[2], status_of(worker)) == (
            f"INFO Loading {model}\n",
            None,
        )
    finally:
        server.stop()


def test_a_lost_worker_is_replaced_until_that_keeps_failing(model, tmp_path):
    def lose_worker(number):
        with (
            server.send(COMPLETIONS, **LONG, stream=True) as streaming,
            server.send(COMPLETIONS, **LONG) as waiting,
        ):
            server.wait_for(num_running=2)
            streaming.recv(1, socket.MSG_PEEK)
            server.post("/pause_generation", mode="in_place")
            os.kill(worker := worker_of(server), number)
            error = events_of("".join(read_chunks(streaming)))[-1]["error"]
            assert error["code"] == 503 and waiting.recv(4096).startswith(b"HTTP/1.1 503")
        wait_until(lambda: status_of(worker) is None)
        return error["message"]

    link = tmp_path / "model"
    link.symlink_to(model)
    greedy = {"text": "Oak", "sampling_params": {"temperature": 0, "regex": "[a-z]{9}"}}
    with Server(link, "--watchdog-timeout", 6, "--enable-metrics") as server:
        answer = server.post("/generate", **greedy)["output_ids"]
        assert "--watchdog-timeout" in lose_worker(signal.SIGSTOP)
        for path in "/health", "/ping", "/ready", "/health_generate", "/flush_cache":
            response = server.http.get(path)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert server.http.post(COMPLETIONS, json=LONG | {"stream": True}).status_code == 503
        assert server.metrics()["num_aborted_requests_total"] == 2

        wait_until(lambda: server.http.get("/health").status_code == 200, timeout_s=180)
        with server.send(COMPLETIONS, **LONG):
            assert server.wait_for(num_running=0, num_waiting=1)["num_steps"] == 0  # still paused
        server.post("/continue_generation")
        assert server.post("/generate", **greedy)["output_ids"] == answer
        assert server.metrics()["worker_restarts_total"] == 1

        link.unlink()
        assert "SIGKILL" in lose_worker(signal.SIGKILL)
        assert server.process.wait(180) == 1
        assert server.output.splitlines()[-1].startswith("sapwood: gave up after 4 failures")


def test_killing_the_server_leaves_no_process_even_if_the_worker_is_stuck(model):
    with Server(model) as server:
        server.post("/generate", text="Oak", sampling_params={"regex": "a+", "max_new_tokens": 1})
        worker, children = worker_of(server), children_of(server)
        assert len(children) == 2  # the other vets grammars
        os.kill(worker, signal.SIGSTOP)
        wait_until(lambda: status_of(worker)[0] == "T")
        server.process.kill()
        try:
            wait_until(lambda: not any(map(status_of, children)), timeout_s=20)
        finally:
            for pid in filter(status_of, children):
                os.kill(pid, signal.SIGKILL)


def test_launch_server_tells_its_pipe_why_it_failed():
    assert http_server.launch_server is launch_server
    reader, writer = multiprocessing.Pipe(duplex=False)
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.raises(StartupError):
        launch_server(ServerArgs(model_path="unread", port=holder.getsockname()[1]), writer)
    assert "cannot listen" in reader.recv()
