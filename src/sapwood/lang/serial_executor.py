"""Runs one state's steps in order, and lets others wait for what they produce."""

import asyncio
import threading
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class SerialExecutor:
    """Has a thread only while it has steps, so a state needs no closing.

    The first failure is final: it drops the steps that wait, and all that come later.
    """

    def __init__(self, use_thread: bool, error: BaseException | None = None) -> None:
        self.error = error
        self._use_thread = use_thread
        self._steps: deque[Callable[[], None]] = deque()  # the first is running
        self._changed = threading.Condition()
        self._listeners: set[Callable[[], object]] = set()
        self._thread: threading.Thread | None = None

    @property
    def is_idle(self) -> bool:
        return not self._steps

    def submit(self, step: Callable[[], None], *, is_quick: bool) -> None:
        """A quick step that has none before it runs here and now."""
        with self._changed:
            if self.error:
                return
            self._steps.append(step)
            if len(self._steps) > 1 or (self._use_thread and not is_quick and self._start()):
                return
        self._drain()

    def fail(self, error: BaseException, *, warns: bool) -> None:
        if self.error is None:
            self.error = error
            if warns:
                with suppress(Warning):  # where warnings are errors, `error` still tells of it
                    warnings.warn(f"a program failed: {describe(error)}", stacklevel=1)

    def notify(self) -> None:
        """Call after any change that a waiter may be waiting for."""
        with self._changed:
            self._changed.notify_all()
            for listener in self._listeners:
                with suppress(RuntimeError):  # its event loop has closed
                    listener()

    def wait_for(self, poll: Callable[[], T | None]) -> T:
        """Gives the first true result of `poll`."""
        with self._changed:
            while not (result := poll()):
                self._changed.wait()
            return result

    async def async_wait_for(self, poll: Callable[[], T | None]) -> T:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def listener() -> None:
            loop.call_soon_threadsafe(changed.set)

        try:
            while True:
                with self._changed:
                    if result := poll():
                        return result
                    self._listeners.add(listener)
                await changed.wait()
                changed.clear()
        finally:
            with self._changed:
                self._listeners.discard(listener)

    def join(self) -> None:
        """Waits until no step is left, and the thread has gone."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_idle)
            self._reap()

    def _reap(self) -> None:
        """Call with the lock held, while no thread has steps: one that is left is only exiting."""
        if self._thread:
            self._thread.join()
            self._thread = None

    def _start(self) -> bool:
        self._reap()
        thread = threading.Thread(target=self._drain, name="sapwood-state", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to spare, so the caller does the work
            return False
        self._thread = thread
        return True

    def _drain(self) -> None:
        has_more = True
        while has_more:
            try:
                self._steps[0]()
            except Exception as error:
                self.fail(error, warns=True)
            except BaseException as error:  # Ctrl-C, during a step in the caller's thread
                self.fail(error, warns=False)
                raise
            finally:
                with self._changed:
                    self._steps.popleft()
                    if self.error:
                        self._steps.clear()
                    has_more = bool(self._steps)
                    self.notify()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
