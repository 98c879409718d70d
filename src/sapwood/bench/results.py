"""What benchmarks find. Each struct is written to the JSON report as it stands."""

from msgspec import Struct


class BenchError(RuntimeError):
    """A measurement that would mislead, and so is not reported."""


class Skipped(Struct):
    workload: str
    skipped: str  # why

    @classmethod
    def too_long(cls, workload: str, needed: int, limit: int) -> "Skipped":
        return cls(workload, f"it needs {needed:,} tokens for a request; the limit is {limit:,}")


class Kernel(Struct):
    name: str
    launches: int
    seconds: float


class DeviceUse(Struct):
    """From a run of its own, since the profiler slows the host."""

    span_s: float  # from the first kernel to the last
    idle_share: float | None  # None if no kernel was recorded
    kernels: list[Kernel]  # longest first


class OfflineResult(Struct):
    workload: str
    input_tokens: int
    cached_tokens: int  # of those, in the last run
    output_tokens: int
    seconds: float  # the median of `runs_s`
    runs_s: list[float]
    output_tokens_per_s: float
    total_tokens_per_s: float
    roofline_s: float | None  # None if the requests are not all sent at once
    roofline_share: float | None
    profile: DeviceUse | None


class Latency(Struct):
    median_s: float
    p99_s: float
    max_s: float


class OnlineResult(Struct):
    """Failed requests count in `seconds` and `failures`, and nowhere else."""

    workload: str
    num_requests: int
    num_failed: int
    failures: dict[str, int]  # requests, by reason
    num_without_usage: int  # replies whose events were counted as one token each
    seconds: float
    input_tokens: int
    cached_tokens: int  # of those, if the server says
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    first_token: Latency | None
    between_tokens: Latency | None  # between a choice's events, which may hold several tokens
    per_token: Latency | None  # each request's mean time for a token after its first
    whole_reply: Latency | None
