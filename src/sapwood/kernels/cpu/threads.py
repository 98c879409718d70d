"""How many threads the process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sapwood.kernels.cpu.cgroups import cgroup_folders, read_or_empty


def count_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use, within its quota and OMP_NUM_THREADS.

    The products fill a core's vector units, so its second hardware thread has nothing to add. A
    quota is rounded down, since overrunning it stops every thread for the rest of the period.
    """
    with suppress(KeyError, ValueError):  # which is also how ranks and replicas share a machine
        if (limit := int(os.environ["OMP_NUM_THREADS"])) > 0:
            return min(limit, count_cores(root))
    return count_cores(root)


def count_cores(root: Path = Path("/")) -> int:
    if not hasattr(os, "sched_getaffinity"):  # macOS, which has no quotas either
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cores = {_core_of(root, cpu) for cpu in os.sched_getaffinity(0)}
    return max(1, int(min([len(cores), *_quotas(root)])))


def _core_of(root: Path, cpu: int) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return read_or_empty(siblings) or str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """In CPUs."""
    for folder, version in cgroup_folders("cpu", root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        with suppress(ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join(read_or_empty(folder / x) for x in files).split())
            if quota > 0:
                yield quota / period
