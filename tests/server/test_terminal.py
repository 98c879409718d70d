"""`sapwood chat`, and the request that start-up offers for pasting."""

import io
import json
import os
import pty
import re
import select
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from sapwood.cli.conversation import message_of
from sapwood.cli.main import main
from tests.server.running import SMALL, children_of, environment, status_of, wait_until, worker_of

SHORT = ["--temperature", "0", "--max-tokens", "6"]
# Tests that run in a shell's background have SIGINT ignored, and a child would inherit that.
TAKE_TERMINAL = """
import os, signal, sys
os.login_tty(0)
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return main(["chat", *flags]), *capsys.readouterr()

    return run


class Terminal:
    """`sapwood chat` on a terminal of its own, where Ctrl-C is a signal to its whole group."""

    def __init__(self, *flags):
        self._screen, theirs = pty.openpty()
        command = [sys.executable, "-m", "sapwood", "chat", *map(str, flags)]
        self.process = subprocess.Popen(
            [sys.executable, "-c", TAKE_TERMINAL, *command], stdin=theirs, env=environment()
        )
        os.close(theirs)
        self.shown = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
        assert "Traceback" not in self.shown

    def type(self, keys, until):
        """Waits for output that matches `until`."""
        start = len(self.shown)
        os.write(self._screen, keys.encode())
        while not re.search(until, self.shown[start:]):
            assert select.select([self._screen], [], [], 180)[0], self.shown
            if not (data := os.read(self._screen, 4096)):
                raise OSError("the terminal has closed")  # which Linux raises by itself
            self.shown += data.decode(errors="replace")

    def leave(self, keys):
        """Reads until no process holds the terminal, and gives the exit status."""
        with suppress(OSError):
            self.type(keys, until="(?!)")
        return self.process.wait(60)


def test_the_offered_request_works_as_it_stands(server):
    (command,) = re.findall(r"(?m)^Try +(curl .*)", server.output)
    reply = subprocess.run(command, shell=True, capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["content"]


def test_chat_remembers_its_turns_until_they_are_cleared(server, chat):
    def answer(messages):
        reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=6)
        return reply["choices"][0]["message"]

    system, oak, ash = (
        {"role": role, "content": text}
        for role, text in [("system", "Be brief."), ("user", "oak"), ("user", "ash")]
    )
    first = answer([system, oak])
    wanted = [first, answer([system, oak, first, ash]), answer([system, ash])]
    assert wanted[1] != wanted[2]
    flags = ["--url", f"{server.url}/v1/", "--system", "Be brief.", *SHORT]
    printed = "".join(each["content"] + "\n" for each in wanted)
    assert chat("oak\n\nash\n/clear\nash\n/exit\nyew\n", *flags) == (0, printed, "")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--url {} --temperature -1", "temperature: "),
        ("--url {} --dtype half", "--dtype: has no effect with --url"),
        ("--url {}/nowhere", "nowhere"),
        ("--url grove", "--url: must be like"),
        ("--url http://127.0.0.1:abc", "--url: must be like"),
        ("--url http://[::1", "--url: must be like"),
        ("--url http://127.0.0.1:65536", "--url: must be like"),
        ("--url {} --api-key 森", "--api-key: must be strings of ASCII"),
        ("m --dtype int3", "--dtype: must be"),
        ("", "name a MODEL"),
    ],
)
def test_chat_fails_in_one_line(shared_server, chat, flags, cause):
    status, out, err = chat("oak\nash\n", *flags.format(shared_server.url).split())
    (line,) = err.splitlines()
    assert (status, out) == (1, "") and line.startswith("sapwood: ") and cause in line


def test_a_server_cannot_steer_the_terminal():
    body = json.dumps({"error": {"message": "a\x1b[2Jb\x9b\r\nc"}})
    assert message_of(RuntimeError(body), None) == "a[2Jb c"


def test_a_wrong_key_is_told_from_a_missing_one():
    error = RuntimeError('{"error": "Unauthorized"}')
    assert "needs its --api-key" in message_of(error, None)
    assert "refused that --api-key" in message_of(error, "acorn")


def test_help_and_quit_do_not_reach_the_model(shared_server, chat):
    status, out, err = chat("/help\n/quit\noak\n", "--url", shared_server.url, *SHORT)
    assert (status, out) == (0, "") and "/clear" in err


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])  # as the locale has it
def test_chat_stops_at_a_line_that_is_not_text(shared_server, monkeypatch, capsys, errors):
    piped = io.TextIOWrapper(io.BytesIO(b"oak\n\xff\nash\n"), "utf-8", errors)
    monkeypatch.setattr(sys, "stdin", piped)
    assert main(["chat", "--url", shared_server.url, *SHORT]) == 1
    out, err = capsys.readouterr()
    assert out and err == "sapwood: a line of the input is not valid utf-8: convert it\n"


def test_ctrl_c_stops_a_reply_and_then_the_chat(server):
    server.post("/pause_generation", mode="in_place")  # so that the reply cannot end first
    try:
        with Terminal("--url", server.url) as terminal:
            terminal.type("", until="> ")
            terminal.type("oak\n", until="oak")
            wait_until(lambda: server.load()["num_waiting"])
            terminal.type("\x03", until="> ")
            server.wait_for(num_running=0, num_waiting=0)
            assert terminal.leave("\x03") == 130
    finally:
        server.post("/continue_generation")


@pytest.mark.long
def test_ctrl_c_while_chat_loads_its_model_leaves_nothing_running(model):
    with Terminal(model, *SMALL) as terminal:
        (child,) = wait_until(lambda: children_of(terminal))
        server = SimpleNamespace(process=SimpleNamespace(pid=child))
        worker = wait_until(lambda: worker_of(server))
        assert terminal.leave("\x03") == 130
    wait_until(lambda: not status_of(child) and not status_of(worker))


@pytest.mark.long
def test_chat_loads_a_real_model_and_leaves_nothing_running(smollm):
    with Terminal(smollm, *SMALL, "--temperature", 0) as terminal:
        terminal.type("", until="> ")
        terminal.type("What is the capital of France?\n", until=r"(?s)Paris.*tokens in.*> ")
        (child,) = children_of(terminal)
        assert terminal.leave("\x04") == 0
    assert status_of(child) is None
