"""One rank's links to the others, and its end when one of them breaks. Loads no torch.

Rank 0 has a link to every other rank, and they have only that one. No rank outlives a link, so the
loss of any rank ends rank 0, and then the rest, even while they wait in a collective.
"""

import logging
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from msgspec import Struct

from sapwood.protocol.channel import Channel
from sapwood.protocol.messages import LOST_RANK, Failed
from sapwood.protocol.transfers import Loaded

logger = logging.getLogger(__name__)

GRACE_S = 0.5  # for word of why a rank has gone to be read, before its absence is acted on
_BROKEN = select.POLLHUP | getattr(select, "POLLRDHUP", 0)  # a TCP peer's close is only the latter


class Value(Struct, tag=True):
    """A rank's answer, or all of theirs."""

    value: Any = None


class Stop(Struct, tag=True):
    """The engine has shut down, and will start no other group."""


class BrokenGroup(BaseException):
    """The ranks are out of step for good. No `except Exception` may carry on from it."""


class RankGroup:
    def __init__(self, rank: int, size: int, links: list[Channel], address: str, home: str) -> None:
        """Other ranks reach this one at `address`, and this one reaches rank 0 at `home`."""
        self.rank = rank
        self.size = size
        self.address = address
        self.home = home
        self.on_loaded: Callable[[Loaded], None] = lambda _: None  # on rank 0, for the others'
        self._links = links
        self._answers: list[SimpleQueue[Any]] = [SimpleQueue() for _ in links]
        self._sending = threading.Lock()
        self._is_stopping = False

    def watch(self, on_failed: Callable[[Failed], None]) -> None:
        """From now on a broken link ends this process. `on_failed` learns a rank's last words."""
        if self.rank:
            threading.Thread(target=self._watch_first, daemon=True).start()
            return
        for index in range(len(self._links)):
            threading.Thread(target=self._read, args=(index, on_failed), daemon=True).start()

    def send(self, message: object) -> None:
        """From rank 0 to all others, or from another to rank 0."""
        with self._sending:
            for link in self._links:
                with suppress(OSError):  # its watcher is about to end the process
                    link.send(message)

    def receive(self, expected: Any) -> Any:
        """Rank 0's next message. Raises EOFError if that is to stop."""
        try:
            message = self._links[0].receive(expected | Stop)
        except (EOFError, OSError):
            _leave()
        if isinstance(message, Stop):
            raise EOFError("the engine has shut down")
        return message

    def answers(self) -> list[Any]:
        """On rank 0: the next `Value` of each other rank."""
        return [queue.get() for queue in self._answers]

    def share(self, value: Any = None) -> list[Any]:
        """Every rank's plain value. Unlike a collective, it waits as long as they all live."""
        if self.rank:
            self.send(Value(value))
            return list(self.receive(Value).value)
        values = [value, *self.answers()]
        self.send(Value(values))
        return values

    def stop(self) -> None:
        """For rank 0, as it exits. It does not wait for a rank that has stopped reading."""
        self._is_stopping = True
        sender = threading.Thread(target=self.send, args=(Stop(),), daemon=True)
        sender.start()
        sender.join(GRACE_S)

    def _read(self, index: int, on_failed: Callable[[Failed], None]) -> None:
        try:
            link = self._links[index]
            while not isinstance(message := link.receive(Value | Loaded | Failed), Failed):
                if isinstance(message, Loaded):
                    self.on_loaded(message)
                else:
                    self._answers[index].put(message.value)
            on_failed(Failed(f"rank {index + 1}: {message.message}"))
        except (EOFError, OSError):
            if not self._is_stopping:
                logger.error("Rank %d has gone, and the other ranks stop with it.", index + 1)
        finally:
            if not self._is_stopping:
                _leave()

    def _watch_first(self) -> None:
        poller = select.poll()
        poller.register(self._links[0].connection, _BROKEN)
        poller.poll()
        time.sleep(GRACE_S)
        _leave()


def _leave() -> NoReturn:
    os._exit(LOST_RANK)
