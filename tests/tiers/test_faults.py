"""Whatever befalls a store costs a recomputation, and nothing else."""

import errno
import math
import os
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest

from sapwood.protocol.errors import StartupError
from sapwood.worker.tiers import lower, mover, store
from sapwood.worker.tiers.disk import DiskStore
from tests.tiers.driving import answer, entries_in, exact_worker, tokens, written

PROMPT = tokens(300)


def flip_a_bit(path, other):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "corrupt": flip_a_bit,
    "torn": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "missing": lambda path, other: path.unlink(),
    "another's": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_damaged_entry_is_recomputed_and_written_anew(folder_of, family, tmp_path):
    worker = exact_worker(folder_of(family), cache_dir=tmp_path)
    expected, _ = answer(worker, PROMPT, max_new_tokens=1)
    for name, damage in DAMAGES.items():
        assert worker.flush_cache()
        first, _, third, *_ = entries_in(tmp_path)
        damage(third, first)
        found, num_cached = answer(worker, PROMPT, max_new_tokens=1)
        assert found == expected and num_cached <= 2 * worker.scheduler.cache.page_size, name
        assert worker.flush_cache()
        found, num_cached = answer(worker, PROMPT, max_new_tokens=1)
        assert found == expected and num_cached > 200, name
    assert worker.load().num_store_failures == len(DAMAGES) - 1


def test_a_full_disk_is_still_read_and_a_deleted_folder_comes_back(
    folder_of, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(store, "RETRY_S", 0.0)
    worker = exact_worker(folder_of(), cache_dir=tmp_path / "cache")
    expected, _ = answer(worker, PROMPT)
    num_entries = len(entries_in(written(worker) and tmp_path / "cache"))

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "truncate", no_space)
        answer(worker, tokens(300, 1))
        assert worker.flush_cache()
        assert len(entries_in(tmp_path / "cache")) == num_entries
        assert not list(tmp_path.rglob("*.part"))
        found, num_cached = answer(worker, PROMPT)
        assert found == expected and num_cached > 200
    assert caplog.text.count("No space left") == 1
    assert worker.flush_cache()
    shutil.rmtree(tmp_path / "cache")
    assert answer(worker, PROMPT) == (expected, 0)
    assert worker.flush_cache()
    assert answer(worker, PROMPT) == (expected, num_cached)


def test_a_write_that_never_ends_holds_up_no_request(folder_of, tmp_path, monkeypatch):
    worker = exact_worker(folder_of(), cache_dir=tmp_path, max_total_tokens=512)
    expected, _ = answer(worker, PROMPT)
    written(worker)
    freed, write = threading.Event(), DiskStore.write
    monkeypatch.setattr(DiskStore, "write", lambda *given: freed.wait() and write(*given))
    others = [answer(worker, tokens(400, seed))[0] for seed in range(1, 5)]
    found, num_cached = answer(worker, PROMPT)
    assert found == expected and num_cached > 200
    freed.set()
    assert worker.flush_cache()  # their pages were reused meanwhile, and must not be written
    assert [answer(worker, tokens(400, seed))[0] for seed in range(1, 5)] == others


