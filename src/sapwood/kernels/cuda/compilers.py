"""Compiles Triton's kernels on every core.

Its front end is Python, so threads would mostly wait for each other. Forked processes fill its
cache on disk instead. They inherit the kernels and their arguments, and never touch the card.
"""

import gc
import hashlib
import os
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import triton
from triton.runtime.cache import get_cache_manager

from sapwood.kernels.cpu.threads import count_cores

_MAX_PROCESSES = 16  # each takes a few hundred MB


@dataclass
class _LazyFuture:
    """Whoever wants its result does the job."""

    job: Callable[[], Any]

    def result(self) -> Any:
        return self.job()


class ForkedCompileMode(triton.AsyncCompileMode):  # type: ignore[misc]
    """What Triton is asked to warm up inside, it compiles at the end."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(submit=_LazyFuture))
        self._kernels: dict[str, Any] = {}

    def submit(self, key: str, job: Any, remember: Callable[[Any], None], *others: Any) -> Any:
        kernel = self._kernels[key] = super().submit(key, job, remember, *others)
        remember(kernel)  # or Triton 3.6 would work out the key again for every layer
        return kernel

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.raw_futures.clear()  # for which Triton would wait
        super().__exit__(kind, error, traceback)
        if error is None:
            _run_forked([x.result for key, x in self._kernels.items() if not _is_cached(key)])
            for kernel in self._kernels.values():  # one that failed there fails here too
                kernel.result()


def _is_cached(key: str) -> bool:
    folder = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()).cache_dir
    return any(Path(folder).glob("__grp__*"))


def _run_forked(jobs: list[Callable[[], Any]]) -> None:
    """Their numbers wait in a closed pipe, so no process ever waits for another."""
    numbers, writer = os.pipe()
    os.write(writer, array("H", range(len(jobs))))
    os.close(writer)
    parent, count = os.getpid(), min(len(jobs), count_cores(), _MAX_PROCESSES)
    children: list[int] = []
    with suppress(OSError):  # no room for more: what no child compiles, the parent will
        while len(children) < count:
            children.append(os.fork() or _work(jobs, numbers, parent))
    os.close(numbers)
    for child in children:
        os.waitpid(child, 0)


def _work(jobs: list[Callable[[], Any]], numbers: int, parent: int) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage may hold the card's memory
        while os.getppid() == parent and (number := os.read(numbers, 2)):
            jobs[array("H", number)[0]]()
    finally:
        os._exit(0)
