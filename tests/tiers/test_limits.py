"""Each tier's size, its order of eviction, its quota for what is kept, and who may read it."""

import os
import stat
import subprocess
import sys
import time
import weakref

import pytest
import torch

from sapwood.protocol.settings import ModelSettings
from sapwood.protocol.transfers import Entry
from sapwood.worker.device import MemoryInfo, memory_of
from sapwood.worker.startup import tiers
from sapwood.worker.tiers import host as host_module
from sapwood.worker.tiers.access import PoolAccess
from sapwood.worker.tiers.disk import DiskStore
from sapwood.worker.tiers.host import HostTier
from sapwood.worker.tiers.lulls import Lulls
from tests.server.running import environment

GIB, BLOCK = 1 << 30, 4096
DATA = memoryview(bytes(BLOCK))


def key(number):
    """Each thousand has another owner."""
    return number.to_bytes(28, "little") + (number // 1000).to_bytes(4)


def size_of(disk):
    return sum(path.stat().st_size for path in disk.folder.glob("??/*"))


def disk_with(folder, entries):
    """Room for 20. `entries` are a number and how long to keep it, oldest first."""
    disk, now_s = DiskStore(folder, 20 * BLOCK), time.time()
    for index, (number, duration_s) in enumerate(entries):
        if not disk.renew([(key(number), now_s - 100 + index / 10, 0)])[0]:
            disk.write(
                key(number), DATA, now_s - 100 + index / 10, duration_s and now_s + duration_s
            )
        assert size_of(disk) <= 20 * BLOCK
    return lambda number: disk.has([key(number)])[0]


def host_with(_, entries):
    host = HostTier(PoolAccess(torch.empty(1, BLOCK, dtype=torch.uint8), Lulls()), 20, 0)
    for number, duration_s in entries:
        entry = Entry(key(number), [0], duration_s and time.time() + duration_s)
        if not host.renew(entry):
            host.add(entry, host.take_slots(1, lambda: False))
        assert host.num_pages <= 20
    return lambda number: key(number) in host


every_tier = pytest.mark.parametrize("tier_with", [disk_with, host_with])


@every_tier
def test_the_least_recently_used_go_first(tier_with, tmp_path):
    has = tier_with(tmp_path, [(number, 0) for number in (*range(15), 0, *range(15, 27))])
    assert has(0) and not any(map(has, range(1, 8))) and all(map(has, range(12, 27)))


@every_tier
def test_what_is_kept_outlasts_the_rest_within_half_of_the_room(tier_with, tmp_path):
    expired, kept = [(99, -90)], [(number, 300) for number in range(15)]
    has = tier_with(tmp_path, [*expired, *kept, *((number, 0) for number in range(100, 250))])
    assert [*filter(has, range(100))] == [*range(5, 15)]
    assert all(map(has, range(245, 250)))


@every_tier
def test_one_tenant_cannot_take_the_quota_from_another(tier_with, tmp_path):
    modest, greedy = [(1000 + x, 300) for x in range(4)], [(x, 86_400) for x in range(40)]
    has = tier_with(tmp_path, [*modest, *greedy, *((number, 0) for number in range(100, 250))])
    assert all(map(has, range(1000, 1004)))
    assert [*filter(has, range(100))] == [*range(34, 40)]


def test_what_has_expired_takes_no_quota_from_what_is_kept_for_longer(monkeypatch):
    host, now_s = HostTier(PoolAccess(torch.empty(1, BLOCK), Lulls()), 20, 0), [time.time()]
    monkeypatch.setattr(host_module.time, "time", lambda: now_s[0])
    for number in range(100):
        entry = Entry(key(number), [0], now_s[0] + (300 if number else 86_400))
        host.add(entry, host.take_slots(1, lambda: False))
        now_s[0] += 100
    assert key(0) in host and key(1) not in host


WRITER = """
import os, sys, time
from pathlib import Path
from sapwood.worker.tiers.disk import DiskStore
disk = DiskStore(sys.argv[1], 100 * 4096)
for _ in range(200):
    disk.write(os.urandom(32), memoryview(bytes(8192)), time.time(), 0)
if sys.argv[2] == "dies":
    Path.replace = lambda *_: os.kill(os.getpid(), 9)
    disk.write(bytes(32), memoryview(bytes(8192)), time.time() - 100, 0)
"""


def test_processes_share_one_limit_and_a_kill_in_mid_write_leaves_no_entry(tmp_path):
    disk = DiskStore(tmp_path, 100 * BLOCK)

    def start(fate):
        return subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, fate], env=environment())

    assert [each.wait() for each in [start("lives") for _ in range(3)]] == [0] * 3
    assert start("dies").wait() == -9
    assert 50 * BLOCK < size_of(disk) <= 100 * BLOCK
    assert disk.has([bytes(32)]) == [False] and list(tmp_path.rglob("*.part"))
    (disk.folder / "usage").write_text("torn")
    disk.write(key(1), DATA, time.time(), 0)
    assert not list(tmp_path.rglob("*.part"))
    assert int((disk.folder / "usage").read_text()) == size_of(disk)


