import os
import time

import pytest
import torch

from sapwood.kernels.cpu.threads import count_threads
from sapwood.kernels.interface import Norm

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/cpu"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("", {}, 6),
        ("", {SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
        ("0::/", {f"{V2}/cpu.max": "max 100000"}, 6),
        ("0::/", {f"{V2}/cpu.max": "250000 100000"}, 2),
        ("0::/", {f"{V2}/cpu.max": "10000 100000"}, 1),
        ("0::/", {f"{V2}/cpu.max": "900000 100000"}, 6),
        ("0::/a/b", {f"{V2}/a/cpu.max": "3000 1000", f"{V2}/a/b/cpu.max": "5000 1000"}, 3),
        ("2:cpu,cpuacct:/a", {f"{V1}/cpu.cfs_quota_us": "40", f"{V1}/cpu.cfs_period_us": "10"}, 4),
        ("2:cpu:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "10"}, 6),
    ],
)
def test_threads_follow_affinity_cores_and_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for limit, most in ("", 6), ("0", 6), ("2", 2), ("64", 6):
        monkeypatch.setenv("OMP_NUM_THREADS", limit)
        assert count_threads(tmp_path) == min(most, expected)


@pytest.fixture
def crowded_ops():
    """More threads than cores, so that some lose theirs in the middle of a job."""
    native = pytest.importorskip("sapwood.kernels.cpu._native")
    from sapwood.kernels.cpu.ops import CpuOps

    return CpuOps(native.Kernels(native.levels()[-1], 2 * count_threads() + 1))


def test_every_task_runs_exactly_once(crowded_ops):
    weight, totals = crowded_ops.pack(torch.ones(500, 16)), torch.zeros(3, 500)
    for turn in range(3000):
        crowded_ops.linear(torch.ones(3, 16), weight, residual=totals)
        if turn % 100 == 0:
            time.sleep(0.003)  # the helpers fall asleep
    assert (totals == 3000 * 16).all()


def test_idle_threads_sleep(crowded_ops):
    crowded_ops.norm(torch.ones(64, 8), Norm(torch.ones(8), 0))
    time.sleep(0.3)
    used_s = time.process_time()
    time.sleep(1)
    assert time.process_time() - used_s < 0.02
