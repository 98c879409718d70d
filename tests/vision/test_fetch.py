"""The guard on URLs. Names go to a stub, and nothing connects but to this file's own server."""

import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from sapwood.text.media import MediaError
from sapwood.text.media.fetch import Fetcher, is_public

LOOPBACK = "127.0.0.1"
PUBLIC = "93.184.215.14"  # only ever judged, never connected to
NAMES = {
    "local.test": [LOOPBACK],
    "other.test": [LOOPBACK],
    "public.test": [PUBLIC],
    "mixed.test": [PUBLIC, LOOPBACK],
    LOOPBACK: [LOOPBACK],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        route, _, rest = self.path[1:].partition("/")
        with suppress(OSError):
            self.wfile.write(
                {
                    "oak": b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\noak",
                    "to": f"HTTP/1.1 302 Found\r\nLocation: {unquote(rest)}\r\n\r\n".encode(),
                    "loop": b"HTTP/1.1 307 Again\r\nLocation: /loop\r\n\r\n",
                    "missing": b"HTTP/1.1 404 Not Found\r\n\r\n",
                    "declared": b"HTTP/1.1 200 OK\r\nContent-Length: 999999999999\r\n\r\n",
                    "endless": b"HTTP/1.1 200 OK\r\n\r\n" + bytes(2000),
                    "short": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\noak",
                    "slow-head": b"HTTP/1.1 200 OK\r\nX: ",
                    "slow-body": b"HTTP/1.1 200 OK\r\n\r\n",
                }[route]
            )
            while route.startswith("slow"):
                self.wfile.write(b"x")
                time.sleep(0.02)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def _running():
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def site(_running, monkeypatch):
    def resolve(host, port, *_, **__):
        _running.resolved.append(host)
        if host not in NAMES:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in NAMES[host]]

    def connect(address, timeout):
        if address != (LOOPBACK, _running.server_port):
            pytest.fail(f"would have connected to {address}")
        return real_connect(address, timeout)

    real_connect = socket.create_connection
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "create_connection", connect)
    _running.seen, _running.resolved = [], []
    return _running


@pytest.fixture
def fetch(site):
    def fetch(url, allowed=("Local.Test", LOOPBACK), timeout_s=60):
        return Fetcher(allowed).fetch(url.format(port=site.server_port), 1000, timeout_s)

    return fetch


def test_an_allowed_host_is_resolved_once_and_fetched(fetch, site):
    assert fetch("http://LOCAL.test.:{port}/oak/a é?b=1#c") == b"oak"
    assert site.seen == [(f"local.test:{site.server_port}", "/oak/a%20%C3%A9?b=1")]
    assert site.resolved.count("local.test") == 1


def test_redirects_within_the_list_are_followed(fetch):
    assert fetch("http://local.test:{port}/to/http://127.0.0.1:{port}/to//oak") == b"oak"


@pytest.mark.parametrize(
    ("url", "allowed", "message"),
    [
        ("http://local.test:{port}/oak", [], "those are off"),
        ("http://other.test:{port}/oak", ["local.test", LOOPBACK], "'other.test', which is not in"),
        ("http://a.local.test:{port}/oak", ["local.test", LOOPBACK], "which is not in"),
        ("http://local.test:{port}/oak", ["local.test"], "not public"),
        ("http://local.test:{port}/oak", ["*"], "not public"),
        ("http://127.0.0.1:{port}/oak", ["*"], "not public"),
        ("http://mixed.test:{port}/oak", ["*"], "not public"),
        ("http://local.test@other.test:{port}/oak", ["local.test", LOOPBACK], "no user"),
        ("http://other.test:{port}\\@local.test/oak", ["local.test", LOOPBACK], "no user"),
        ("ftp://local.test:{port}/oak", ["*", LOOPBACK], "http or https"),
        ("http://local.test:port/oak", ["*", LOOPBACK], "cannot be fetched"),
        ("http://unknown.test/oak", ["*"], "cannot be fetched"),
        ("http://local.test/" + "a" * 9000, ["*"], "over 8192 characters"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_send_nothing(url, allowed, message, fetch, site):
    with pytest.raises(MediaError, match=message):
        fetch(url, allowed)
    assert site.seen == []


@pytest.mark.parametrize(
    ("path", "message", "num_requests"),
    [
        ("to/http://other.test:{port}/oak", "'other.test', which is not in", 1),
        ("to/file:///oak.png", "http or https", 1),
        ("loop", "more than 5 times", 6),
        ("missing", "HTTP 404", 1),
        ("declared", "smaller file", 1),
        ("endless", "smaller file", 1),
        ("short", "IncompleteRead", 1),
    ],
)
def test_bad_answers(path, message, num_requests, fetch, site):
    with pytest.raises(MediaError, match=message):
        fetch("http://local.test:{port}/" + path)
    assert len(site.seen) == num_requests


@pytest.mark.parametrize("path", ["slow-head", "slow-body"])
def test_a_trickle_is_cut_off(path, fetch):
    with pytest.raises(MediaError, match="took over"):
        fetch("http://local.test:{port}/" + path, timeout_s=0.2)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate_against_the_name(fetch, site, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=oak"
    make += " -addext subjectAltName=DNS:local.test -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")

    def accept():
        connection, address = site.socket.accept()
        return serving.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(site, "get_request", accept)
    with pytest.raises(MediaError, match="SSLCertVerificationError"):
        fetch("https://local.test:{port}/oak")
    trusting = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    monkeypatch.setattr("sapwood.text.media.fetch._tls", lambda: trusting)
    assert fetch("https://local.test:{port}/oak") == b"oak"
    with pytest.raises(MediaError, match="SSLCertVerificationError"):
        fetch("https://other.test:{port}/oak", ["other.test", LOOPBACK])


def test_a_public_host_is_allowed_by_name_or_by_star():
    for allowed in ("public.test", "*"):
        assert Fetcher([allowed]).addresses("public.test", 443) == [PUBLIC]


def test_which_addresses_are_public():
    assert is_public(PUBLIC) and is_public("2606:4700::1")
    private = """0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.16.0.1 192.168.0.1 224.0.0.1
        255.255.255.255 :: ::1 fe80::1 fd00::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
        2002:a00:1:: 2001::1"""
    assert not list(filter(is_public, private.split()))
