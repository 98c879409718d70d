"""Measures where the device's time goes, and how long it stands idle."""

import warnings
from collections import Counter, defaultdict

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

from sapwood.protocol.messages import Profile


class Profiler:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._recording: profile | None = None

    def start(self, with_host: bool = False) -> None:
        if self._recording is not None:
            raise ValueError("a profile is already being recorded: stop it first")
        activities = [ProfilerActivity.CUDA] if self._on_gpu else []
        if with_host or not self._on_gpu:
            activities.append(ProfilerActivity.CPU)
        self._recording = profile(activities=activities)
        with warnings.catch_warnings(action="ignore"):  # about cycles, of which there is one
            self._recording.start()

    def stop(self, trace_path: str | None = None) -> Profile:
        recording, self._recording = self._recording, None
        if recording is None:
            raise ValueError("no profile is being recorded: start one first")
        recording.stop()
        if trace_path:
            recording.export_chrome_trace(trace_path)
        assert recording.profiler is not None and recording.profiler.kineto_results is not None
        kind = DeviceType.CUDA if self._on_gpu else DeviceType.CPU
        # The raw events: `recording.events()` takes minutes over a long run.
        events = recording.profiler.kineto_results.events()
        return summarize(
            [(e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type() == kind]
        )


def summarize(intervals: list[tuple[int, int, str]]) -> Profile:
    """A kernel is charged only for the time after all that started before it have ended.

    Under dependent launch it is resident long before that, mostly waiting.
    """
    intervals.sort()
    times_ns: dict[str, int] = defaultdict(int)
    first_ns = reached_ns = intervals[0][0] if intervals else 0
    for start_ns, end_ns, name in intervals:
        times_ns[name] += max(0, end_ns - max(start_ns, reached_ns))
        reached_ns = max(reached_ns, end_ns)
    launches = Counter(name for _, _, name in intervals)
    kernels = [(name, launches[name], time_ns / 1e9) for name, time_ns in times_ns.items()]
    kernels.sort(key=lambda kernel: -kernel[2])
    return Profile((reached_ns - first_ns) / 1e9, sum(times_ns.values()) / 1e9, kernels)
