"""The little HTTP that a client of the native API needs, from the standard library."""

import json
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Generator
from contextlib import AbstractContextManager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


class StatusError(RuntimeError):
    """A reply other than 200. The message is its body."""

    def __init__(self, status: int, body: str) -> None:
        super().__init__(body or f"HTTP status {status}")
        self.status = status


class Connection:
    """Each request has a socket of its own, so any number of threads may share this."""

    def __init__(self, base_url: str, timeout_s: float, verify: str | bool | None = None) -> None:
        if not _is_url(base_url):
            raise ValueError(f"base_url: must be like http://localhost:30000, not {base_url!r}")
        address = urlsplit(base_url)
        self._base_url = base_url.rstrip("/")
        self._timeout_s = timeout_s
        handlers: list[urllib.request.BaseHandler] = []
        if address.hostname in _THIS_MACHINE:
            handlers.append(urllib.request.ProxyHandler({}))
        if address.scheme == "https":
            handlers.append(urllib.request.HTTPSHandler(context=_tls_context(verify)))
        self._opener = urllib.request.build_opener(*handlers)

    def open(
        self, method: str, path: str, key: str | None = None, body: Any = None
    ) -> AbstractContextManager[HTTPResponse]:
        """Raises StatusError, or ConnectionError."""
        data = None if body is None else json.dumps(body, default=_as_list).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._base_url + path, data, headers, method=method)
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            response: HTTPResponse = self._opener.open(request, timeout=self._timeout_s)
        except urllib.error.HTTPError as error:
            with error:
                raise StatusError(error.code, error.read().decode(errors="replace")) from None
        except (OSError, HTTPException) as error:  # the latter if it speaks no HTTP
            reason = error.reason if isinstance(error, urllib.error.URLError) else error
            raise ConnectionError(f"no answer from {self._base_url}: {reason}") from None
        return response

    def call(self, method: str, path: str, key: str | None = None, body: Any = None) -> bytes:
        with self.open(method, path, key, body) as response:
            return response.read()

    def events(self, path: str, key: str | None, body: Any) -> Generator[Any, None, None]:
        """The events of a stream. Closing the generator closes the socket, which aborts it."""
        with self.open("POST", path, key, body) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                event = json.loads(data)
                if "error" in event:
                    raise RuntimeError(data.decode())
                yield event
        raise ConnectionError(f"{self._base_url} closed a stream before its end")


def _is_url(text: str) -> bool:
    """urllib would find these faults only as it sends a request."""
    try:
        address = urlsplit(text)
        address.path.encode("ascii")
        host, port = (address.hostname or "").encode("idna"), address.port
    except ValueError:
        return False
    has_blanks = re.search(r"[\x00-\x20\x7f]", text)
    return address.scheme in ("http", "https") and bool(host) and port != 0 and not has_blanks


def _as_list(value: Any) -> Any:
    """numpy's numbers and arrays, which an `Engine` takes too."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()


def _tls_context(verify: str | bool | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=None if isinstance(verify, bool) else verify)
    if verify is False:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
