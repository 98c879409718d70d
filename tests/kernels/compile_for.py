"""`python -m tests.kernels.compile_for CAPABILITY SHARED_KIB FOLDER...`, which needs no GPU.

Compiles all that a worker would at start-up, and prints each kernel's needs as a line of JSON.
A folder may hold more settings, in settings.json.
"""

import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from sapwood.kernels.backend import triton_backend
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.models.config import read_config
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
from sapwood.worker.startup.sizing import Sizes
from sapwood.worker.startup.warmup import run_every_kernel


class AbsentCard:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def main(capability, shared_kib, *folders):
    triton.runtime.driver.set_active(AbsentCard(int(capability)))
    launch = Launcher(Card(int(capability), 132, int(shared_kib) * 1024))
    for folder in folders:
        config, more = read_config(ModelSettings(folder)), Path(folder, "settings.json")
        settings = ModelSettings(
            folder,
            load_format="dummy",
            device="cpu",
            dtype=config.checkpoint_dtype,
            max_total_tokens=512,
            max_running_requests=4,
            **json.loads(more.read_text()) if more.exists() else {},
        )
        dtype = getattr(torch, config.checkpoint_dtype)
        backend = triton_backend(
            launch,
            torch.device("cpu"),
            dtype,
            settings.enable_deterministic_inference,
            settings.kv_cache_dtype.startswith("fp8"),
        )
        worker, _ = start_worker(settings, backend)
        with torch.inference_mode(), launch.compiling() as kernels:
            run_every_kernel(
                worker, Sizes(token_budget=512, max_running=4, num_pages=8, pool_tokens=512)
            )
        model = worker.runner.model
        finish = model.logits if config.task == "generate" else model.pool
        with torch.inference_mode(), launch.compiling() as needed:
            for size in [*range(1, 40), *range(40, 513, 11), 513]:
                finish(worker.runner.dummy_run(size)[:256])
        assert set(needed) <= set(kernels), "a step would compile a kernel while a user waits"
        for kernel in kernels:
            ptx = kernel.asm["ptx"]
            features = [x for x in ("wgmma", "griddepcontrol", "cp.async.bulk") if x in ptx]
            print(json.dumps([kernel.name, kernel.metadata.shared, features]))


if __name__ == "__main__":
    main(*sys.argv[1:])
