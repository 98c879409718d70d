"""Helpers that SGLang's scripts and notebooks import."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from sapwood.lang.backend.http import HttpClient, StatusError
from sapwood.lang.backend.native import DeltaReader
from sapwood.lang.backend.server_process import free_port, terminate_process

__all__ = [
    "async_stream_and_merge",
    "launch_server_cmd",
    "print_highlight",
    "stream_and_merge",
    "terminate_process",
    "wait_for_server",
]

_POLL_S = 0.2
_HEALTH_TIMEOUT_S = 5.0


def launch_server_cmd(
    command: str, host: str = "127.0.0.1", port: int | None = None
) -> tuple[subprocess.Popen[bytes], int]:
    """Runs a server's command line with `--port` added: the one given, or one free on `host`.

    It may start with NAME=value words. No shell reads it, and `python` means this interpreter.
    """
    words = shlex.split(command.replace("\\\n", " "))
    environment = dict(os.environ)
    while words and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0], re.DOTALL)):
        environment[assignment[1]] = assignment[2]
        del words[0]
    if not words:
        raise ValueError("command: is empty")
    if words[0] in ("python", "python3"):
        words[0] = sys.executable
    port = port or free_port(host, 0)
    return subprocess.Popen([*words, "--port", str(port)], env=environment), port


def wait_for_server(
    base_url: str, timeout: float | None = None, process: subprocess.Popen[Any] | None = None
) -> None:
    """Raises TimeoutError after `timeout` seconds, or RuntimeError as soon as `process` exits."""
    connection = HttpClient(base_url, min(timeout or _HEALTH_TIMEOUT_S, _HEALTH_TIMEOUT_S))
    start_s = time.monotonic()
    while True:
        with suppress(OSError, StatusError):
            connection.call("GET", "/health")
            return
        if process and process.poll() is not None:
            raise RuntimeError(f"the server exited with status {process.returncode}")
        if timeout is not None and time.monotonic() - start_s > timeout:
            raise TimeoutError(f"{base_url} was not ready after {timeout:g} s")
        time.sleep(_POLL_S)


def stream_and_merge(llm: Any, prompt: str, sampling_params: dict[str, Any] | None) -> str:
    """Streams from an `Engine`, and returns the whole text."""
    deltas = map(DeltaReader().read, llm.generate(prompt, sampling_params, stream=True))
    return "".join(text for text, _ in deltas)


async def async_stream_and_merge(
    llm: Any, prompt: str, sampling_params: dict[str, Any] | None
) -> AsyncIterator[str]:
    """Streams from an `Engine`, and gives each new piece of the text."""
    reader = DeltaReader()
    async for reply in await llm.async_generate(prompt, sampling_params, stream=True):
        if text := reader.read(reply)[0]:
            yield text


def print_highlight(text: object) -> None:
    print(text)
