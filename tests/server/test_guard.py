import pytest

from sapwood.protocol.settings import Settings
from sapwood.server.guard import is_administrator

OPEN = {"host": "0.0.0.0"}
NAMED = {"host": "other.example", "origin": "http://other.example"}
CROSS = {"host": "localhost", "origin": "http://other.example", "sec-fetch-site": "cross-site"}
KEY = {"x-api-key": "acorn"}


@pytest.mark.parametrize(
    ("settings", "method", "headers", "is_one"),
    [
        ({}, "POST", NAMED, False),
        ({}, "POST", NAMED | {"sec-fetch-site": "same-origin"}, False),
        ({}, "GET", {"host": "other.example"}, False),
        ({}, "GET", {"host": "LOCALHOST.:80"}, True),
        ({}, "POST", {"host": "other.example"}, True),  # no browser's, for it has no Origin
        (OPEN, "POST", NAMED, False),
        (OPEN, "GET", {"host": "other.example"}, True),
        (OPEN, "POST", {"host": "192.0.2.1:80", "origin": "http://192.0.2.1:80"}, True),
        ({"allowed_origins": [NAMED["origin"]]}, "POST", NAMED, True),
        ({"allowed_origins": ["*"]}, "POST", CROSS, False),
        ({"allowed_origins": ["*"], "api_key": "acorn"}, "POST", CROSS | KEY, True),
        ({"api_key": "acorn"}, "POST", CROSS | KEY, False),
        ({"api_key": "acorn"}, "POST", NAMED | KEY, True),
        ({"api_key": "acorn"}, "POST", NAMED, False),
    ],
)
def test_who_is_an_administrator(settings, method, headers, is_one):
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"method": method, "headers": pairs}
    assert is_administrator(Settings("m", **settings), scope) == is_one
