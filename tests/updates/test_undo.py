"""An update that fails while it is written leaves the old weights, bit for bit."""

import gc
import mmap
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import pytest
import torch

from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import read_config
from sapwood.models.linear import Linear
from sapwood.models.loader import load_model
from sapwood.models.shard import Shard
from sapwood.models.weights import tensors_of
from sapwood.protocol.settings import ModelSettings
from sapwood.worker import device as devices
from sapwood.worker.calls import attempt
from sapwood.worker.ranks.agreement import OTHER_RANK
from sapwood.worker.updates import undo
from sapwood.worker.updates.memory import MemorySaver
from sapwood.worker.updates.weights import HalfWrittenError, WeightUpdater
from tests.kernels.matrices import KINDS, make_matrix
from tests.models.driving import CPU, load, our_logits, store, stored
from tests.ranks.test_shards import Threads
from tests.updates.test_refill import IDS, from_disk, logprobs, send
from tests.worker.test_loop import make_worker

ROLLED_BACK = "the update was rolled back: OutOfMemoryError: none left"


def run_out():
    raise torch.OutOfMemoryError("none left")


@contextmanager
def midway(updates, event=run_out, seed=0):
    """`event` follows a write, so that the holder which fails has been changed too."""
    weights, own, numbers = updates._model.weights, updates._refill.write, count()
    chosen = random.Random(seed).randrange(2, len(weights.linears + weights.stacks) - 1)

    def write(holder, values):
        own(holder, values)
        if next(numbers) == chosen:
            event()

    with patch.object(updates._refill, "write", write):
        yield


def bits(*holders):
    return [x.cpu().flatten().view(torch.uint8).tolist() for h in holders for x in tensors_of(h)]


def host_has(monkeypatch, num_bytes):
    monkeypatch.setattr(undo, "memory_of", lambda _: devices.MemoryInfo(num_bytes, 1 << 40))


def fail_in_every_way(checkpoints, **settings):
    settings |= {"dtype": "bfloat16", "cuda_graph_max_bs": 4}
    loaded = make_worker(checkpoints.new, **settings)
    new = logprobs(loaded)
    worker = make_worker(checkpoints.old, **settings)
    runner, memory, seeds = worker.runner, MemorySaver(worker.runner), count()
    assert runner.graph_sizes or runner.device.type == "cpu"
    holders = runner.model.weights.linears + runner.model.weights.stacks
    old, old_bits = logprobs(worker), bits(*holders)
    for room in "ample", "small", "released":
        pool = [runner.pool.pages.view(-1)[: 40_000 if room == "small" else None]]
        updates = WeightUpdater(runner.model, ModelSettings(checkpoints.old, **settings), pool)
        for update, source in (from_disk, checkpoints.new), (send, stored(checkpoints.new)):
            if room == "released":
                memory.release(["kv_cache"])
            with midway(updates, seed=next(seeds)), pytest.raises(ValueError, match=ROLLED_BACK):
                update(updates, source)
            memory.resume(["kv_cache"])
            assert bits(*holders) == old_bits and logprobs(worker) == old
    from_disk(updates, checkpoints.new)
    assert logprobs(worker) == new != old
    with torch.inference_mode():  # NaN in every dtype: the worst that an update could leave there
        runner.pool.pages.fill_(0xFF)
    assert logprobs(worker) == new


