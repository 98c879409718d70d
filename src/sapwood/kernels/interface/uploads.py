"""The way from the host to a device."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copies to the device, into the start of `out` if given, without waiting for queued work."""
    source = torch.from_numpy(array)
    if device.type == "cuda":
        source = source.pin_memory()
    if out is None:
        return source.to(device, non_blocking=True)
    return out[: len(source)].copy_(source, non_blocking=True)
