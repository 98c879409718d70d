"""Two machines: network namespaces that the test makes, joined by a cable and to nothing else."""

import ctypes
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.ranks.asking import GREEDY, LONG, PROMPTS, start
from tests.server.running import Server, children_of, status_of, wait_until

FIRST = "192.0.2.1", 5000
GROUP = "--tp-size", 4, "--nnodes", 2, "--dist-init-addr", "{}:{}".format(*FIRST)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def machines():
    names = [f"sapwood-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as undoing:
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("needs iproute2, and the right to make network namespaces")
            undoing.callback(ip, "netns", "delete", name)
        peer = "peer", "name", "cable", "netns", names[1]
        ip("-n", names[0], "link", "add", "cable", "type", "veth", *peer)
        for index, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{index}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        yield names


@contextmanager
def on(machine):
    """This thread's new sockets and processes belong to that namespace."""
    setns = ctypes.CDLL(None).setns
    with (
        Path("/proc/thread-self/ns/net").open() as home,
        Path("/run/netns", machine).open() as there,
    ):
        assert setns(there.fileno(), 0) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), 0) == 0


def test_two_machines_serve_survive_losses_and_stop(llama, machines):
    with start(llama, skip_tokenizer_init=True) as engine:
        expected = [reply["output_ids"] for reply in engine.generate(None, GREEDY, PROMPTS)]

    def second(*flags):
        with on(machines[1]):
            node = Server(llama, *GROUP, "--node-rank", 1, *flags)
        stopping.callback(node.stop)
        return node

    def answers():
        response = first.http.post("/generate", json=body)
        return response.status_code == 200 and [reply["output_ids"] for reply in response.json()]

    def interrupt(harm):
        ranks = children_of(node)
        long = {"input_ids": [5], "sampling_params": LONG, "stream": True}
        with first.http.stream("POST", "/generate", json=long) as response:
            lines = response.iter_lines()
            next(lines)
            harm(ranks)
            assert "lost one of its ranks" in "".join(lines)
        wait_until(lambda: not any(map(status_of, ranks)))

    body = {"input_ids": PROMPTS, "sampling_params": GREEDY}
    with ExitStack() as stopping, on(machines[0]):
        first = Server(llama, *GROUP, "--skip-tokenizer-init")
        stopping.callback(first.stop)
        mistaken = second("--tp-size", 2)
        assert mistaken.process.wait(180) != 0
        assert "the first machine has --tp-size 4" in mistaken.output
        with socket.create_connection(FIRST) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        node = second("--chunked-prefill-size", 64)
        first.__enter__()
        assert answers() == expected
        assert "--chunked-prefill-size differs" in node.output

        interrupt(lambda ranks: os.kill(ranks[-1], signal.SIGKILL))
        assert wait_until(answers, 300) == expected

        interrupt(lambda _: ip("-n", machines[1], "link", "set", "cable", "down"))
        ip("-n", machines[1], "link", "set", "cable", "up")
        assert wait_until(answers, 300) == expected

        first.stop()
        assert node.process.wait(60) == 0
        assert node.output.count("Joined") == 3
