"""The client of programs and commands, against a scripted server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sapwood.lang.backend.http import HttpClient, StatusError

OK = b"HTTP/1.0 200 OK\r\n\r\n"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers["Authorization"]))
        with suppress(ConnectionError):
            self.server.script(self)


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def replies(self, data):
        self.script = lambda handler: handler.wfile.write(data)


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.client = HttpClient(server.url, 30)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_other_machines_are_reached_by_proxy_and_no_redirect_is_followed(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # which would be sent the whole URL as its path
    monkeypatch.setenv("no_proxy", "")
    server.replies(b"HTTP/1.0 307 Moved\r\nLocation: /elsewhere\r\n\r\n")
    with pytest.raises(StatusError, match="307"):
        HttpClient(server.url, 30).call("POST", "/here", "acorn")
    assert server.requests == [("/here", "Bearer acorn")]
    server.replies(OK)
    HttpClient("http://grove.invalid", 30).call("POST", "/there")
    assert server.requests[-1] == ("http://grove.invalid/there", None)


def test_a_bad_key_is_not_quoted(server):
    with pytest.raises(ValueError, match=r"\Athe API key must be printable ASCII\Z"):
        server.client.call("POST", "/", "acorn\n")


def test_a_long_error_is_cut(server):
    server.replies(b"HTTP/1.0 500 No\r\n\r\n" + b"x" * 1_000_000)
    with pytest.raises(StatusError, match=r"\Ax{65536}\Z"):
        server.client.call("POST", "/")


def test_events_may_be_long_and_hold_any_line_separator(server):
    events = [{"text": "a\u2028b\x85c"}, {"text": "森" * 100_000}]
    lines = "".join(f"data: {json.dumps(each, ensure_ascii=False)}\r\n\r\n" for each in events)
    server.replies(OK + b": ping\n\n" + lines.encode() + b"data:[DONE]\n\n")
    assert list(server.client.events("/", None, {})) == events


@pytest.mark.parametrize("reply", [b"", b"hello\r\n\r\n", OK + b"data: {}\n\n"])
def test_a_broken_reply_is_a_connection_error(server, reply):
    server.replies(reply)
    with pytest.raises(ConnectionError, match=server.url):
        list(server.client.events("/", None, {}))


def test_silence_ends_a_request(server):
    server.script = lambda handler: handler.rfile.read()
    with pytest.raises(ConnectionError, match="timed out"):
        HttpClient(server.url, 0.05).call("POST", "/")


def test_closing_a_stream_closes_its_socket(server):
    closed = threading.Event()

    def script(handler):
        handler.wfile.write(OK + b"data: {}\n\n")
        handler.rfile.read()
        closed.set()

    server.script = script
    events = server.client.events("/", None, {})
    assert next(events) == {}
    events.close()
    assert closed.wait(30)


def test_no_request_waits_for_another(server):
    everyone = threading.Barrier(150, timeout=30)  # more than a pool of httpx's would hold
    server.script = lambda handler: (everyone.wait(), handler.wfile.write(OK + b"oak"))
    with ThreadPoolExecutor(everyone.parties) as pool:
        replies = [pool.submit(server.client.call, "POST", "/") for _ in range(everyone.parties)]
    assert {reply.result() for reply in replies} == {b"oak"}