def test_the_folder_is_private_and_leaves_other_formats_alone(tmp_path):
    (other := tmp_path / "prefixes-v0" / "00").mkdir(parents=True)
    (other / "entry").write_text("oak")
    (tmp_path / "prefixes-v1").mkdir(0o777)
    disk = DiskStore(tmp_path, GIB)
    disk.write(key(1), DATA, time.time(), 0)
    paths = [disk.folder, *disk.folder.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    disk.clear()
    assert not size_of(disk) and (other / "entry").exists()
    if os.geteuid() == 0:
        os.chown(disk.folder, 1, 1)
        with pytest.raises(PermissionError):
            disk.prepare()


def test_a_server_without_a_limit_of_its_own_gets_ours_and_values_expire(remote):
    from sapwood.worker.tiers.remote import LIFETIME_S, RemoteStore

    store = RemoteStore(remote.url, remote.client.info("memory")["used_memory"] + (1 << 20))
    remote.client.set("another's", "oak")
    assert store.renew([(key(0), 0, 0)]) == [False]
    with pytest.raises(OSError, match="--max-cache-gb"):
        for number in range(300):
            store.write(key(number), DATA, 0, 0)
    assert store.renew([(key(0), 0, time.time() + 86_400), (key(299), 0, 0)]) == [True, False]
    store.renew([(key(0), 0, 0)])
    *others, longest = sorted(map(remote.client.ttl, remote.client.keys("sapwood:*")))
    assert 0 < others[0] <= others[-1] <= LIFETIME_S < 86_000 < longest
    store.clear()
    assert remote.client.keys() == [b"another's"]


@pytest.mark.parametrize(
    "given, num_bytes",
    [
        ({}, 60 * GIB),
        ({"dp_size": 2, "tp_size": 2}, 15 * GIB),
        ({"host_cache_gb": 8, "tp_size": 2, "hicache_size": 5}, 4 * GIB),
        ({"hicache_size": 5, "hicache_ratio": 2, "tp_size": 2}, 5e9),
        ({"hicache_size": 0, "hicache_ratio": 2}, 20 * GIB),
    ],
)
def test_the_host_tier_of_a_rank_is_sized_from_what_is_free(given, num_bytes, monkeypatch):
    monkeypatch.setattr(tiers, "memory_of", lambda _: MemoryInfo(90 * GIB, 128 * GIB))
    assert tiers.host_sizes(ModelSettings("oak", **given), 10 * GIB)[0] == num_bytes


def test_the_host_tier_takes_no_memory_until_asked_nor_what_the_machine_lacks(monkeypatch):
    monkeypatch.setattr(host_module, "memory_of", lambda _: MemoryInfo(GIB, 16 * GIB))
    host = HostTier(PoolAccess(torch.empty(1, BLOCK, dtype=torch.uint8), Lulls()), 1 << 30, 2 * GIB)
    assert host._num_slots == 0
    assert host.take_slots(1, lambda: False) is None and host._num_slots == 0


def test_the_host_tier_gives_memory_back_when_others_take_the_margin(monkeypatch):
    free, slabs, new_slab = [GIB], [], host_module.new_slab

    def watched_slab(*given, **named):
        slab = new_slab(*given, **named)
        slabs.append(weakref.ref(slab.untyped_storage()))
        return slab

    monkeypatch.setattr(host_module, "memory_of", lambda _: MemoryInfo(free[0], 16 * GIB))
    monkeypatch.setattr(host_module, "new_slab", watched_slab)
    monkeypatch.setattr(host_module, "SLAB_BYTES", 4 * BLOCK)
    monkeypatch.setattr(host_module, "_watch", lambda _: None)
    host = HostTier(PoolAccess(torch.empty(1, BLOCK, dtype=torch.uint8), Lulls()), 20, 16 * BLOCK)
    for number in range(20):
        slots = host.take_slots(1, lambda: False)
        host.add(Entry(key(number), [0]), [slots.pop().fill_(number)])
    host.yield_memory()
    assert host.num_pages == 20
    free[0] = 8 * BLOCK
    host.yield_memory()
    assert host.num_pages == host._num_slots == 12 == 4 * sum(x() is not None for x in slabs)
    with host.reading([key(number) for number in range(8, 20)]) as found:
        assert [int(slots[0][0]) for slots in found] == [*range(8, 20)]


@pytest.mark.parametrize(
    "cgroup, folder, limit_file, used",
    [
        ("0::/", "", "memory.max", "anon"),
        ("0::/slurm/job/step", "slurm/job", "memory.max", "shmem"),
        ("4:memory:/docker/1\n0::/", "memory", "memory.limit_in_bytes", "total_rss"),
        ("4:memory:/job\n1:cpu:/", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_heeds_every_cgroup_above_the_process(
    tmp_path, cgroup, folder, limit_file, used
):
    files = {"proc/self/cgroup": cgroup, f"sys/fs/cgroup/{folder}/{limit_file}": "1000"}
    for name, text in (files | {f"sys/fs/cgroup/{folder}/memory.stat": f"{used} 300"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_of(torch.device("cpu"), tmp_path) == (700, 1000)


def test_sglangs_flags_and_the_environment(monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", "/data")
    monkeypatch.setenv("SAPWOOD_CACHE_URL", "valkey://:hunter2@grove")
    settings = ModelSettings("oak", enable_hierarchical_cache=True, hicache_storage_backend="file")
    assert (settings.cache_dir, settings.cache_url) == ("/data", "valkey://:hunter2@grove")
    assert settings.has_host_cache("cpu") and not ModelSettings("oak").has_host_cache("cpu")
    assert not ModelSettings("oak", host_cache_gb=0).has_host_cache("cuda")
    assert "hunter2" not in repr(settings)
    with pytest.raises(ValueError, match="--cache-url"):
        ModelSettings("oak", hicache_storage_backend="mooncake")
