"""What an operator sees: the start, request ids, the log, errors' counts, traces, the dashboard."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from sapwood.protocol.errors import StartupError
from sapwood.server.admin.collector import exporter_to
from sapwood.server.admin.tracing import Tracing
from sapwood.server.http.exchange import MAX_ID_CHARACTERS, Exchange
from sapwood.utils import wait_for_server
from tests.server.running import Server, free_port, wait_until, worker_of

KEY, ADMIN_KEY, SECRET = "acorn-1234", "heartwood-5678", "mistletoe"
CHAT = {"model": "oak", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT | {"stream": True},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 16},
    "/api/chat": {"model": "oak", "messages": CHAT["messages"], "options": {"num_predict": 3}},
    "/generate": {"text": SECRET, "sampling_params": {"max_new_tokens": 3}},
}
DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana.json"


class Collector(list):
    def Export(self, request, _=None):
        for resource in request.resource_spans:
            self.extend(span for scope in resource.scope_spans for span in scope.spans)
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector():
    spans, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(spans, server)
    spans.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield spans
    server.stop(0)


@pytest.fixture(scope="module")
def watched(model, collector):
    """Its worker is held at the start, while `probes` are answered and `early` is asked."""
    port = free_port()
    flags = ["--port", port, "--log-format", "json", "--enable-metrics", "--log-requests"]
    flags += ["--enable-trace", "--otlp-traces-endpoint", f"127.0.0.1:{collector.port}"]
    flags += ["--api-key", KEY, "--admin-api-key", ADMIN_KEY, "--served-model-name", "oak"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        server = Server(model, *flags, "--quantization", "w8a8_int8")
    try:
        wait_until(lambda: "Loading" in server.output or server.process.poll())
        assert server.process.poll() is None, server.output
        os.kill(worker := wait_until(lambda: worker_of(server)), signal.SIGSTOP)
        server.early = {path: HTTPConnection("127.0.0.1", port, timeout=180) for path in BODIES}
        for path, connection in server.early.items():
            connection.request("POST", path, json.dumps(BODIES[path]), {"x-api-key": KEY})
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http:
            server.probes = [*map(http.get, ["/health", "/ready", "/health_generate", "/"])]
        os.kill(worker, signal.SIGCONT)
        wait_for_server(f"http://127.0.0.1:{port}", 180, server.process)
    except BaseException:
        server.stop()
        raise
    with server:
        server.http.headers["x-api-key"] = KEY
        yield server
    assert not any(word in server.output for word in (KEY, ADMIN_KEY, SECRET))
    assert lines_of(server)  # the last ones are JSON too


def lines_of(server):
    return [json.loads(line) for line in server.output.split("\n")[:-1]]


def line_for(server, response):
    wanted = response.headers["x-request-id"]
    own = lambda x: x["logger"] == "sapwood.http" and x["request_id"] == wanted  # noqa: E731
    (line,) = wait_until(lambda: [*filter(own, lines_of(server))])
    return line


def counts(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    (family,) = (each for each in families if each.name == "sglang:http_responses")
    names = "endpoint", "method", "status_code"
    return {tuple(map(each.labels.get, names)): each.value for each in family.samples}


def attributes(span):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in span.attributes}


def test_while_it_loads_probes_are_told_so_and_other_requests_wait(watched, model):
    for reply in watched.probes:
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert "is starting" in reply.text and reply.headers["x-request-id"]
    for connection in watched.early.values():
        with closing(connection):
            assert (reply := connection.getresponse()).status == 200 and reply.read()
            connection.request("GET", "/v1/models")
            assert connection.getresponse().status == 401
    lines = lines_of(watched)
    assert f"Loading {model}" in [each["message"] for each in lines]
    (ready,) = (each for each in lines if "banner" in each)
    assert ready["url"] == watched.url and "Weights   w8a8_int8" in ready["banner"]


@pytest.mark.parametrize("path", BODIES)
def test_a_request_is_logged_counted_and_traced(watched, collector, path):
    trace_id, parent_id = os.urandom(16), os.urandom(8)
    headers = {"x-request-id": path, "traceparent": f"00-{trace_id.hex()}-{parent_id.hex()}-01"}
    reply = watched.http.post(path, json=BODIES[path], headers=headers)
    assert (reply.status_code, reply.headers["x-request-id"]) == (200, path)
    line = line_for(watched, reply)
    assert line["route"] == path and line["latency_ms"] > 0 and "reason" not in line
    assert any(x.get("request_id") == path and "prompt" in x["message"] for x in lines_of(watched))

    root = wait_until(lambda: [x for x in collector if x.parent_span_id == parent_id])[0]
    stages = [each for each in collector if each.parent_span_id == root.span_id]
    assert (root.name, root.trace_id) == (f"POST {path}", trace_id)
    assert [each.name for each in stages] == ["tokenize", "prefill_forward", "decode_loop"]
    times = [moment for x in stages for moment in (x.start_time_unix_nano, x.end_time_unix_nano)]
    assert times == sorted(times) and times[-1] <= root.end_time_unix_nano
    assert attributes(root)["gen_ai.response.model"] == "oak"
    assert attributes(root)["gen_ai.usage.output_tokens"] == (16 if "responses" in path else 3)
    assert SECRET not in str([root, *stages])

    refused = watched.http.post(path, content="[")
    line = line_for(watched, refused)
    assert line["status"] == 400 and line["reason"] in refused.text
    assert line_for(watched, watched.http.post(path, headers={"x-api-key": "no"}))["status"] == 401
    assert all(counts(watched)[path, "POST", status] >= 1 for status in ("200", "400", "401"))


def test_a_clients_id_is_bounded_and_stays_one_word(watched):
    for given, kept in (b'a "b"\t\xe9%s', 'a_"b"__%s'), (b"x" * 9000, "x" * MAX_ID_CHARACTERS):
        reply = watched.http.get("/health", headers={"x-request-id": given})
        assert line_for(watched, reply)["request_id"] == kept
    made = {watched.http.get("/health").headers["x-request-id"] for _ in range(3)}
    assert len(made) == 3


def test_clients_make_no_labels_and_no_lines(watched):
    before = counts(watched)
    for index, method in enumerate(["PURGE", "LINK", "MKCOL"]):
        reply = watched.http.request(method, f"/oak{index}%0AFORGED?key={KEY}")
        assert "\n" not in line_for(watched, reply)["message"]
        watched.http.get(f"/v1/files/file-{index}")
    too_long = watched.http.get("/health", headers={"x": "a" * 70_000, "connection": "close"})
    assert line_for(watched, too_long)["status"] == 431
    new = counts(watched).keys() - before.keys() - {("/metrics", "GET", "200")}
    assert new == {
        ("unmatched", "_OTHER", "404"),
        ("unmatched", "_OTHER", "431"),
        ("/v1/files/{file_id}", "GET", "404"),
    }


def test_a_key_without_the_right_is_told_which_it_needs(watched):
    reply = watched.http.post("/flush_cache")
    assert reply.status_code == 403 and "--admin-api-key" in line_for(watched, reply)["reason"]


def test_a_stream_that_its_client_leaves_is_no_success(watched):
    params = {"max_new_tokens": 8000, "ignore_eos": True}
    body = {"text": "Oak", "sampling_params": params, "stream": True}
    with watched.http.stream("POST", "/generate", json=body) as reply:
        assert reply.status_code == 200
    assert line_for(watched, reply)["status"] == 499


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_prometheus_answers_every_query_of_the_dashboard(watched, tmp_path):
    target = {"job_name": "oak", "static_configs": [{"targets": [f"127.0.0.1:{watched.port}"]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"]
    command += [f"--storage.tsdb.path={tmp_path}/data", "--log.level=error"]
    panels = json.loads(DASHBOARD.read_text())["panels"]

    def answers(query):
        watched.http.post("/generate", json=BODIES["/generate"])
        watched.http.post("/generate", content="[")
        query = query.replace("$model", "oak").replace("$__rate_interval", "1m")
        try:
            reply = httpx.get(
                f"http://{address}/api/v1/query", params={"query": query}, trust_env=False
            )
        except httpx.ConnectError:
            return False
        assert reply.status_code in (200, 503), reply.text
        series = reply.json()["data"]["result"] if reply.is_success else []
        return series and all(each["value"][1] != "NaN" for each in series) and series

    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            for target in (each for panel in panels for each in panel["targets"]):
                series = wait_until(lambda target=target: answers(target["expr"]))
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == {
                    *series[0]["metric"]
                }
        finally:
            prometheus.terminate()


def test_the_dashboard_names_only_metrics_that_exist(watched):
    watched.http.get("/health")
    served = set(re.findall(r"^sglang:\w+", watched.http.get("/metrics").text, re.MULTILINE))
    assert set(re.findall(r"sglang:\w+", DASHBOARD.read_text())) < served


def refusal():
    return Exchange({"method": "GET", "headers": [(b"traceparent", b"\xff")]}, "oak", status=503)


def test_spans_also_go_over_http(monkeypatch):
    spans = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                spans.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        tracing = Tracing(exporter_to(f"127.0.0.1:{server.server_port}"), Mock())
        tracing.record(refusal())
        tracing.close()
        (span,) = wait_until(lambda: spans)
    assert attributes(span)["error.type"] == "503" and span.status.code == 2


def test_a_stuck_collector_holds_up_neither_requests_nor_the_stop():
    stuck, is_over = Mock(), threading.Event()
    stuck.export.side_effect = lambda _: is_over.wait()
    tracing = Tracing(stuck, Mock())
    try:
        for _ in range(3000):  # more than its queue holds
            tracing.record(refusal())
        tracing.close()
        assert stuck.export.call_count == 1
    finally:
        is_over.set()


@pytest.mark.parametrize("endpoint", ["ftp://127.0.0.1", "127.0.0.1:oak", ":1", "[::1"])
def test_a_bad_endpoint_stops_the_start(endpoint):
    with pytest.raises(StartupError, match="--otlp-traces-endpoint"):
        exporter_to(endpoint)
