"""How many threads the process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def count_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use, within its quota and OMP_NUM_THREADS.

    The products fill a core's vector units, so its second hardware thread has nothing to add. A
    quota is rounded down, since overrunning it stops every thread for the rest of the period.
    """
    with suppress(KeyError, ValueError):  # which is also how ranks and replicas share a machine
        if (limit := int(os.environ["OMP_NUM_THREADS"])) > 0:
            return min(limit, _count_cores(root))
    return _count_cores(root)


def _count_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {_core_of(root, cpu) for cpu in os.sched_getaffinity(0)}
    return max(1, int(min([len(cores), *_quotas(root)])))


def _core_of(root: Path, cpu: int) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return _read(siblings) or str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """In CPUs, for the process's cgroup and each above it, under cgroups 2 and 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
            with suppress(ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join(_read(folder / name) for name in files).split())
                if quota > 0:
                    yield quota / period


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
