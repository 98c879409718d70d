"""Starts and stops a worker: a process for each of this machine's ranks."""

import os
import signal
import socket
import time
from contextlib import ExitStack

from sapwood.engine.environment import child_environment
from sapwood.engine.replicas.child import Child, lone_child
from sapwood.kernels.cpu.threads import count_threads
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import LOST_RANK, Failed, Ready, WorkerInfo
from sapwood.protocol.settings import ModelSettings


class WorkerProcess:
    """The channel and the pid are the first rank's. No rank outlives that one."""

    def __init__(self, settings: ModelSettings) -> None:
        """Returns at once, while the worker loads the model."""
        self._began_s = time.monotonic()
        self._parent_pid = os.getpid()
        self._is_group = settings.tp_size > 1
        self.children = _start_ranks(settings)
        self.channel = self.children[0].channel

    @property
    def pid(self) -> int:
        return self.children[0].process.pid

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
        """Call once a rank's channel has closed."""
        statuses = self._reap()
        causes = [(rank, each) for rank, each in statuses.items() if each not in (0, LOST_RANK)]
        if not causes and LOST_RANK in statuses.values():
            return "the worker lost one of its ranks"
        rank, status = causes[0] if causes else (0, 0)
        who = f"the worker's rank {rank}" if self._is_group else "the worker"
        if status == -signal.SIGKILL:
            return f"{who} was killed (SIGKILL, perhaps for want of memory)"
        if status < 0:
            return f"{who} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"{who} exited with status {status}"

    def kill(self) -> None:
        for child in self.children:
            child.process.kill()
        self.stop()

    def stop(self) -> None:
        """Also wakes the threads that wait on the channel."""
        self.children[0].hang_up()
        self._reap()

    def _reap(self) -> dict[int, int]:
        """Exit statuses by rank. Rank 0 goes first, so that it can dismiss other machines."""
        first, *others = self.children
        if first.rank:
            first.hang_up()
        first.reap()
        for child in others:
            child.hang_up()
        statuses = {child.rank: child.reap() for child in self.children}
        for child in others:
            child.channel.connection.close()
        return statuses


def _start_ranks(settings: ModelSettings) -> list[Child]:
    if settings.tp_size == settings.dp_size == 1:
        (child := lone_child()).begin(settings)
        return [child]
    count, environment = settings.tp_size // settings.nnodes, child_environment()
    if (num_sharing := count * settings.dp_size) > 1:
        environment.setdefault("OMP_NUM_THREADS", str(max(1, count_threads() // num_sharing)))
    links: list[list[socket.socket]] = [[] for _ in range(count)]
    children = []
    with ExitStack() as closing:
        for index in range(1, count) if settings.node_rank == 0 else ():
            for each, end in zip((0, index), socket.socketpair(), strict=True):
                links[each].append(closing.enter_context(end))
                end.settimeout(None)
        for index in range(count):
            own = settings.replace(base_gpu_id=settings.base_gpu_id + index * settings.gpu_id_step)
            rank = settings.node_rank * count + index
            children.append(child := Child(environment, rank, links[index]))
            child.begin(own)
    return children
