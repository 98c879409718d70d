"""A client of one server. It follows no redirect, and reaches this machine through no proxy."""

import json
import ssl
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import httpx

from sapwood.protocol.sse import DONE, SseReader

_MAX_ERROR_BYTES = 1 << 16
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class StatusError(RuntimeError):
    """A reply that is no success. The message is its body."""

    def __init__(self, status: int, body: str) -> None:
        super().__init__(body or f"HTTP status {status}")
        self.status = status


class HttpClient:
    """Each request has a socket of its own, so any number of threads may share this."""

    def __init__(self, base_url: str, timeout_s: float, verify: str | bool | None = None) -> None:
        if not _is_url(base_url):
            raise ValueError(f"base_url: must be like http://localhost:30000, not {base_url!r}")
        self._base_url = base_url.rstrip("/")
        self._timeout_s = timeout_s
        cafile = None if isinstance(verify, bool) else verify
        self._verify = verify is not False and ssl.create_default_context(cafile=cafile)

    def chunks(
        self, method: str, path: str, key: str | None = None, body: Any = None
    ) -> Generator[bytes, None, None]:
        """The reply's body as it arrives. Raises StatusError, or ConnectionError."""
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key:
            if not (key.isascii() and key.isprintable()):  # httpx's error would quote the key
                raise ValueError("the API key must be printable ASCII")
            headers["Authorization"] = f"Bearer {key}".strip()
        try:
            with httpx.stream(
                method,
                self._base_url + path,
                content=None if body is None else json.dumps(body, default=_as_list),
                headers=headers,
                timeout=self._timeout_s,
                verify=self._verify,
                trust_env=httpx.URL(self._base_url).host not in _THIS_MACHINE,
            ) as response:
                if not response.is_success:
                    text = next(response.iter_raw(_MAX_ERROR_BYTES), b"").decode(errors="replace")
                    raise StatusError(response.status_code, text)
                yield from response.iter_raw()
        except httpx.TransportError as error:
            raise ConnectionError(f"no answer from {self._base_url}: {error}") from None

    def call(self, method: str, path: str, key: str | None = None, body: Any = None) -> bytes:
        return b"".join(self.chunks(method, path, key, body))

    def events(self, path: str, key: str | None, body: Any) -> Generator[Any, None, None]:
        """The events of a stream. Closing the generator closes the socket, which aborts it."""
        reader = SseReader()
        with closing(self.chunks("POST", path, key, body)) as chunks:
            for data in (data for chunk in chunks for data in reader.feed(chunk)):
                if data == DONE:
                    return
                event = json.loads(data)
                if "error" in event:
                    raise RuntimeError(data.decode())
                yield event
        raise ConnectionError(f"{self._base_url} closed a stream before its end")


def _is_url(text: str) -> bool:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        has_host = bool(url.host.encode("idna"))
        return url.scheme in ("http", "https") and has_host and 0 < (url.port or 1) < 1 << 16
    return False


def _as_list(value: Any) -> Any:
    """numpy's numbers and arrays, which an `Engine` takes too."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()
