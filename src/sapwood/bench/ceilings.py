"""Measures how fast a device reads memory and multiplies matrices, in about three seconds."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from sapwood.protocol.errors import StartupError


class Ceilings(NamedTuple):
    device_name: str
    bytes_per_s: float  # of a streaming read
    flops: float  # of a sustained matrix product


def measure_ceilings(device: str = "auto", gpu_id: int = 0) -> Ceilings:
    """Works in a child process, so that this one is left with no CUDA context and no memory."""
    command = [sys.executable, "-m", __name__, device, str(gpu_id)]
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise StartupError(f"cannot measure the device: {reason}")
    return Ceilings(*json.loads(child.stdout.splitlines()[-1]))


def _measure_gpu(gpu_id: int) -> Ceilings:
    if gpu_id >= (num_gpus := torch.cuda.device_count()):
        sys.exit(f"PyTorch sees {num_gpus} GPUs, so not GPU {gpu_id}: see --device, --base-gpu-id")
    device = torch.device("cuda", gpu_id)
    torch.cuda.set_device(device)
    num_bytes = min(4 << 30, torch.cuda.mem_get_info()[0] // 2)
    bytes_per_s = _read_rate(device, num_bytes)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    # A card lowers its clock within a second under this load. The rate after that is the real one.
    flops = _product_rate(device, dtype, size=8192, settle_s=1.0, span_s=1.0)
    return Ceilings(torch.cuda.get_device_name(), bytes_per_s, flops)


def _measure_cpu() -> Ceilings:
    device = torch.device("cpu")
    # Without instructions for 16-bit products, a CPU's best is to widen them.
    dtypes = torch.bfloat16, torch.float32
    trials = {dtype: _product_rate(device, dtype, 256, 0.02, 0.05) for dtype in dtypes}
    dtype = max(dtypes, key=trials.__getitem__)
    size = 4096 if trials[dtype] > 5e11 else 1024  # enough to occupy every core, yet quick
    flops = _product_rate(device, dtype, size, settle_s=0.1, span_s=0.5)
    return Ceilings(f"CPU, {torch.get_num_threads()} threads", _read_rate(device, 1 << 29), flops)


def _read_rate(device: torch.device, num_bytes: int) -> float:
    """The best of a few reductions over more data than the caches hold."""
    tile = torch.randn(256, 8192, device=device)
    rows = tile.repeat(max(1, num_bytes // tile.nbytes), 1)
    first, second = rows.view(2, -1)
    reductions = (rows.sum, lambda: rows.sum(1), lambda: rows @ tile[0], lambda: first @ second)
    return rows.nbytes * max(_calls_per_s(call, device, 0.01, 0.1) for call in reductions)


def _product_rate(
    device: torch.device, dtype: torch.dtype, size: int, settle_s: float, span_s: float
) -> float:
    """On random values: zeros draw less power, and so run faster than a model can."""
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    rate = _calls_per_s(lambda: torch.mm(left, right.T, out=out), device, settle_s, span_s)
    return 2 * size**3 * rate


def _calls_per_s(
    call: Callable[[], object], device: torch.device, settle_s: float, span_s: float
) -> float:
    is_gpu = device.type == "cuda"
    burst = 16 if is_gpu else 1  # calls queued between waits, so that a GPU is never idle for long

    def repeat(for_s: float) -> float:
        start, num_calls = time.perf_counter(), 0
        while (elapsed_s := time.perf_counter() - start) < for_s or not num_calls:
            for _ in range(burst):
                call()
            if is_gpu:
                torch.cuda.synchronize()
            num_calls += burst
        return num_calls / elapsed_s

    repeat(settle_s)
    return repeat(span_s)


if __name__ == "__main__":
    kind, index = sys.argv[1:]
    on_gpu = kind == "cuda" or (kind == "auto" and torch.cuda.is_available())
    print(json.dumps(_measure_gpu(int(index)) if on_gpu else _measure_cpu()))
