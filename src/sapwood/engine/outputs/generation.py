"""The caller's handle on a running job."""

import asyncio
import contextlib
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import WorkerError

Waiter = asyncio.Future[None] | threading.Event


class NewsSource(Protocol):
    """A choice, as its mailbox sees it."""

    index: int

    def take(self) -> Delta: ...


class Mailbox:
    """Where the thread that reads the worker leaves word of choices that have news.

    It lists choices, not deltas, so a slow caller finds one longer delta for each.
    """

    def __init__(self, num_choices: int) -> None:
        self.lock = threading.Lock()  # guards the mailbox and its choices
        self.is_closed = False  # its reader has left
        self._num_unfinished = num_choices
        self._begun: set[int] = set()  # the choices of which the reader has had something
        self._ready: dict[NewsSource, None] = {}  # an ordered set
        self._waiter: Waiter | None = None
        self._failure: str | None = None
        self._drops_news = False  # rather than give it ahead of the failure

    def post(self, choice: NewsSource) -> Waiter | None:
        """Call with the lock held. Returns whom to wake."""
        self._ready[choice] = None
        waiter, self._waiter = self._waiter, None
        return waiter

    def post_finished(self, choices: Sequence[NewsSource]) -> None:
        """For those that need nothing of a worker, before anyone can wait."""
        with self.lock:
            self._ready.update(dict.fromkeys(choices))

    def withdraw(self, choices: Sequence[NewsSource]) -> bool:
        """Takes back all news of them, unless the reader has had some."""
        with self.lock:
            if self.is_closed or any(choice.index in self._begun for choice in choices):
                return False
            for choice in choices:
                self._ready.pop(choice, None)
        return True

    def fail(self, reason: str, *, drops_news: bool = False) -> None:
        with self.lock:
            self._failure = self._failure or reason
            self._drops_news |= drops_news
            waiter, self._waiter = self._waiter, None
        wake([waiter] if waiter else [])

    def collect(self, deltas: deque[Delta], new_waiter: Callable[[], Waiter]) -> Waiter | None:
        """Adds the news to `deltas`. If there is none yet, returns what to wait for."""
        with self.lock:
            if self._ready and not self._drops_news:
                for choice in self._ready:
                    deltas.append(delta := choice.take())
                    self._begun.add(choice.index)
                    self._num_unfinished -= delta.finish is not None
                self._ready.clear()
            elif self._num_unfinished:
                if self._failure:
                    raise WorkerError(self._failure)
                self._waiter = new_waiter()
                return self._waiter
        return None


class Generation:
    """Iterates, with `for` or `async for`, over the deltas of a job's choices, for one reader.

    Closing it or dropping it aborts the choices that are unfinished.
    """

    def __init__(self, mailbox: Mailbox, abort: Callable[[], None], owner: object) -> None:
        self._mailbox = mailbox
        self._deltas: deque[Delta] = deque()
        self._abort = weakref.finalize(self, abort)
        self._owner = owner  # the worker stops when its owner is collected

    def close(self) -> None:
        self._abort()

    def results(self) -> list[Delta]:
        """Waits for a job that does not stream, and gives its choices in order."""
        with self:
            return sorted(self, key=lambda delta: delta.index)

    async def async_results(self) -> list[Delta]:
        with self:
            return sorted([delta async for delta in self], key=lambda delta: delta.index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        while not self._deltas:
            waiter = self._mailbox.collect(self._deltas, threading.Event)
            if isinstance(waiter, threading.Event):
                waiter.wait()
            elif not self._deltas:
                raise StopIteration
        return self._deltas.popleft()

    async def __anext__(self) -> Delta:
        if not await self.has_next():
            raise StopAsyncIteration
        return self._deltas.popleft()

    async def has_next(self) -> bool:
        """Waits for a delta or the end, and takes nothing."""
        while not self._deltas:
            waiter = self._mailbox.collect(self._deltas, asyncio.Future)
            if not isinstance(waiter, asyncio.Future):
                break
            await waiter
        return bool(self._deltas)


def wake(waiters: list[Waiter]) -> None:
    """Crosses to each event loop once, however many of its streams have news."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        else:
            by_loop[waiter.get_loop()].append(waiter)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():  # else cancelled
            future.set_result(None)
