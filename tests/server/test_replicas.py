"""Two replicas behind one port, of which one is killed under load."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.replies import COMPLETIONS
from tests.server.running import Server, children_of, wait_until

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc"),
]


def test_nobody_who_was_sent_nothing_notices(model):
    def complete(place):
        body = {"prompt": [place + 5] * 9, "max_tokens": 400, "ignore_eos": True, "temperature": 0}
        reply = server.post(COMPLETIONS, **body)
        return reply["usage"]["completion_tokens"], reply["choices"][0]["text"][:40]

    def loads():
        return server.http.get("/server_info").json()["internal_states"]

    with Server(model, "--dp", 2, "--enable-metrics") as server, ThreadPoolExecutor(6) as pool:
        assert "Replicas  2 like this, cache_aware" in server.output
        assert all(load["num_steps"] for load in loads())  # both were warmed up
        expected = list(pool.map(complete, range(6)))
        server.post("/pause_generation", mode="in_place")
        replies = pool.map(complete, range(6))
        wait_until(lambda: [load["num_waiting"] for load in loads()] == [3, 3])
        metrics = server.metrics()
        assert (metrics["num_queue_reqs"], metrics["max_total_num_tokens"]) == (6, 2 * 8192)

        os.kill(victim := min(children_of(server)), signal.SIGSTOP)  # so that it finishes none
        resuming = server.send("/continue_generation")
        wait_until(lambda: server.metrics()["num_running_reqs"])
        os.kill(victim, signal.SIGKILL)
        with resuming:
            assert resuming.recv(4096).startswith(b"HTTP/1.1 200")
        for path in "/health", "/health_generate":
            assert server.http.get(path).status_code == 200
        assert list(replies) == expected

        wait_until(lambda: len(loads()) == 2, timeout_s=180)
        metrics = server.metrics()
        assert (metrics["worker_restarts_total"], metrics["num_retried_requests_total"]) == (1, 3)
        assert len(re.findall(r"replica_up.* 1.0", server.http.get("/metrics").text)) == 2
        assert list(pool.map(complete, range(6))) == expected
        assert server.http.post("/flush_cache?timeout=60").status_code == 200
        assert [load["free_tokens"] for load in loads()] == [8192, 8192]
