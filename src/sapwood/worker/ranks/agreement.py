"""Lets a call fail on all ranks or on none."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sapwood.models.decoder import Decoder


class OtherRankError(RuntimeError):
    """Another rank has refused, and its reason is the one to report."""


@contextmanager
def agreed(model: Decoder) -> Iterator[None]:
    """If the block raises on any rank, it does on all. It must hold no collective."""
    if model.config.family.is_foreign or (collectives := model.weights.shard.collectives) is None:
        yield
        return
    failed = torch.ones(1, device=model.weights.device)
    try:
        yield
        failed.zero_()
    finally:
        collectives.max(failed)
    if failed.item():
        raise OtherRankError("another rank refused")
