"""The orders of a GPU's start, between two threads that stand for ranks."""

import socket
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from sapwood.kernels.backend import reference_backend
from sapwood.models.config import read_config
from sapwood.protocol.channel import Channel
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.ranks.group import RankGroup
from sapwood.worker.startup import build


def test_a_follower_compiles_runs_and_captures_with_rank_0(llama, monkeypatch):
    settings = ModelSettings(llama, device="cpu", tp_size=2, max_total_tokens=64, dist_timeout=60)
    first, second = (
        RankGroup(rank, 2, [Channel(end)], "127.0.0.1", "127.0.0.1")
        for rank, end in enumerate(socket.socketpair())
    )
    notes = defaultdict(list)

    def note(what):
        notes[threading.current_thread().name].append(what)

    @contextmanager
    def preparing():
        note("begin")
        yield
        note("end")

    def choose_backend(_, __, device, *___):
        return replace(reference_backend(device), preparing=preparing)

    monkeypatch.setattr(build, "choose_backend", choose_backend)
    monkeypatch.setattr(ModelRunner, "capture", lambda _, sizes: note(list(sizes)))

    @torch.inference_mode()
    def run_first():
        executor, _ = build.start_executor(settings, read_config(settings), None, first)
        with executor.preparing():
            shape = executor.logits(executor.dummy_run(3)).shape
        executor.capture([1, 2])
        executor.runner.capture([4])  # as in a call, which each rank gets for itself
        note(shape)

    def run_second():
        executor, _ = build.start_executor(settings, read_config(settings), None, second)
        with suppress(EOFError):
            executor.follow({}, on_joined=lambda: None)

    threads = [
        threading.Thread(target=run, name=name, daemon=True)
        for name, run in {"first": run_first, "second": run_second}.items()
    ]
    first.watch(on_failed=note)
    for thread in threads:
        thread.start()
    threads[0].join(120)
    first.stop()
    threads[1].join(60)
    assert notes == {
        "first": ["begin", "end", [1, 2], [4], (3, 256)],
        "second": ["begin", "end", [1, 2]],
    }
