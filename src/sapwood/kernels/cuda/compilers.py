"""Compiles Triton's kernels on every core.

Its front end is Python, so threads would mostly wait for each other. Forked processes fill its
cache on disk instead. They inherit the kernels and their arguments, and never touch the card.
"""

import gc
import hashlib
import os
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import triton
from triton.runtime.cache import get_cache_manager

_MAX_PROCESSES = 16  # each takes a few hundred MB

_Job = Callable[[], Any]


class ForkedCompileMode(triton.AsyncCompileMode):
    """What Triton is asked to warm up inside, it compiles at the end."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(submit=lambda job: Future()))
        self._jobs: dict[str, tuple[_Job, Future[Any]]] = {}

    def submit(self, key: str, job: _Job, remember: Callable[[Any], None], *others: Any) -> Any:
        kernel = super().submit(key, job, remember, *others)
        self._jobs[key] = job, kernel.future
        remember(kernel)  # or Triton 3.6 would work out the key again for every layer
        return kernel

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if error is None:
                _run_forked([job for key, (job, _) in self._jobs.items() if not _is_cached(key)])
                for job, future in self._jobs.values():  # one that failed there fails here too
                    future.set_result(job())
        finally:
            for _, future in self._jobs.values():
                if future.cancel():
                    future.set_running_or_notify_cancel()
            self.ignore_errors = True
            super().__exit__(kind, error, traceback)


def _is_cached(key: str) -> bool:
    folder = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()).cache_dir
    return any(Path(folder).glob("__grp__*"))


def _run_forked(jobs: list[_Job]) -> None:
    """Their numbers wait in a closed pipe, so no process ever waits for another."""
    numbers, writer = os.pipe()
    os.write(writer, array("H", range(len(jobs))))
    os.close(writer)
    parent, count = os.getpid(), min(len(jobs), os.cpu_count() or 1, _MAX_PROCESSES)
    children = [os.fork() or _work(jobs, numbers, parent) for _ in range(count)]
    os.close(numbers)
    for child in children:
        os.waitpid(child, 0)


def _work(jobs: list[_Job], numbers: int, parent: int) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage may hold the card's memory
        while os.getppid() == parent and (number := os.read(numbers, 2)):
            jobs[array("H", number)[0]]()
    finally:
        os._exit(0)
