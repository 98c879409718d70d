"""`python -m sapwood.worker FD [RANK LINK_FD ...]`: one rank of a worker.

Rank 0 serves the engine at the other end of that socket. The links lead to this machine's other
ranks, or from those to rank 0. Without a rank it is alone, and gets ready before its settings come.
"""

import gc
import importlib
import logging
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.logs import log_to_stderr
from sapwood.protocol.messages import Failed, Joined, Ready
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.ranks.group import GRACE_S, BrokenGroup, RankGroup
from sapwood.worker.ranks.meeting import meet

logger = logging.getLogger("sapwood.worker")


class _Process:
    def __init__(self, descriptor: int, rank: int | None = None, *links: int) -> None:
        self._channel, *self._links = (
            Channel(socket.socket(fileno=each)) for each in (descriptor, *links)
        )
        self._rank, self._is_alone = rank or 0, rank is None
        self._group: RankGroup | None = None
        self._is_ready = False

    def run(self) -> NoReturn:
        threading.Thread(target=self._exit_on_hangup, daemon=True).start()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's chatter
        try:
            if self._is_alone:
                with _uncollected():
                    importlib.import_module("sapwood.worker.startup.build")
            self._work(self._channel.receive(ModelSettings))
        except (EOFError, BrokenPipeError):
            self._exit()
        except StartupError as error:
            failure = Failed(str(error))
        except (Exception, BrokenGroup) as error:
            if self._group:  # if a rank has died, that is the news, and not a collective's error
                time.sleep(GRACE_S)
            logger.exception(f"Rank {self._rank} failed." if self._group else "The worker failed.")
            failure = Failed(f"{type(error).__name__}: {error}".splitlines()[0])
        if self._group and self._rank:
            self._group.send(failure)
        with suppress(OSError):
            self._channel.send(failure)
        os._exit(1)

    def _work(self, settings: ModelSettings) -> NoReturn:
        log_to_stderr(settings.log_format, "%(message)s")
        # A warning at start-up says that something asked for is not in effect, so it always shows.
        level = logging.getLevelNamesMapping()[settings.log_level.upper()]
        logging.getLogger("sapwood").setLevel(min(level, logging.WARNING))
        if settings.dist_init_addr and settings.nnodes == 1 and self._rank == 0:
            logger.warning("--dist-init-addr is not used: on one machine, ranks need no address")
        # All that loads torch is imported late, so that the seconds it takes are watched too.
        with _uncollected():
            if settings.tp_size > 1:
                settings = self._meet(settings)
            from sapwood.models.config import read_config
            from sapwood.models.resident import keep_freed_memory
            from sapwood.worker.serve import rank_calls, serve
            from sapwood.worker.startup.build import start_executor, start_worker

        if self._rank:
            logging.getLogger("sapwood").setLevel(logging.ERROR)  # rank 0 has the same to say
            executor, _ = start_executor(settings, read_config(settings), None, self._group)
            calls = rank_calls(executor.runner, settings)
            keep_freed_memory()
            executor.follow(calls, on_joined=lambda: self._channel.send(Joined()))
        worker, info = start_worker(settings, group=self._group)
        keep_freed_memory()
        calls = worker.executor.on_every_rank(rank_calls(worker.runner, settings))
        if self._group:
            self._group.send(Joined())
        logging.getLogger("sapwood").setLevel(level)
        self._is_ready = True
        self._channel.send(Ready(info))
        serve(worker, self._channel, calls)

    def _meet(self, settings: ModelSettings) -> ModelSettings:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # the store's chatter
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")  # a stack trace for each collective
        if settings.nnodes > 1 and self._rank == 0:
            from sapwood.models.config import read_config

            read_config(settings)  # so that a refusal need not wait for the other machines
        self._group, settings = meet(settings, self._rank, self._links)
        self._group.watch(self._pass_on)
        return settings

    def _pass_on(self, failure: Failed) -> None:
        """Once it serves, the main thread may be in the middle of a message."""
        if self._is_ready:
            logger.error("The worker stops, after a failure of %s", failure.message)
        else:
            self._channel.send(failure)

    def _exit_on_hangup(self) -> NoReturn:
        """The worker dies with its engine, even in the middle of a download or a step."""
        poller = select.poll()
        poller.register(self._channel.connection, select.POLLHUP)
        poller.poll()
        self._exit()

    def _exit(self) -> NoReturn:
        if self._group and self._rank == 0:
            self._group.stop()
        os._exit(0)


@contextmanager
def _uncollected() -> Iterator[None]:
    """What imports make lasts, and searching it for garbage takes a third of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    _Process(*map(int, sys.argv[1:])).run()
