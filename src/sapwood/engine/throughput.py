"""Measures how fast tokens come out."""

import time

_WINDOW_S = 1.0


class Throughput:
    """Tokens a second over the latest second of work. Time with nothing running is left out."""

    def __init__(self) -> None:
        self.tokens_per_s = 0.0
        self.restart()

    def restart(self) -> None:
        self._began_s = time.perf_counter()
        self._num_tokens = 0

    def count(self, num_tokens: int) -> None:
        self._num_tokens += num_tokens
        elapsed_s = time.perf_counter() - self._began_s
        if self._num_tokens:
            self.tokens_per_s = self._num_tokens / elapsed_s
        if elapsed_s >= _WINDOW_S:
            self.restart()
