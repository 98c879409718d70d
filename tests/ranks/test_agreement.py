"""What fails on one rank alone must not leave the ranks unlike."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch

from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.adapters.reading import digest_of
from sapwood.models.config import read_config
from sapwood.models.loader import load_model
from sapwood.models.shard import Shard
from sapwood.protocol.adapters import Adapter
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.execution.adapters import AdapterManager
from tests.adapters.making import make_adapter
from tests.models.driving import CPU
from tests.ranks.test_shards import Threads


def test_an_adapter_that_one_rank_cannot_read_again_is_lost_to_all(llama, tmp_path):
    oak = make_adapter(tmp_path / "oak", llama)
    settings = ModelSettings(llama, tp_size=2, lora_paths=[f"oak={oak}"])
    config, barrier, table = read_config(settings), threading.Barrier(2, timeout=60), [None] * 2

    def restore(rank):
        shard = Shard(rank, 2, Threads(rank, barrier, table))
        model = load_model(config, settings, ReferenceOps(), CPU, torch.float32, shard)
        adapters = AdapterManager(model, AdapterLayout.of(settings, config), settings, 8)
        paths = {1: tmp_path / "gone" if rank else oak, 2: oak}
        listed = [Adapter(id_, str(path), digest_of(Path(oak))) for id_, path in paths.items()]
        adapters.keep(msgspec.to_builtins(listed), [])
        return 1 in adapters, 2 in adapters

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(restore, range(2))) == [(False, True)] * 2
