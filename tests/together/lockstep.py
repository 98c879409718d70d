"""A real engine whose worker steps only when told to, so that a seed fixes every batch."""

import gc
import os
import socket
import threading
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from unittest import mock

from sapwood.engine.core import Core
from sapwood.protocol.channel import Channel
from sapwood.protocol.messages import Call, Events
from sapwood.worker.drafts.speculator import Costs, Speculator
from sapwood.worker.serve import rank_calls, serve
from sapwood.worker.startup.build import start_worker
from tests.scheduler.audit import audit


class _Held:
    """A worker as `serve` sees it: always waiting for a command."""

    is_idle = True

    def __init__(self, worker):
        self._worker = worker

    def __getattr__(self, name):
        return getattr(self._worker, name)


class _WorkerThread:
    """Stands in for `WorkerProcess`."""

    pid, age_s, is_inherited = os.getpid(), 0.0, False

    def __init__(self, settings):
        self.channel, self._theirs = map(Channel, socket.socketpair())
        self._started, self._error = threading.Event(), None
        self._thread = threading.Thread(target=self._run, args=[settings], daemon=True)
        self._thread.start()

    def wait_until_ready(self):
        self._started.wait()
        if self._error:
            raise self._error
        return self._info

    def describe_exit(self):
        return f"the worker raised {self._error!r}"

    def stop(self):
        with suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    kill = stop

    def _run(self, settings):
        try:
            worker, self._info = start_worker(settings)
            worker.overlap = not settings.disable_overlap_schedule  # on a CPU too
            if speculator := worker.speculator:  # as if drafts were cheap, so that many are made
                speculator.drafters[-1].token_cost = 0.0
                worker.speculator = Speculator(speculator.drafters, Costs(1 / 128, 0.01), 6)
            self._started.set()
            calls = rank_calls(worker.runner, settings) | {"step": lambda: self._step(worker)}
            with suppress(EOFError, OSError):
                serve(_Held(worker), self._theirs, calls)
        except BaseException as error:
            self._error = error
            raise
        finally:
            self._started.set()
            self._theirs.connection.close()

    def _step(self, worker):
        wait([future for _, future in worker._compiling.values()])
        if worker.tiers:
            _finish_copies(worker.tiers)
        if not worker.is_idle and (events := worker.step()):
            self._theirs.send(Events(events))
        audit(worker.scheduler)


def _finish_copies(tiers):
    mover = tiers._mover
    mover.stores.finish_writes()
    mover._demoter.submit(int).result()
    while tiers._reports.qsize() < sum(x.is_sent for x in tiers.traffic.fetcher.loads.values()):
        tiers.wait()
    tiers._patience_s = 60.0  # for the step's searches


@contextmanager
def running(settings):
    """Gives the core, and a function that lets a step pass.

    Ranks are processes, which step freely. They answer a call between two steps.
    """
    if settings.tp_size > 1:
        core, call = Core(settings), Call("load")
    else:
        with mock.patch("sapwood.engine.core.WorkerProcess", _WorkerThread):
            core, call = Core(settings), Call("step")
    try:
        yield core, lambda: core.supervisor.call(call)
    finally:
        core.shutdown()
        gc.unfreeze()  # `serve` froze this whole process
