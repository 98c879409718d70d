"""Work that nobody waits for, whose faults would otherwise go unseen."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec

logger = logging.getLogger(__name__)

P = ParamSpec("P")


def start(
    threads: ThreadPoolExecutor, work: Callable[P, None], *args: P.args, **kwargs: P.kwargs
) -> Future[None]:
    future = threads.submit(work, *args, **kwargs)
    future.add_done_callback(_log_fault)
    return future


def _log_fault(future: Future[None]) -> None:
    if error := future.exception():
        logger.error("A copy between the cache's tiers failed.", exc_info=error)
