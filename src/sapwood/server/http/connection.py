"""One client's connection: uvicorn's fast HTTP parser, with the bounds that it lacks."""

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sapwood.server.http.errors import Problem
from sapwood.server.http.exchange import ExchangeRecorder
from sapwood.server.http.responses import encode

MAX_HEAD_BYTES = 64 << 10  # the request line and the headers


class HttpConnection(HttpToolsProtocol):
    """Limits a request's head in size and in time, and declines offers of another protocol.

    The keep-alive timer runs from the connection's start, or its last reply, until a head is whole.
    """

    _num_held_bytes = 0  # since the parser last passed something on: a head, or else trailers
    _is_refused = False
    _head_without_offer: bytes | None = None

    def __init__(self, recorder: ExchangeRecorder, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._recorder = recorder

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes) -> None:
        """Feeds the parser in pieces, since it keeps a header of any length until that ends."""
        while data and not self._is_refused:
            room = MAX_HEAD_BYTES - self._num_held_bytes
            if not room:
                message = f"headers: larger than the limit of {MAX_HEAD_BYTES} bytes, with the URL"
                return self._refuse(Problem(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message))
            piece = data[:room]
            self._num_held_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
                data = data[room:]
            except httptools.HttpParserUpgrade as upgrade:
                data = (self._head_without_offer or b"") + data[upgrade.args[0] :]
                self._head_without_offer = None
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                return self._refuse(Problem(HTTPStatus.BAD_REQUEST, "request: not valid HTTP/1.1"))
        return None

    def on_headers_complete(self) -> None:
        self._num_held_bytes = 0
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            # Java's client and `curl --http2` offer HTTP/2. The parser takes that as agreed and
            # skips the body, so the request is parsed again without the offer.
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._head_without_offer = b"\r\n".join([*lines, b"", b""])
        else:
            super().on_headers_complete()
            self._unset_keepalive_if_required()

    def on_body(self, body: bytes) -> None:
        self._num_held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._num_held_bytes = 0
        if self._head_without_offer is None:
            super().on_message_complete()

    def _refuse(self, problem: Problem) -> None:
        self._is_refused = True
        if self.cycle and not self.cycle.response_complete:  # a reply could land inside another
            self.transport.close()
            return
        body = encode(problem.body(path=""))
        request_id = self._recorder.refused(self.client, problem)
        self.transport.write(
            f"HTTP/1.1 {problem.status.value} {problem.status.phrase}\r\nconnection: close\r\n"
            f"x-request-id: {request_id}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode()
            + body
        )
        # Closing with input unread would reset the connection, and lose the reply. The client
        # closes it, or else the keep-alive timer does.
        if self.transport.can_write_eof():  # not under TLS
            self.transport.write_eof()
