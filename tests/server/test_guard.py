"""Who gets past the guard, by the request's head alone."""

from unittest.mock import Mock

import pytest
from starlette.routing import Router
from starlette.testclient import TestClient

from sapwood.protocol.settings import ServerSettings
from sapwood.server.http.call import ServerState
from sapwood.server.http.guard import Guard
from sapwood.server.http.routing import Routes

OPEN = {"host": "0.0.0.0"}
NAMED = {"host": "other.example", "origin": "http://other.example"}
NAMED_GET = {"host": "other.example", "accept-language": "en"}
CROSS = {"host": "localhost", "origin": "http://other.example", "sec-fetch-site": "cross-site"}
KEY = {"x-api-key": "acorn"}
HERE, ELSEWHERE = "127.0.0.1", "192.0.2.9"


def outcome(settings, method="POST", headers=(), client=HERE):
    """The status of a route of each kind: for clients, for managers, and inert. No socket."""
    routes = Routes()
    for path, parts in ("/use", {}), ("/manage", {"management": True}), ("/ask", {"inert": True}):

        @routes.add("GET POST", path, **parts)
        async def route(call) -> bool:
            return call.caller.manages

    server = ServerState(ServerSettings(**settings), Mock(is_fixed=True))
    http = TestClient(Guard(Router(routes), server, routes), "http://192.0.2.1", client=(client, 1))
    replies = [
        http.request(method, each, headers=dict(headers)) for each in ("/use", "/manage", "/ask")
    ]
    assert (replies[0].json() is True) == (replies[1].status_code == 200)
    return tuple(each.status_code for each in replies)


ALL, CLIENT, PAGE, NONE = (200, 200, 200), (200, 403, 200), (403, 403, 200), (401, 401, 401)


@pytest.mark.parametrize(
    ("settings", "method", "headers", "expected"),
    [
        ({}, "POST", CROSS, PAGE),
        ({}, "GET", {"host": "localhost", "sec-fetch-site": "cross-site"}, PAGE),
        ({}, "POST", {"host": "localhost", "origin": "null"}, PAGE),
        ({}, "POST", NAMED, PAGE),
        ({}, "POST", NAMED | {"sec-fetch-site": "same-origin"}, PAGE),
        ({}, "GET", NAMED_GET, PAGE),
        ({}, "GET", NAMED_GET | {"x-forwarded-for": ELSEWHERE}, PAGE),
        ({}, "GET", {"host": "other.example"}, ALL),
        ({}, "GET", NAMED_GET | {"sec-fetch-mode": "cors"}, ALL),  # Node's fetch
        ({}, "GET", NAMED_GET | {"host": "LOCALHOST.:80"}, ALL),
        ({}, "GET", NAMED_GET | {"host": "host.docker.internal:80"}, ALL),
        ({}, "POST", {"host": "gpu-box:80", "origin": "http://gpu-box:80"}, ALL),
        ({}, "POST", {"host": "other.example"}, ALL),  # no browser's, for it has no Origin
        ({}, "POST", {"host": "localhost", "origin": "chrome-extension://oak"}, CLIENT),
        (OPEN, "POST", NAMED, PAGE),
        (OPEN, "GET", NAMED_GET, PAGE),
        (OPEN, "POST", {"host": "192.0.2.1:80", "origin": "http://192.0.2.1:80"}, ALL),
        ({"allowed_origins": ["HTTP://other.example:80/"]}, "POST", NAMED, ALL),
        ({"allowed_origins": [NAMED["origin"]]}, "GET", NAMED_GET, ALL),
        ({"allowed_origins": ["*"]}, "POST", CROSS, CLIENT),
        ({"allowed_origins": ["*"], "api_key": "acorn"}, "POST", CROSS | KEY, ALL),
        ({"api_key": "acorn"}, "POST", CROSS | KEY, CLIENT),
        ({"api_key": "acorn"}, "POST", NAMED | KEY, ALL),
        ({"api_key": "acorn"}, "POST", NAMED, NONE),
        ({"admin_api_key": "acorn"}, "POST", NAMED, (403, 401, 200)),
        ({"admin_api_key": "acorn"}, "POST", NAMED | KEY, ALL),
    ],
)
def test_what_a_web_page_may_do(settings, method, headers, expected):
    assert outcome(settings, method, headers) == expected


@pytest.mark.parametrize(
    ("settings", "client", "headers", "expected"),
    [
        ({}, HERE, {}, ALL),
        ({}, "::ffff:127.0.0.1", {}, ALL),
        ({}, "192.0.2.1", {}, ALL),  # the address that it called
        ({}, ELSEWHERE, {}, CLIENT),
        ({}, ELSEWHERE, {"x-forwarded-for": HERE}, CLIENT),
        ({}, HERE, {"x-forwarded-for": ELSEWHERE}, CLIENT),
        ({"allow_remote_management": True}, ELSEWHERE, {}, ALL),
        ({"api_key": "acorn"}, ELSEWHERE, KEY, ALL),
        ({"api_key": ["acorn", "beech"]}, HERE, KEY, CLIENT),
        ({"api_key": ["acorn", "beech"]}, HERE, {}, NONE),
        ({"api_key": ["beech", "cedar"], "admin_api_key": "acorn"}, ELSEWHERE, KEY, ALL),
        ({"admin_api_key": "acorn"}, HERE, {}, (200, 401, 200)),
    ],
)
def test_who_may_manage(settings, client, headers, expected):
    assert outcome(OPEN | settings, headers=headers, client=client) == expected
