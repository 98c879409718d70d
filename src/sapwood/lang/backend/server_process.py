"""Starts and stops a server in another process."""

import errno
import os
import socket
import subprocess
import sys
import weakref
from typing import Any

from sapwood.engine.environment import child_environment
from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Failed
from sapwood.protocol.settings import ServerArgs

_EXIT_GRACE_S = 30.0
_LAST_PORT = 65535


class ServerProcess:
    """Runs `server/child.py`, until `stop()`, until this is collected, or until we exit."""

    def __init__(self, settings: ServerArgs) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sapwood.server.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=None if settings.log_level in ("debug", "info") else subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        self.pid = process.pid
        self.stop = weakref.finalize(self, _stop, process, ours, os.getpid())
        self._settings = settings
        self._channel = Channel(ours)

    def wait_until_ready(self, timeout_s: float) -> None:
        self._channel.connection.settimeout(timeout_s)
        try:
            self._channel.send(self._settings)
            failure: Failed | None = self._channel.receive(Failed | None)
        except TimeoutError:
            problem = f"the server was not ready after {timeout_s:g} s: raise launch_timeout"
            raise StartupError(problem) from None
        except (EOFError, OSError):
            raise StartupError("the server exited before it was ready") from None
        if failure:
            raise StartupError(failure.message)


def free_port(host: str, first: int) -> int:
    """The first port from `first` that nothing listens on. From 0, any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first, _LAST_PORT + 1):
        try:
            with socket.create_server((host, port), family=family) as listener:
                return int(listener.getsockname()[1])
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StartupError(f"cannot listen on {host!r} ({error}): change host") from None
    raise StartupError(f"no port from {first} up is free: change port")


def terminate_process(process: subprocess.Popen[Any]) -> None:
    """Stops a server and waits for it. Its worker goes with it."""
    process.terminate()
    try:
        process.wait(_EXIT_GRACE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _stop(process: subprocess.Popen[bytes], connection: socket.socket, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked copy leaves the server alone
        terminate_process(process)
        connection.close()
