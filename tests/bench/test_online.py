"""The load generator, against a scripted server."""

import asyncio
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from sapwood.bench.cues import follow
from sapwood.bench.http import _Response
from sapwood.bench.online import arrival_offsets_s
from sapwood.bench.stream import Stream
from sapwood.bench.workloads import Cue
from sapwood.cli.main import main

OK = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def event(**fields):
    data = f"data: {json.dumps(fields, ensure_ascii=False)}\r\n\r\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def token(text="森", reason=None, index=0):
    return event(
        id="cmpl-" + "0" * 32,
        object="text_completion",
        created=1_700_000_000,
        model="oak",
        choices=[{"index": index, "text": text, "logprobs": None, "finish_reason": reason}],
    )


def usage(count):
    return event(choices=[], usage={"completion_tokens": count})


def good_reply(body):
    count, choices = body["max_tokens"], range(body["n"])
    tokens = b"".join(token(index=index) for index in choices) * count
    reasons = b"".join(token("", "length", index) for index in choices)
    return [OK, tokens, reasons, usage(count * len(choices)), b"e\r\ndata: [DONE]\n\n\r\n", END]


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        models = json.dumps({"data": [{"id": "oak", "max_model_len": 3000}]}).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((time.perf_counter(), self.path, self.headers, body))
        with suppress(ConnectionError):
            for part in self.server.script(body):  # bytes to send, or seconds to wait
                if isinstance(part, bytes):
                    self.wfile.write(part)
                else:
                    time.sleep(part)


class Server(ThreadingHTTPServer):
    request_queue_size = 512


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests = good_reply, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(server, tmp_path):
    def bench(flags, status=0, path=""):
        file = tmp_path / "report.json"
        command = ["bench", "--url", server.url + path, "--json", str(file), *flags.split()]
        assert main(command) == status
        return json.loads(file.read_text())["results"]

    return bench


@pytest.mark.parametrize(("path", "route"), [("", "/v1"), ("/v1/", "/v1"), ("/a/v1", "/a/v1")])
def test_what_is_sent(server, bench, path, route):
    flags = "--num-requests 3 --input-len 40 --output-len 5 --vocab-size 30 --api-key acorn"
    (result,) = bench(flags, path=path)

    assert (result["input_tokens"], result["output_tokens"], result["num_failed"]) == (120, 15, 0)
    assert len(server.requests) == 3
    for _, target, headers, body in server.requests:
        assert (target, headers["Authorization"]) == (f"{route}/completions", "Bearer acorn")
        assert (body["model"], body["max_tokens"], len(body["prompt"])) == ("oak", 5, 40)
        assert body["stream"] and body["ignore_eos"] and max(body["prompt"]) < 30


def test_named_workloads_run_unless_too_long(server, bench, capsys):
    prefill, n16 = bench("--workloads prefill,n16")
    assert "4,097" in prefill["skipped"]
    assert "prefill   skipped" in capsys.readouterr().out
    assert (n16["num_requests"], n16["output_tokens"]) == (16, 65536)
    bench("--workloads prefill", status=1)


def test_no_prompt_is_sent_twice_and_a_named_model_is_used(server, bench):
    for _ in range(2):
        bench("elm --workloads 1x30+1,1x30+1")
    assert len({tuple(body["prompt"]) for *_, body in server.requests}) == 4
    assert {body["model"] for *_, body in server.requests} == {"elm"}


def test_latencies_and_concurrency(server, bench):
    last = token("two tokens", "length")
    server.script = lambda _: [OK, 0.3, token(), 0.1, last, usage(3), END]
    (result,) = bench("--workloads 4x8+3 --concurrency 2")

    arrivals = [arrival for arrival, *_ in server.requests]
    assert arrivals[1] - arrivals[0] < 0.4 <= arrivals[2] - arrivals[0]
    # Waiting for a free slot is not the server's delay.
    assert 0.3 <= result["first_token"]["median_s"] <= result["first_token"]["p99_s"] < 0.7
    assert 0.05 < result["between_tokens"]["median_s"] < 0.3
    assert result["per_token"]["median_s"] == result["between_tokens"]["median_s"] / 2
    assert result["output_tokens_per_s"] == 12 / result["seconds"]


