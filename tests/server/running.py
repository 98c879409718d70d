"""A real server in its own process, and the means to talk to it."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import jsonschema
import openai
from prometheus_client.parser import text_string_to_metric_families

import sapwood

SMALL = ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", "8192"]


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "waited in vain"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def environment():
    """Lets a child import the Sapwood under test, installed or not."""
    paths = [str(Path(sapwood.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    # Tiny models gain nothing from threads, which on a busy machine spin while waiting for another.
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": "1"}


class Server:
    """Starts at once, on a free port. `with` waits until it is ready, and stops it afterwards."""

    tls = None  # a client's context, if it speaks HTTPS

    def __init__(self, model, *flags, command=("-m", "sapwood.launch_server"), usual=SMALL):
        """`model` may be a list of several, or an empty one if a config file names them."""
        named = map(str, model) if isinstance(model, list) else ["--model-path", str(model)]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._storage = tempfile.TemporaryDirectory()
        defaults = ["--port", "0", "--file-storage-path", self._storage.name, *map(str, usual)]
        self.process = subprocess.Popen(
            [sys.executable, *command, *named, *defaults, *map(str, flags)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=environment(),
            start_new_session=True,
            # A shell starts a background job with Ctrl-C ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        try:
            self.url, port = wait_until(self._announcement, timeout_s=180).groups()
        except BaseException:
            self.stop()
            raise
        self.port = int(port)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        self.stop()
        assert "Traceback" not in self.output, self.output

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._storage.cleanup()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def _announcement(self):
        assert self.process.poll() is None, self.output
        return re.search(r"Ready at (https?://127\.0\.0\.1:(\d+)) ", self.output)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def post_as_described(self, path, **body):
        """For replies that the soak's server never gives: checks one against /openapi.json."""
        reply = self.post(path, **body)
        responses = self.http.get("/openapi.json").json()["paths"][path]["post"]["responses"]
        jsonschema.validate(reply, responses["200"]["content"]["application/json"]["schema"])
        return reply

    def stream(self, path, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return events_of(response.text)

    def send(self, path, **body):
        """Posts over a bare socket, which the caller reads or closes."""
        content = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n"
        head += f"Authorization: {self.http.headers.get('authorization', 'none')}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_hostname="127.0.0.1")
        connection.sendall(head.encode() + content)
        return connection

    def load(self):
        return self.http.get("/server_info").json()["internal_states"][0]

    def metrics(self):
        """Those with no label but the model's, without their prefix."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {
            each.name.removeprefix("sglang:"): each.value
            for each in samples
            if each.labels.keys() == {"model_name"}
        }

    def wait_for(self, num_running, num_waiting=0):
        def reached():
            load = self.load()
            counts = load["num_running"], load["num_waiting"]
            return counts == (num_running, num_waiting) and load

        return wait_until(reached)

    def assert_unharmed(self):
        """It serves a request, and then all of its KV is free or evictable."""
        params = {"max_new_tokens": 2, "ignore_eos": True}
        assert len(self.post("/generate", input_ids=[5], sampling_params=params)["output_ids"]) == 2
        self.wait_for(num_running=0)
        info = self.http.get("/server_info").json()
        load = info["internal_states"][0]
        assert load["used_tokens"] == 0
        assert load["cached_tokens"] + load["free_tokens"] == info["max_total_num_tokens"]


def events_of(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and "\n" not in event for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


def read_chunks(connection):
    """The HTTP chunks of a streamed response, as the server framed them."""
    with connection.makefile("rb") as reader:
        assert reader.readline().startswith(b"HTTP/1.1 200")
        while reader.readline() != b"\r\n":
            pass
        chunks = []
        while size := int(reader.readline(), 16):
            chunks.append(reader.read(size + 2)[:-2].decode())
    return chunks


def status_of(pid):
    """(state, parent's id), or None once the process has gone."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else (state, int(parent))


def children_of(server):
    statuses = {int(path.name): status_of(path.name) for path in Path("/proc").glob("[0-9]*")}
    return [pid for pid, each in statuses.items() if each and each[1] == server.process.pid]


def worker_of(server):
    for pid in children_of(server):
        with contextlib.suppress(OSError):
            if "sapwood.worker" in Path(f"/proc/{pid}/cmdline").read_text():
                return pid
    return None
