"""Just enough of an HTTP client to read many streams on one core: a connection for each request.

httpx takes six times as long for each event, which is a whole core at 10,000 a second.
"""

import asyncio
import ssl
from collections.abc import Callable
from urllib.parse import quote, urlsplit

import httptools

_MAX_ERROR_BYTES = 300


class ExchangeError(Exception):
    """A request that got no whole, good reply. Equal causes give equal messages."""


class Endpoint:
    def __init__(self, url: str, api_key: str | None = None, timeout_s: float = 3600.0) -> None:
        """`url` is the server's root, with or without the final /v1."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the URL must look like http://127.0.0.1:30000")
        if parts.username or parts.query:
            raise ValueError("the URL may hold no user name or query; give a key with --api-key")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key must be printable ASCII")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = parts.hostname, parts.port or (443 if self._tls else 80)
        self._root = quote(parts.path, safe="/%").rstrip("/").removesuffix("/v1") + "/v1"
        self._timeout_s = timeout_s
        self._headers = f"Host: {parts.netloc}\r\nConnection: close\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"

    def get(self, route: str) -> bytes:
        return f"GET {self._root}{route} HTTP/1.1\r\n{self._headers}\r\n".encode()

    def post(self, route: str, json: bytes) -> bytes:
        about = f"Content-Type: application/json\r\nContent-Length: {len(json)}\r\n"
        return f"POST {self._root}{route} HTTP/1.1\r\n{self._headers}{about}\r\n".encode() + json

    async def exchange(self, request: bytes, receive: Callable[[bytes], None]) -> None:
        """Sends what `get` or `post` made, and passes on a 200's body as it arrives.

        `receive` may raise ExchangeError, and must judge for itself whether the body was whole.
        """
        loop = asyncio.get_running_loop()
        response = _Response(receive, loop.create_future())
        try:
            async with asyncio.timeout(self._timeout_s) as deadline:
                transport, _ = await loop.create_connection(
                    lambda: response, *self._address, ssl=self._tls
                )
                try:
                    transport.write(request)
                    await response.ended
                finally:
                    transport.abort()
        except OSError as error:
            if deadline.expired():
                raise ExchangeError(f"not finished within {self._timeout_s:g} s") from error
            raise ExchangeError(f"cannot connect: {error}") from error


class _Response(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, receive: Callable[[bytes], None], ended: asyncio.Future[None]) -> None:
        self.ended = ended
        self._receive = receive
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0
        self._error_body = b""

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._end(error.__context__)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(ExchangeError("the reply is not valid HTTP"))

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_message_complete()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self._status == 200:
            self._receive(data)
        else:
            self._error_body = (self._error_body + data)[:_MAX_ERROR_BYTES]

    def on_message_complete(self) -> None:
        if self._status == 200:
            self._end(None)
        elif self._status:
            self._end(ExchangeError(f"HTTP {self._status}: {excerpt(self._error_body)}"))
        else:
            self._end(ExchangeError("the server closed the connection without a reply"))

    def _end(self, error: BaseException | None) -> None:
        if self.ended.done():
            return
        if error is None:
            self.ended.set_result(None)
        else:
            self.ended.set_exception(error)


def excerpt(body: bytes | bytearray) -> str:
    """A server's words, as one short line that is safe to print."""
    text = " ".join(body[:_MAX_ERROR_BYTES].decode(errors="replace").split())
    return "".join(filter(str.isprintable, text))
