"""Host memory that a card can copy to and from at full speed."""

import ctypes
import mmap
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
import torch
from torch import Tensor


def new_slab(
    num_bytes: int, *, pinned: bool, turn: AbstractContextManager[None] | None = None
) -> Tensor:
    """Bytes that go back to the system with their last view.

    Pinning holds up other calls to the driver, and so waits for its `turn`. The slow part, which is
    getting pages from the system, comes first. Memory that the driver will not pin is only slower.
    """
    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    data = np.frombuffer(memory, np.uint8)
    address = data.ctypes.data
    if pinned:
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    ctypes.memset(address, 0, num_bytes)
    if pinned:
        with turn or nullcontext():
            if not int(torch.cuda.cudart().cudaHostRegister(address, num_bytes, 0)):
                weakref.finalize(data, _unpin, address, memory).atexit = False
    return torch.from_numpy(data)


def slab_of(view: Tensor) -> int:
    """Its address."""
    return view.data_ptr() - int(view.storage_offset())


def _unpin(address: int, _still_mapped: mmap.mmap) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)
