"""Lets a call fail on all ranks or on none."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sapwood.models.decoder import Decoder

OTHER_RANK = "another rank refused"  # whose reason is the one to report


@contextmanager
def agreed(model: Decoder) -> Iterator[None]:
    """If the block raises on any rank, it does on all. It must hold no collective."""
    if (collectives := model.collectives) is None:
        yield
        return
    failed = torch.ones(1, device=model.weights.device)
    try:
        yield
        failed.zero_()
    finally:
        collectives.max(failed)
    if failed.item():
        raise RuntimeError(OTHER_RANK)