def test_a_store_that_is_slower_than_computing_is_not_asked(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(lower, "_SLOW_SEARCH_S", 0.0)
    monkeypatch.setattr(lower, "RETRY_S", 1000.0)
    worker, asked, has = exact_worker(folder_of(), cache_dir=tmp_path), [], DiskStore.has
    monkeypatch.setattr(DiskStore, "has", lambda *given: asked.append(1) or has(*given))

    def is_asked(seed, compute_s):
        asked.clear()
        worker.tiers.compute_s = lambda *_: compute_s
        answer(worker, tokens(70, seed), max_new_tokens=1)
        return bool(asked)

    answer(worker, PROMPT)
    assert written(worker) and is_asked(1, 0.0)
    assert not [is_asked(seed, 0.0) for seed in range(2, 12)][-1]
    assert is_asked(12, 1000.0)
    monkeypatch.setattr(lower, "RETRY_S", 0.0)
    assert is_asked(13, 0.0)


def test_a_card_drops_the_pages_that_cannot_leave_in_time(folder_of, monkeypatch):
    monkeypatch.setattr(mover, "MAX_IDLE_S", 0.0)
    worker = exact_worker(folder_of(), host_cache_gb=0.01, max_total_tokens=512)
    own, freed = worker.runner.mover, threading.Event()
    ended = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
    if not own._access.is_gpu:
        own._access.after_launched_steps = lambda: ended
    own._demoter.submit(freed.wait)
    expected, _ = answer(worker, PROMPT)
    answer(worker, tokens(500, 1))
    freed.set()
    own._demoter.submit(int).result()
    assert answer(worker, PROMPT) == (expected, 0)


@pytest.mark.parametrize("fault", ["killed", pytest.param("frozen", marks=pytest.mark.long)])
def test_a_dead_server_is_left_alone_until_it_answers(folder_of, remote, monkeypatch, fault):
    worker = exact_worker(folder_of(), cache_url=remote.url)
    expected, _ = answer(worker, PROMPT)
    assert worker.flush_cache()
    monkeypatch.setattr(store, "RETRY_S", 1000.0)
    remote.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    for _ in range(3):
        assert answer(worker, PROMPT) == (expected, 0) and worker.flush_cache()
    assert worker.load().num_store_failures == 1
    remote.kill()
    remote.start()
    worker.runner.mover.stores._stores[0]._writes_resume_s = 0.0
    assert answer(worker, PROMPT) == (expected, 0) and worker.flush_cache()
    assert answer(worker, PROMPT)[1] > 200


def test_a_damaged_value_and_a_full_server_cost_only_recomputing(folder_of, remote, caplog):
    worker = exact_worker(folder_of(), cache_url=remote.url)
    expected, _ = answer(worker, PROMPT)
    assert worker.flush_cache()
    names = remote.client.keys()
    for name in names:
        remote.client.setrange(name, 7, b"oak")
    remote.client.config_set("maxmemory", 1)
    assert answer(worker, PROMPT) == (expected, 0) and worker.flush_cache()
    assert worker.load().num_store_failures >= 2
    assert not any(name[-64:].decode() in caplog.text for name in names)


@pytest.mark.parametrize("fault", ["exception", "not finite"])
def test_the_pages_of_a_failed_step_reach_no_tier(folder_of, tmp_path, fault):
    settings = {"host_cache_gb": 0.01, "max_total_tokens": 512, "chunked_prefill_size": 128}
    worker = exact_worker(folder_of(), cache_dir=tmp_path, **settings)
    forward, plans = worker.executor.forward, []

    def failing(plan, *rest):
        hidden = forward(plan, *rest)
        plans.append(plan)
        if len(plans) == 2 and fault == "exception":
            raise RuntimeError("a fault in the second chunk")
        if len(plans) == 2:
            worker.runner.pool.pages.view(hidden.dtype)[plan.pages[0]] = math.nan
        return hidden

    worker.executor.forward = failing
    assert answer(worker, PROMPT) == (([], []), 0)
    assert not entries_in(written(worker) and tmp_path) and not worker.load().host_tokens
    answer(worker, tokens(480, 1))
    found, num_cached = answer(worker, PROMPT)
    assert found[0] and num_cached == 0


@pytest.mark.parametrize(
    "settings, problem",
    [
        ({"cache_dir": "/dev/null/cache"}, "--cache-dir: cannot use /dev/null/cache"),
        ({"cache_url": "http://:hunter2@host"}, "--cache-url: must be like valkey://"),
    ],
)
def test_a_store_that_can_never_work_stops_the_start(folder_of, settings, problem):
    with pytest.raises(StartupError, match=problem) as raised:
        exact_worker(folder_of(), **settings)
    assert "hunter2" not in str(raised.value)
