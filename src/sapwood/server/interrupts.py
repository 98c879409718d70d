"""Gives SIGINT and SIGTERM one way out, through the `finally` that stops the worker."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_RETRY_S = 0.01


@contextmanager
def interrupting() -> Iterator[None]:
    """Either raises KeyboardInterrupt, but not amid an import. There it could leave Python's import
    lock held, and every other thread that imports would wait for ever."""
    if threading.current_thread() is not threading.main_thread():
        yield  # signals belong to whoever owns the main thread
        return
    depth = _import_depth(sys._getframe())  # a module may start a server as it is imported

    def interrupt(number: int, frame: FrameType | None) -> None:
        if _import_depth(frame) <= depth:
            raise KeyboardInterrupt
        threading.Timer(_RETRY_S, signal.pthread_kill, [threading.get_ident(), number]).start()

    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with ExitStack() as restoring:
        for number in [signal.SIGTERM, signal.SIGINT] if is_usual else [signal.SIGTERM]:
            restoring.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _import_depth(frame: FrameType | None) -> int:
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return sum(file.startswith("<frozen importlib") for file in files)
