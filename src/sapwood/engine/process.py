"""Starts and stops the worker's process."""

import contextlib
import fcntl
import io
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import sapwood
from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Failed, Ready, WorkerInfo
from sapwood.protocol.settings import Settings

_EXIT_GRACE_S = 5.0
_KILL_GRACE_S = 30.0


class WorkerProcess:
    """The worker exits when its channel closes, so it cannot outlive this process."""

    def __init__(self, settings: Settings) -> None:
        """Returns at once, while the worker loads the model."""
        ours, theirs = socket.socketpair()
        their_lifeline, our_lifeline = os.pipe()
        self._cut_lifeline = weakref.finalize(self, os.close, our_lifeline)
        self._cut_lifeline.atexit = False  # until the exit itself, an orderly stop may follow
        self._began_s = time.monotonic()
        with theirs, io.FileIO(their_lifeline):
            self._process = subprocess.Popen(
                # -P keeps the current folder off the path: a file there cannot shadow a module.
                [sys.executable, "-P", "-m", "sapwood.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), their_lifeline],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
            _kill_on_hangup(their_lifeline, self._process.pid)
        ours.settimeout(None)  # whatever `socket.setdefaulttimeout` says
        self.channel = Channel(ours)
        self._parent_pid = os.getpid()
        with contextlib.suppress(OSError):  # `wait_until_ready` says what became of it
            self.channel.send(settings.without_secrets())

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._began_s

    @property
    def is_inherited(self) -> bool:
        """Whether this is a copy in a forked child, which must leave the worker alone."""
        return os.getpid() != self._parent_pid

    def wait_until_ready(self, timeout_s: float | None = None) -> WorkerInfo:
        self.channel.connection.settimeout(timeout_s)
        try:
            report: Ready | Failed = self.channel.receive(Ready | Failed)
        except TimeoutError:
            raise StartupError(f"the worker was not ready after {timeout_s:.0f} s") from None
        except EOFError:
            raise StartupError(f"{self.describe_exit()} before it was ready") from None
        self.channel.connection.settimeout(None)
        if isinstance(report, Failed):
            raise StartupError(report.message)
        return report.info

    def describe_exit(self) -> str:
        """Call once the channel has closed."""
        status = self._reap()
        if status == -signal.SIGKILL:
            return "the worker was killed (SIGKILL, perhaps for want of memory)"
        if status < 0:
            return f"the worker was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the worker exited with status {status}"

    def kill(self) -> None:
        self._process.kill()
        self.stop()

    def stop(self) -> None:
        """Also wakes the threads that wait on the channel."""
        with contextlib.suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_RDWR)
        self._reap()
        self._cut_lifeline()

    def _reap(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_GRACE_S)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a device's driver can hold it
            return self._process.wait(_KILL_GRACE_S)
        return -signal.SIGKILL


def _kill_on_hangup(pipe: int, pid: int) -> None:
    """Has Linux kill the process once nobody can write to the pipe, even if it is stuck.

    PR_SET_PDEATHSIG would not do: it fires when the starting thread ends.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def child_environment() -> dict[str, str]:
    """Makes the worker import this same Sapwood, even if it is not installed."""
    environment = dict(os.environ)
    root = Path(sapwood.__file__).resolve().parents[1]
    if root.name not in (
        "site-packages",
        "dist-packages",
    ):  # those must follow the standard library
        paths = [str(root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
