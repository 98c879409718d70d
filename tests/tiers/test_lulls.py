"""Host memory is pinned only while no step is being launched."""

import threading
from types import SimpleNamespace

import pytest
import torch

from sapwood.worker.tiers import lulls as lulls_module
from sapwood.worker.tiers.lulls import Lulls
from tests.tiers.driving import answers, exact_worker, tokens


def take_turn(lulls):
    taken = threading.Event()

    def take():
        with lulls.turn():
            taken.set()

    threading.Thread(target=take, daemon=True).start()
    return taken


def test_a_turn_waits_for_a_lull(monkeypatch):
    monkeypatch.setattr(lulls_module, "_FORCED_SHARE", 1e-6)
    lulls = Lulls()
    assert take_turn(lulls).wait(60)
    lulls.end()
    taken = take_turn(lulls)
    assert not taken.wait(0.1)
    lulls.begin()
    assert taken.wait(60)


def test_a_host_that_never_waits_still_gives_a_turn_now_and_then(monkeypatch):
    monkeypatch.setattr(lulls_module, "_FORCED_SHARE", 0.1)
    (lulls := Lulls()).end()
    assert take_turn(lulls).wait(60)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_lull_is_a_wait_for_the_device_or_for_work(folder_of, overlap):
    worker = exact_worker(folder_of(), host_cache_gb=0.01, max_total_tokens=512)
    worker.overlap, seen = overlap, set()

    def watch(owner, name):
        def watched(*arguments):
            seen.add((name, worker.runner.lulls._has_begun.is_set()))
            result = method(*arguments)
            if name == "launch":
                result.arrived = arrival
            return result

        method = getattr(owner, name)
        setattr(owner, name, watched)

    arrival = SimpleNamespace(
        synchronize=torch.cuda.synchronize if worker.runner.device.type == "cuda" else int
    )
    watch(worker.executor, "forward"), watch(worker.head, "launch"), watch(arrival, "synchronize")
    answers(worker, [tokens(300, seed) for seed in range(4)])
    assert seen == {("forward", False), ("launch", False), ("synchronize", True)}
    assert worker.runner.lulls._has_begun.is_set()
