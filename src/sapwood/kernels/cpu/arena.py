"""Memory for packed weights, on huge pages where the system has them.

A step reads every weight once, so with small pages it would miss the TLB every 4 KiB.
"""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 256 << 20  # only what is written takes memory
_ALIGNMENT_BYTES = 64


class Arena:
    """Lays allocations end to end, since most matrices would leave a huge page half empty."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> Tensor:
        """A slab is returned to the system once nothing refers to any part of it."""
        num_bytes += -num_bytes % _ALIGNMENT_BYTES
        if num_bytes > len(self._free):
            self._free = _map_slab(max(num_bytes, _SLAB_BYTES))
        taken, self._free = self._free[:num_bytes], self._free[num_bytes:]
        return taken


def _map_slab(num_bytes: int) -> Tensor:
    memory = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not Linux, or one without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    slab = torch.frombuffer(memory, dtype=torch.uint8)
    return slab[-slab.data_ptr() % _HUGE_PAGE_BYTES :]
