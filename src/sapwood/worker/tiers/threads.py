"""Work on other threads, whose faults would otherwise go unseen."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


def start(
    threads: ThreadPoolExecutor, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> Future[T]:
    future = threads.submit(work, *args, **kwargs)
    future.add_done_callback(_log_fault)
    return future


def _log_fault(future: Future[T]) -> None:
    if not future.cancelled() and (error := future.exception()):
        logger.error("A copy between the cache's tiers failed.", exc_info=error)