@pytest.mark.parametrize("backend", [None, "torch_native"])
@pytest.mark.parametrize("scheme", [None, "fp8wo", "int4wo-32"])
def test_a_failed_write_is_rolled_back(checkpoints, scheme, backend):
    fail_in_every_way(checkpoints, device="cpu", torchao_config=scheme, attention_backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8wo", "int4wo-32"])
def test_a_failed_write_is_rolled_back_under_graphs(checkpoints, scheme):
    gc.collect()  # an earlier test's graphs must not be destroyed during a capture
    fail_in_every_way(checkpoints, device="cuda", torchao_config=scheme)


@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_tritons_matrices_come_back(kind):
    from tests.kernels.harness import DEVICE, HALF, launcher

    from sapwood.kernels.cuda.ops import TritonOps  # isort: skip

    ops, scratch = TritonOps(launcher()), torch.empty(1500, dtype=torch.uint8, device=DEVICE)
    old, new = (make_matrix(kind, 7, 200, dtype=HALF, device=DEVICE) for _ in range(2))
    holder = Linear(ops, "projection", [], matrix=ops.pack(old))
    before, kept = bits(holder), undo.Undo([holder], [scratch], 1)
    kept.keep(holder)
    ops.overwrite(holder.matrix, new)
    assert bits(holder) != before
    kept.restore()
    ops.overwrite(holder.matrix, ops.unpack(holder.matrix))
    assert bits(holder) == before


@pytest.mark.parametrize("failing", [0, 1])
def test_one_rank_that_fails_rolls_both_back(checkpoints, failing):
    settings = ModelSettings(checkpoints.old, tp_size=2)
    barrier, table = threading.Barrier(2, timeout=60), [None] * 2
    shards = [Shard(rank, 2, Threads(rank, barrier, table)) for rank in range(2)]
    place = ReferenceOps(), CPU, torch.float32
    models = [load_model(read_config(settings), settings, *place, shard) for shard in shards]
    ranks = [WeightUpdater(model, settings) for model in models]
    with ThreadPoolExecutor(2) as threads:

        def update():
            replies = threads.map(lambda each: attempt(from_disk, [each, checkpoints.new]), ranks)
            return [reply.error for reply in replies]

        def logits():
            first, _ = threads.map(lambda model: our_logits(model, IDS), models)
            return first

        old = logits()
        with midway(ranks[failing]):
            errors = update()
        assert (errors[failing], errors[1 - failing]) == (ROLLED_BACK, OTHER_RANK)
        assert torch.equal(logits(), old)
        assert update() == [None, None]
        expected = our_logits(load(checkpoints.new), IDS)
        torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)


def test_files_that_change_during_the_write_are_rolled_back(checkpoints, tmp_path):
    folder, later = (shutil.copytree(checkpoints.new, tmp_path / name) for name in "ab")
    store(later, {name: -x for name, x in stored(later).items()})
    model = load(checkpoints.old)
    updates, old = WeightUpdater(model, ModelSettings(checkpoints.old)), our_logits(model, IDS)

    def save():
        with (folder / "model.safetensors").open("r+b") as file:
            file.write((later / "model.safetensors").read_bytes())

    with midway(updates, save), pytest.raises(ValueError, match="rolled back: its files changed"):
        from_disk(updates, folder)
    assert torch.equal(our_logits(model, IDS), old) and not model.weights.are_updated


def test_the_copy_never_takes_memory_that_the_host_lacks(checkpoints, monkeypatch):
    model, settings = load(checkpoints.old), ModelSettings(checkpoints.old, dp_size=2)
    updates, old = WeightUpdater(model, settings), our_logits(model, IDS)
    stamp = updates.stage_checkpoint(str(checkpoints.new), "auto")
    taken = midway(updates, lambda: host_has(monkeypatch, 0))
    with taken, pytest.raises(ValueError, match="rolled back: keeping the old weights"):
        updates.apply()
    assert torch.equal(our_logits(model, IDS), old)

    host_has(monkeypatch, 300 << 20)  # enough for one replica
    untouched = torch.frombuffer(mmap.mmap(-1, 1 << 20), dtype=torch.uint8)
    for pool in [], [untouched]:
        with pytest.raises(ValueError, match=r"needs 0\.50 GiB of the host's memory, but 0\.29"):
            WeightUpdater(model, settings, pool).stage_checkpoint(str(checkpoints.new), "auto")
    updates.reload_checkpoint(str(checkpoints.new), "auto", stamp)  # a replacement keeps no copy
    assert not torch.equal(our_logits(model, IDS), old)
    from_disk(WeightUpdater(model, settings, [untouched.zero_()]), checkpoints.old)
    assert torch.equal(our_logits(model, IDS), old)


def test_a_failure_while_rolling_back_is_no_refusal(checkpoints, monkeypatch):
    updates = WeightUpdater(load(checkpoints.old), ModelSettings(checkpoints.old))
    monkeypatch.setattr(undo.Undo, "restore", lambda _: run_out())
    with midway(updates), pytest.raises(HalfWrittenError, match="none left"):
        attempt(from_disk, [updates, checkpoints.new])
