"""What the ranks settle before any of them loads its shard."""

import torch

from sapwood.models.config import ModelConfig
from sapwood.models.shard import Shard
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.device import MemoryInfo, memory_of
from sapwood.worker.ranks.collectives import TorchCollectives
from sapwood.worker.ranks.group import RankGroup


def join(
    group: RankGroup | None,
    settings: ModelSettings,
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    page_size: int,
) -> tuple[Shard, MemoryInfo]:
    """This rank's shard, and the least memory that any has, so that all choose the same sizes."""
    if group is None:
        return Shard(), memory_of(device)
    shape = config.num_layers, config.num_parameters, config.context_length
    facts = group.share(
        f"{config.architecture} {shape} in {dtype} on {device.type}, with pages of {page_size}"
    )
    for rank, fact in enumerate(facts):
        if fact != facts[0]:
            raise StartupError(
                f"rank {rank} would run {fact}, but rank 0 {facts[0]}: give every machine the same "
                "model, kind of device and build of Sapwood"
            )
    shard = Shard(group.rank, group.size, TorchCollectives(group, settings, device))
    is_shared = device.type == "cpu" or settings.gpu_id_step == 0
    num_sharing = group.size // settings.nnodes if is_shared else 1
    memories = group.share([num_bytes // num_sharing for num_bytes in memory_of(device)])
    return shard, MemoryInfo(*map(min, zip(*memories, strict=True)))
