"""Makes one profile of the replicas' own."""

from collections import Counter, defaultdict
from pathlib import Path

from sapwood.protocol.messages import Profile


def trace_of(index: int, trace_path: str) -> str:
    """Where a replica writes its trace. The first one's has the name that was asked for."""
    path = Path(trace_path)
    return str(path.with_name(f"replica{index}-{path.name}") if index else path)


def merged(profiles: list[Profile]) -> Profile:
    """Times are summed over the devices."""
    launches: Counter[str] = Counter()
    times_s: dict[str, float] = defaultdict(float)
    for profile in profiles:
        for name, count, time_s in profile.kernels:
            launches[name] += count
            times_s[name] += time_s
    kernels = [(name, launches[name], time_s) for name, time_s in times_s.items()]
    return Profile(
        span_s=sum(profile.span_s for profile in profiles),
        busy_s=sum(profile.busy_s for profile in profiles),
        kernels=sorted(kernels, key=lambda kernel: -kernel[2]),
    )
