"""One process of a worker, which cannot outlive the process that starts it."""

import contextlib
import fcntl
import io
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator, Sequence

from sapwood.engine.environment import child_environment
from sapwood.protocol.channel import Channel
from sapwood.protocol.settings import ModelSettings

_EXIT_GRACE_S = 5.0
_KILL_GRACE_S = 30.0

_early: list["Child"] = []


class Child:
    """It exits when its channel closes, and is killed if this process ends first."""

    def __init__(
        self, environment: dict[str, str], rank: int | None, links: Sequence[socket.socket] = ()
    ) -> None:
        """One without a rank is alone, and so imports all it needs before it is told to `begin`."""
        self.rank = rank or 0
        ours, theirs = socket.socketpair()
        their_lifeline, our_lifeline = os.pipe()
        self._cut_lifeline = weakref.finalize(self, os.close, our_lifeline)
        self._cut_lifeline.atexit = False  # until the exit itself, an orderly stop may follow
        with theirs, io.FileIO(their_lifeline):
            descriptors = [link.fileno() for link in links]
            arguments = map(str, (theirs.fileno(), *[rank] * (rank is not None), *descriptors))
            self.process = subprocess.Popen(
                # -P keeps the current folder off the path: a file there cannot shadow a module.
                [sys.executable, "-P", "-m", "sapwood.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), their_lifeline, *descriptors],
                env=environment,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
            _kill_on_hangup(their_lifeline, self.process.pid)
        ours.settimeout(None)  # whatever `socket.setdefaulttimeout` says
        self.channel = Channel(ours)

    def begin(self, settings: ModelSettings) -> None:
        with contextlib.suppress(OSError):  # its exit status says what became of it
            self.channel.send(settings)

    def hang_up(self) -> None:
        """Also wakes the threads that wait on the channel."""
        with contextlib.suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_RDWR)

    def reap(self) -> int:
        """Its exit status. It is killed if it lingers."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self.process.wait(_EXIT_GRACE_S)
            self.process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a device's driver can hold it
                return self.process.wait(_KILL_GRACE_S)
            return -signal.SIGKILL
        finally:
            self._cut_lifeline()


@contextlib.contextmanager
def head_start() -> Iterator[None]:
    """Starts the next `lone_child` now, so that it imports PyTorch while this one gets ready."""
    _early.append(Child(child_environment(), rank=None))
    try:
        yield
    finally:
        while _early:
            (unused := _early.pop()).process.kill()
            unused.reap()
            unused.channel.connection.close()


def lone_child() -> Child:
    """For a worker of one rank that has the machine to itself."""
    return _early.pop() if _early else Child(child_environment(), rank=None)


def _kill_on_hangup(pipe: int, pid: int) -> None:
    """Has Linux kill the process once nobody can write to the pipe, even if it is stuck.

    PR_SET_PDEATHSIG would not do: it fires when the starting thread ends.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
