"""What stays in the host's memory: a step's tensors do, and a checkpoint once copied does not."""

import ctypes
import mmap
import os
import sys
from bisect import bisect
from contextlib import suppress
from pathlib import Path

from torch import Tensor

_UNPOOLED_BYTES = 32 << 20  # from here on, malloc maps new pages for each block

_KEPT_BYTES = 256 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def prefer_huge_pages(x: Tensor) -> None:
    """For a new tensor that is about to be filled. Small pages take longer to fault than that."""
    if sys.platform == "linux" and x.is_cpu and x.nbytes >= _UNPOOLED_BYTES:
        _madvise(x.data_ptr() - x.data_ptr() % mmap.PAGESIZE, x.nbytes, mmap.MADV_HUGEPAGE)


def keep_freed_memory() -> None:
    """Otherwise glibc gives back what each layer frees, and the next layer faults it in again."""
    is_chosen = os.environ.keys() & {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"}
    if sys.platform == "linux" and not is_chosen:
        _libc.mallopt(_M_MMAP_THRESHOLD, _UNPOOLED_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


class MappedFiles:
    """The files that this process has mapped now. Without Linux's list of them, it knows none."""

    def __init__(self) -> None:
        self._ranges: list[range] = []  # ascending
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                addresses, _, _, _, inode = line.split()[:5]
                if int(inode):
                    self._ranges.append(range(*(int(x, 16) for x in addresses.split(b"-"))))

    def release(self, x: Tensor) -> None:
        """Unmaps the pages of a tensor that was never written. Reading it again brings them back.

        One that is not in a file is left alone, since its memory would come back as zeros.
        """
        start = x.data_ptr()
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        end = start + (last + 1) * x.itemsize
        count = bisect(self._ranges, start, key=lambda mapped: mapped.start)
        if count and end <= self._ranges[count - 1].stop:
            start -= start % mmap.PAGESIZE
            _madvise(start, end - start, mmap.MADV_DONTNEED)
