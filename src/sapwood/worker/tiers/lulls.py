"""The times in which no step is being launched, and so host memory can be pinned for free.

Pinning holds the driver, so each of a step's hundreds of launches would wait behind a slab. But
kernels that are queued go on, and with overlap the host spends most of a step waiting for them.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST_TURN_S = 0.002  # a guess
_FORCED_SHARE = 0.002  # of the time, which turns may take from a host that never waits


class Lulls:
    """The thread that launches steps says when each begins and ends."""

    def __init__(self) -> None:
        self._began_s = -math.inf  # of this lull. Infinite between two.
        self._has_begun = threading.Event()
        self._turn = threading.Lock()
        self._turns_s = deque([_FIRST_TURN_S], 8)

    def begin(self) -> None:
        if self._began_s == math.inf:
            self._began_s = time.monotonic()
            self._has_begun.set()

    def end(self) -> None:
        self._has_begun.clear()
        self._began_s = math.inf

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For one thread at a time, once a lull has lasted as long as a turn does. If the turn
        then runs past its end, the host is late by no more than it was early."""
        with self._turn:
            turn_s = min(self._turns_s)
            forced_s = time.monotonic() + turn_s / _FORCED_SHARE
            while (left_s := min(self._began_s + turn_s, forced_s) - time.monotonic()) > 0:
                if self._began_s == math.inf:
                    self._has_begun.wait(left_s)
                else:
                    time.sleep(min(left_s, turn_s))
            began_s = time.monotonic()
            yield
            self._turns_s.append(time.monotonic() - began_s)
            time.sleep(turn_s / 2)  # the driver's lock is not fair to those that wait for it
