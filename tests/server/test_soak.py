"""Traffic that nobody wrote by hand: a short soak, and requests drawn from the OpenAPI schema."""

from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from benchmarks.soak import POOL_TOKENS, soak
from tests.server.running import Server

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
# These would hold up or slow down the requests after them. Their own tests call them.
LASTING = {"/pause_generation", "/start_profile", "/set_internal_state", "/configure_logging"}
NUM_DRAWN = 5


@pytest.fixture(scope="module")
def cramped(model):
    flags = ["--max-total-tokens", POOL_TOKENS, "--enable-metrics", "--log-level", "warning"]
    with pytest.MonkeyPatch.context() as patch:
        # By default glibc keeps up to 60 MB of freed logits, at one moment and not at the next.
        # Beside a tiny model that is a tenth of all memory, so have it give them back.
        patch.setenv("MALLOC_MMAP_THRESHOLD_", str(1 << 20))
        server = Server(model, *flags, "--tool-call-parser", "qwen")
    with server:
        yield server
        server.assert_unharmed()


@pytest.fixture(scope="module")
def operations(cramped):
    schema = schemathesis.openapi.from_dict(cramped.http.get("/openapi.json").json())
    schema.validate()
    operations = [result.ok() for result in schema.get_all_operations()]
    return [operation for operation in operations if operation.path not in LASTING]


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")
def test_a_short_soak(cramped):
    assert soak(cramped.http, cramped.process.pid, num_requests=200, seed=0) == []
    assert cramped.metrics()["num_aborted_requests_total"] > 0


def test_every_route_is_described(cramped):
    paths = cramped.http.get("/openapi.json").json()["paths"]
    page = cramped.http.get("/docs").text
    assert {"/generate", "/v1/chat/completions", "/metrics", "/docs"} < paths.keys()
    for path, methods in paths.items():
        assert all(operation["summary"] for operation in methods.values()), path
        assert f"<code>{path}</code>" in page
    assert "<script" not in page and "//" not in page


def test_examples_get_the_replies_described(cramped, operations):
    num_answered, num_logged = 0, len(cramped.output)
    for operation in operations:
        content = operation.definition.raw.get("requestBody", {}).get("content", {})
        if example := content.get("application/json", {}).get("example"):
            case = operation.Case(body=example, media_type="application/json")
            response = case.call_and_validate(base_url=cramped.url, checks=CHECKS)
            # Some need a file, a session or a model that embeds. None may name an unknown field.
            num_answered += response.status_code == 200
    assert num_answered >= 12
    assert "unknown request fields" not in cramped.output[num_logged:]


def test_drawn_requests_get_the_replies_described(cramped, operations):
    for operation in operations:

        @given(operation.as_strategy())
        @settings(
            max_examples=NUM_DRAWN,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        def check(case):
            case.call_and_validate(base_url=cramped.url, checks=CHECKS, timeout=120)

        check()
