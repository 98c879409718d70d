"""What happens to a request before it reaches a route, shown on an application that echoes."""

import json
import re
import socket
import threading
import time
from functools import partial

import pytest
import uvicorn

from sapwood.server.http.connection import MAX_HEAD_BYTES, HttpConnection
from sapwood.server.http.exchange import ExchangeRecorder
from tests.server.running import wait_until

KEEP_ALIVE_S = 1
POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
LAST = POST + b"Connection: close\r\nContent-Length: 3\r\n\r\nend"


async def echo(scope, receive, send):
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message.get("body", b"")
    reply = b"<%b>" % body
    headers = [(b"content-length", b"%d" % len(reply))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": reply})


@pytest.fixture(scope="module")
def address():
    options = {"ws": "none", "lifespan": "off", "log_config": None}
    connection = partial(HttpConnection, ExchangeRecorder(echo, []))
    server = uvicorn.Server(
        uvicorn.Config(echo, http=connection, timeout_keep_alive=KEEP_ALIVE_S, **options)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


def exchange(address, *pieces, pause_s=0.0):
    """All that the server sends until it closes the connection."""
    with socket.create_connection(address, timeout=30) as connection:
        for piece in pieces:
            connection.sendall(piece)
            time.sleep(pause_s)
        with connection.makefile("rb") as reader:
            return reader.read()


def echoed(replies):
    return re.findall(rb"<(.*?)>", replies)


def head_of(num_bytes):
    return (POST + b"Padding: ").ljust(num_bytes - 4, b"x") + b"\r\n\r\n"


@pytest.mark.parametrize(
    "request_",
    [
        head_of(MAX_HEAD_BYTES + 1),
        POST + b"Endless: " + b"x" * 2**22,
        POST + b"Many: x\r\n" * MAX_HEAD_BYTES,
        b"GET /" + b"x" * MAX_HEAD_BYTES,
    ],
    ids=["one over", "a long header", "many headers", "a long URL"],
)
def test_a_large_head_is_refused(address, request_):
    head, _, body = exchange(address, request_).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert str(MAX_HEAD_BYTES) in json.loads(body)["error"]["message"]


def test_the_limit_counts_neither_bodies_nor_earlier_requests(address):
    body = b"x" * (4 * MAX_HEAD_BYTES)
    large = POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    replies = exchange(address, head_of(MAX_HEAD_BYTES), head_of(MAX_HEAD_BYTES), large, LAST)
    assert echoed(replies) == [b"", b"", body, b"end"]


def test_endless_trailers_end_the_connection(address):
    chunked = POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nEndless: "
    with pytest.raises(ConnectionError):
        exchange(address, chunked, *[b"x" * 2**20] * 64)


def test_what_is_not_http_is_refused(address):
    assert exchange(address, b"\x16\x03\x01 hello").startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("sent", [b"", POST, head_of(99) + b"\r\n", head_of(99) + POST])
def test_a_connection_without_a_whole_head_is_closed(address, sent):
    assert len(echoed(exchange(address, sent))) == sent.count(b"\r\n\r\n")


def test_the_timer_spares_a_request_that_has_begun(address):
    replies = exchange(address, LAST[:-1], LAST[-1:], pause_s=1.2 * KEEP_ALIVE_S)
    assert echoed(replies) == [b"end"]


@pytest.mark.parametrize("pause_s", [0, 0.05])
@pytest.mark.parametrize(
    ("framing", "body"),
    [(b"Content-Length: 3", b"oak"), (b"Transfer-Encoding: chunked", b"3\r\noak\r\n0\r\n\r\n")],
)
def test_an_offer_of_http2_is_declined_and_the_body_kept(address, framing, body, pause_s):
    head = POST + OFFER + framing + b"\r\n\r\n"
    pieces = [head, body, head, body, LAST]
    replies = exchange(address, *(pieces if pause_s else [b"".join(pieces)]), pause_s=pause_s)
    assert echoed(replies) == [b"oak", b"oak", b"end"]
