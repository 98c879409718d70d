"""Measures how fast tokens come out."""

import logging
import time

from sapwood.protocol.messages import Load

logger = logging.getLogger(__name__)

_WINDOW_S = 1.0
_LINE_GAP_S = 5.0


class Throughput:
    """Tokens a second over the latest second of work. Time with nothing running is left out."""

    def __init__(self) -> None:
        self.tokens_per_s = 0.0
        self.num_tokens = 0
        self.restart()

    def restart(self) -> None:
        self._began_s = time.perf_counter()
        self._num_tokens_before = self.num_tokens

    def count(self, num_tokens: int) -> None:
        self.num_tokens += num_tokens
        elapsed_s = time.perf_counter() - self._began_s
        if num_in_window := self.num_tokens - self._num_tokens_before:
            self.tokens_per_s = num_in_window / elapsed_s
        if elapsed_s >= _WINDOW_S:
            self.restart()


class ThroughputLog:
    """Writes a line now and then while there is work, for the time since the line before."""

    def __init__(self, min_steps: int, label: str = "") -> None:
        self._label = label
        self._min_steps = min_steps
        self._began_s = time.monotonic()
        self._num_steps = self._num_tokens = 0

    def look(self, load: Load, num_tokens: int) -> None:
        """The steps and the tokens are totals so far."""
        now_s = time.monotonic()
        elapsed_s, num_steps = now_s - self._began_s, load.num_steps - self._num_steps
        if num_steps >= self._min_steps and elapsed_s >= _LINE_GAP_S:
            pool_tokens = load.used_tokens + load.cached_tokens + load.free_tokens
            logger.info(
                "%s%.1f tokens/s, %d running, %d waiting, KV %.0f%% in use and %.0f%% cached",
                self._label,
                (num_tokens - self._num_tokens) / elapsed_s,
                load.num_running,
                load.num_waiting,
                100 * load.used_tokens / pool_tokens,
                100 * load.cached_tokens / pool_tokens,
            )
        elif load.num_running or (num_steps and elapsed_s < _LINE_GAP_S):
            return
        self._began_s, self._num_steps, self._num_tokens = now_s, load.num_steps, num_tokens
