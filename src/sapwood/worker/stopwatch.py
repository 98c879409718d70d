"""Times a step where it runs."""

import time

import torch


class Stopwatch:
    """It starts when it is made. On a GPU that means once the work that is queued has been done.

    The host's clock would not do there: a step's results wait while the next step is launched.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times_s: list[float] = []
        self._mark()

    def stop(self) -> None:
        self._mark()

    def seconds(self) -> float:
        """Waits for the work that was queued before `stop`."""
        if not self._is_on_gpu:
            return self._times_s[1] - self._times_s[0]
        start, end = self._events
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def _mark(self) -> None:
        if self._is_on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times_s.append(time.perf_counter())
