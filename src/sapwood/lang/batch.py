"""Runs one program over many arguments, with a bounded number of threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from sapwood.engine.api.progress import progress
from sapwood.lang.interpreter import ProgramState

Item = TypeVar("Item")

# A slow program holds up the results behind it, but not the threads until they are this far on.
STATES_AHEAD_PER_THREAD = 16


def thread_count(num_threads: int | str, num_items: int) -> int:
    if num_threads == "auto":
        num_threads = max(96, 16 * (os.cpu_count() or 1))
    if not isinstance(num_threads, int) or num_threads < 1:
        raise ValueError(f'num_threads: must be "auto" or at least 1, not {num_threads!r}')
    return min(num_threads, num_items)


def run_in_order(
    run: Callable[[Item], ProgramState], items: Sequence[Item], num_threads: int, shows_bar: bool
) -> Iterator[ProgramState]:
    """Gives finished states. Closing it, or an exception in a body, cancels the unstarted ones."""
    with progress(len(items), shows_bar) as advance:

        def finish(item: Item) -> ProgramState:
            state = run(item)
            state.sync()
            advance(None)
            return state

        if num_threads == 1:
            yield from map(finish, items)
            return
        pool = ThreadPoolExecutor(num_threads, "sapwood-batch")
        started: deque[Future[ProgramState]] = deque()
        try:
            for item in items:
                if len(started) == num_threads * STATES_AHEAD_PER_THREAD:
                    yield started.popleft().result()
                started.append(pool.submit(finish, item))
            while started:
                yield started.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