def test_whole_replies_and_their_hits(server, bench):
    counts = {"completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 30}}
    reply = json.dumps({"choices": [{"text": "a", "finish_reason": "length"}], "usage": counts})
    server.script = lambda _: [b"HTTP/1.0 200 OK\r\n\r\n", reply.encode()]
    (result,) = bench("--workloads 3x40+5 --no-stream")
    assert not any("stream" in body for *_, body in server.requests)
    assert (result["cached_tokens"], result["output_tokens"]) == (90, 15)
    assert result["whole_reply"] == result["first_token"] and result["between_tokens"] is None


def test_a_turn_is_sent_only_after_the_reply_that_it_follows():
    order = []

    async def send(index, _):
        order.append(index)
        await asyncio.sleep(0.01)
        order.append(f"end {index}")

    asyncio.run(follow([Cue(), Cue(0, after=0), Cue(), Cue(0, after=1)], send))
    assert order == [0, 2, "end 0", "end 2", 1, "end 1", 3, "end 3"]


def test_a_rate_gives_poisson_arrivals(server, bench):
    gaps = np.diff(arrival_offsets_s(20_000, 50))
    assert [gaps.mean(), gaps.std()] == pytest.approx([0.02, 0.02], rel=0.03)
    (result,) = bench("--workloads 10x8+2 --rate 20")
    assert result["seconds"] >= arrival_offsets_s(10, 20)[-1] - 0.002  # timers count milliseconds
    assert result["first_token"]["median_s"] < result["seconds"] / 4


def test_without_usage_events_are_counted_and_the_report_says_so(server, bench, capsys):
    server.script = lambda _: [OK, token(), token(), token("", "length"), END]
    (result,) = bench("--workloads 2x8+2")
    assert (result["output_tokens"], result["num_without_usage"]) == (4, 2)
    assert "2 had no usage" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ([b"HTTP/1.1 429 No\r\nContent-Length: 9\r\n\r\ntoo\n busy"], "HTTP 429: too busy"),
        ([], "without a reply"),
        ([b"hello"], "not valid HTTP"),
        ([OK, token()], "ended before"),
        ([OK, token(), event(error={"message": "out of memory"}), END], "out of memory"),
        ([OK, event(choices=7), END], "not a completion"),
        ([OK, token("", "stop"), END], "ignore_eos"),
        ([OK, token("", "abort"), END], "'abort'"),
        ([OK, token("", "length"), usage(1), END], "completion_tokens differs"),
        ([OK, token(), 3.0], "not finished within 1 s"),
    ],
)
def test_failures_are_counted_and_shown(server, bench, capsys, reply, reason):
    server.script = lambda body: reply if len(server.requests) == 2 else good_reply(body)
    (result,) = bench("--workloads 3x8+4 --concurrency 1 --request-timeout 1", status=1)

    assert (result["num_requests"], result["num_failed"], result["output_tokens"]) == (3, 1, 8)
    (message,) = result["failures"]
    assert reason in message
    assert f"1 failed: {message}" in capsys.readouterr().out


def test_a_server_that_is_down(capsys):
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        command = ["bench", "--url", f"http://127.0.0.1:{bound.getsockname()[1]}"]
        assert main(command) == 1
        assert "cannot list the server's models (cannot connect" in capsys.readouterr().err
        assert main([*command, "oak", "--workloads", "2x8+2"]) == 1
        assert "2 failed: cannot connect" in capsys.readouterr().out


def feed(packets):
    async def read():
        stream = Stream()
        response = _Response(stream.receive, asyncio.get_running_loop().create_future())
        for packet in packets:
            response.data_received(packet)
        await response.ended
        return stream

    return asyncio.run(read())


def test_a_reply_may_be_cut_anywhere():
    reply = b"".join(good_reply({"max_tokens": 3, "n": 2}))
    stream = feed(bytes([byte]) for byte in reply)
    stream.check(2, 3)
    assert {index: len(times) for index, times in stream.arrivals.items()} == {0: 3, 1: 3}


def test_one_core_parses_50000_events_a_second():
    packets = [OK, *[token()] * 50_000, END]
    start = time.thread_time()
    assert feed(packets).num_tokens == 50_000
    assert time.thread_time() - start < 1
