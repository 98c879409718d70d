"""Finds the device, the dtype that suits it, and how much memory it has."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from sapwood.kernels.backend import uses_cpu_kernels
from sapwood.kernels.cpu.cgroups import cgroup_folders, read_or_empty
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

_HALF_DTYPES: dict[str | None, torch.dtype] = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_LIBC = ctypes.CDLL(None)
# By version: the limit's file, and what counts. Cached files can be dropped, but not /dev/shm's.
_CGROUP_NAMES = {
    1: ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
    2: ("memory.max", ("anon", "shmem")),
}


class MemoryInfo(NamedTuple):
    free_bytes: int
    total_bytes: int


def choose_device(settings: ModelSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError("--device cuda: PyTorch finds no GPU; check the driver and its build")
    if settings.base_gpu_id >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"--base-gpu-id, --tp-size and --dp-size call for GPU {settings.base_gpu_id}, but the "
            f"last GPU is {count - 1}"
        )
    return torch.device("cuda", settings.base_gpu_id)


def choose_dtype(
    settings: ModelSettings, checkpoint_dtype: str | None, device: torch.device
) -> torch.dtype:
    if settings.dtype != "auto":
        return _HALF_DTYPES.get(settings.dtype, torch.float32)
    if device.type == "cuda":
        return torch.bfloat16 if checkpoint_dtype in ("bfloat16", GGUF) else torch.float16
    if uses_cpu_kernels(settings):
        if checkpoint_dtype == GGUF:  # for the KV, as in llama.cpp. Activations are float32.
            return torch.float16
        return _HALF_DTYPES.get(checkpoint_dtype, torch.float32)
    # Without bfloat16 instructions, PyTorch's 16-bit products are slower than its 32-bit ones.
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def choose_kv_dtype(settings: ModelSettings, dtype: torch.dtype) -> torch.dtype:
    narrow = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
    return narrow.get(settings.kv_cache_dtype, dtype)


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")


def memory_of(device: torch.device, root: Path = Path("/")) -> MemoryInfo:
    if device.type == "cuda":
        return MemoryInfo(*torch.cuda.mem_get_info(device))
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for folder, version in cgroup_folders("memory", root):  # a container's, a job's or a service's
        limit_file, used_keys = _CGROUP_NAMES[version]
        with suppress(ValueError):  # no such file, or "max"
            if (limit := int(read_or_empty(folder / limit_file))) < machine.total:
                stats = _read_table(folder / "memory.stat")
                used = sum(int(stats.get(key, 0)) for key in used_keys)
                free, total = min(free, limit - used), min(total, limit)
    return MemoryInfo(free, total)


def untouched_bytes(x: Tensor) -> int:
    """What filling a contiguous tensor would take from the host, which gives pages at first use."""
    if not x.is_cpu:
        return 0
    lead = x.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(x.data_ptr() - lead), ctypes.c_size_t(lead + x.nbytes)
    pages = np.zeros(-(-length.value // mmap.PAGESIZE), np.uint8)
    if _LIBC.mincore(start, length, ctypes.c_void_p(pages.ctypes.data)):
        return x.nbytes
    return (len(pages) - int(np.count_nonzero(pages & 1))) * mmap.PAGESIZE


def _read_table(path: Path) -> dict[str, str]:
    pairs = (line.partition(" ") for line in read_or_empty(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
