"""Fetches a URL that a request gave, if the operator allows its host.

One parser reads the URL, each redirect is checked as the first URL was, and the connection goes to
the very address that was checked.
"""

import contextlib
import http.client
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from sapwood.text.media import MediaError

MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 8192
_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_FLAG = "--allowed-media-domains"


class _ParsedUrl(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str


class Fetcher:
    def __init__(self, allowed_hosts: Iterable[str]) -> None:
        """`*` is any host. An address that is not public must be listed itself, too."""
        self._allowed = frozenset(map(_spelling, allowed_hosts))

    def fetch(self, url: str, max_bytes: int, timeout_s: float) -> bytes:
        if not self._allowed:
            raise MediaError(f"is a URL, and those are off: send a data URL, or start with {_FLAG}")
        deadline_s = time.monotonic() + timeout_s
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with self._get(_parse(url), deadline_s) as response:
                    location = response.getheader("Location")
                    if response.status not in _REDIRECTS or not location:
                        return _body(response, max_bytes)
                url = urljoin(url, location)
        except MediaError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            # The kind alone: a message could repeat what another machine sent.
            is_late = time.monotonic() >= deadline_s
            reason = f"it took over {timeout_s:.0f} s" if is_late else type(error).__name__
            raise MediaError(f"cannot be fetched ({reason}): check the URL") from None
        raise MediaError(f"redirects more than {MAX_REDIRECTS} times: give the final URL")

    def addresses(self, host: str, port: int) -> list[str]:
        """Those of `host`, if it and all of them are allowed."""
        if not self._allowed & {host, "*"}:
            raise MediaError(f"is on the host {host!a:.80}, which is not in {_FLAG}")
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [_spelling(str(each[4][0])) for each in found]
        listed = [address for address in addresses if address in self._allowed]
        if not listed and not all(map(is_public, addresses)):
            raise MediaError(f"is at an address that is not public, and is not in {_FLAG} itself")
        return listed or addresses

    @contextlib.contextmanager
    def _get(self, target: _ParsedUrl, deadline_s: float) -> Iterator[http.client.HTTPResponse]:
        plain = _connect(self.addresses(target.host, target.port), target.port, deadline_s)
        connection = http.client.HTTPConnection(target.host, target.port)
        connection.default_port = _PORTS[target.scheme]
        with plain, contextlib.closing(connection), _cut_off(plain, deadline_s):
            is_secure = target.scheme == "https"
            connection.sock = (
                _tls().wrap_socket(plain, server_hostname=target.host) if is_secure else plain
            )
            connection.request("GET", target.path, headers={"User-Agent": "sapwood"})
            with connection.getresponse() as response:
                yield response


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv4Address):
        return parsed.is_global and not parsed.is_multicast
    # The ranges left out include all that carry an IPv4 address inside.
    return (
        parsed.is_global and parsed in _GLOBAL_UNICAST and not (parsed.sixtofour or parsed.teredo)
    )


def _spelling(host: str) -> str:
    """The one way in which a name or an address is compared."""
    host = host.lower().strip("[]").removesuffix(".")
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host))
    return host


def _parse(url: str) -> _ParsedUrl:
    if len(url) > MAX_URL_CHARACTERS:
        raise MediaError(f"is a URL of over {MAX_URL_CHARACTERS} characters")
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc:
        raise MediaError("must be, and redirect to, http or https URLs with a host and no user")
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    escaped = quote(path, safe="%/:?=&;+,@!$'()*[]")
    port = _PORTS[parts.scheme] if parts.port is None else parts.port
    return _ParsedUrl(parts.scheme, _spelling(parts.hostname), port, escaped)


def _connect(addresses: list[str], port: int, deadline_s: float) -> socket.socket:
    failure: OSError = TimeoutError()
    for index, address in enumerate(addresses):
        if (left_s := deadline_s - time.monotonic()) <= 0:
            break
        try:
            connection = socket.create_connection(
                (address, port), left_s / (len(addresses) - index)
            )
        except OSError as error:
            failure = error
        else:
            connection.settimeout(None)
            return connection
    raise failure


@contextlib.contextmanager
def _cut_off(connection: socket.socket, deadline_s: float) -> Iterator[None]:
    """A socket's own timeout starts again with each byte, so a trickle would outlast it."""

    def shut() -> None:
        with contextlib.suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    with connection.dup() as twin:  # TLS takes over the original
        timer = threading.Timer(deadline_s - time.monotonic(), shut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if time.monotonic() >= deadline_s:  # what was read may have been cut short
                raise TimeoutError


def _body(response: http.client.HTTPResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise MediaError(f"cannot be fetched (HTTP {response.status}): check the URL")
    if (response.length or 0) <= max_bytes:
        body = response.read(max_bytes + 1)
        if response.length:
            raise http.client.IncompleteRead(b"")
        if len(body) <= max_bytes:
            return body
    raise MediaError(f"is over {max_bytes >> 20} MiB: send a smaller file")


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
