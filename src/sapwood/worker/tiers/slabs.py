"""Host memory that a card can copy to and from at full speed."""

import ctypes
import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_pinning = threading.Lock()  # so that a step's launch waits behind one slab at most


def new_slab(num_bytes: int, *, pinned: bool) -> Tensor:
    """Bytes that go back to the system with their last view.

    Pinning holds up other calls to the driver. So the slow part, which is getting pages from the
    system, comes first and apart. Memory that the driver will not pin is only slower.
    """
    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    data = np.frombuffer(memory, np.uint8)
    address = data.ctypes.data
    if pinned:
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    ctypes.memset(address, 0, num_bytes)
    if pinned:
        with _pinning:
            if not int(torch.cuda.cudart().cudaHostRegister(address, num_bytes, 0)):
                weakref.finalize(data, _unpin, address, memory).atexit = False
    return torch.from_numpy(data)


def _unpin(address: int, _still_mapped: mmap.mmap) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)
