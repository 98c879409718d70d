"""The way from the host to a device."""

import numpy as np
import torch
from torch import Tensor

# The driver takes so much from ordinary memory into its queue of commands, and does not wait.
_MAX_INLINE_BYTES = 16 << 10


def upload(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copies to the device, into the start of `out` if given, without waiting for queued work."""
    source = torch.from_numpy(array)
    if array.nbytes > _MAX_INLINE_BYTES and device.type == "cuda":
        source = source.pin_memory()
    if out is None:
        return source.to(device, non_blocking=True)
    return out[: len(array)].copy_(source, non_blocking=True)
