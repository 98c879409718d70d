"""`python -m tests.kernels.compile_for CAPABILITY SHARED_KIB FOLDER...`, which needs no GPU.

Compiles all that a worker would at start-up, and prints each kernel's needs as a line of JSON.
A folder may hold more settings, in settings.json. A step has 512 tokens, unless those say more.
"""

import json
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

from sapwood.kernels.backend import triton_backend
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.models.config import read_config
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
from sapwood.worker.startup.sizing import Sizes
from sapwood.worker.startup.warmup import run_every_kernel

TENSOR_MEMORY_COLUMNS = 512  # of sm_100


class NoProducts(TorchFunctionMode):
    """Those that a card leaves to cuBLAS would take a CPU minutes, and nothing reads them."""

    def __torch_function__(self, function, types, args=(), options=None):
        if function is F.linear:
            return args[0].new_empty(len(args[0]), len(args[1]))
        return args[0] if function is torch.Tensor.addmm_ else function(*args, **options or {})


class AbsentCard:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def shared_bytes(kernel):
    """Triton does not count what a kernel declares for itself."""
    declared = re.findall(r"\.shared \.align \d+ \.b8 \w+\[(\d+)\]", kernel.asm["ptx"])
    return kernel.metadata.shared + sum(map(int, declared))


def main(capability, shared_kib, *folders):
    triton.runtime.driver.set_active(AbsentCard(int(capability)))
    launch = Launcher(Card(int(capability), 132, int(shared_kib) * 1024))
    for folder in folders:
        config, more = read_config(ModelSettings(folder)), Path(folder, "settings.json")
        options = json.loads(more.read_text()) if more.exists() else {}
        budget = options.get("chunked_prefill_size", 512)
        settings = ModelSettings(
            folder,
            load_format="dummy",
            device="cpu",
            dtype=config.checkpoint_dtype,
            max_total_tokens=budget,
            max_running_requests=4,
            **options,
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
        with torch.inference_mode(), NoProducts(), launch.compiling() as kernels:
            run_every_kernel(worker, Sizes(budget, max_running=4, num_pages=8, pool_tokens=512))
        model = worker.runner.model
        finish = model.logits if config.task == "generate" else model.pool
        with torch.inference_mode(), NoProducts(), launch.compiling() as needed:
            for size in [*range(1, 40), *range(40, 513, 11), 513]:
                finish(worker.runner.dummy_run(size)[:256])
        assert set(needed) <= set(kernels), "a step would compile a kernel while a user waits"
        for kernel in kernels:
            ptx = kernel.asm["ptx"]
            features = [x for x in ("wgmma", "griddepcontrol", "cp.async.bulk") if x in ptx]
            assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
            print(json.dumps([kernel.name, shared_bytes(kernel), features]))


if __name__ == "__main__":
    main(*sys.argv[1:])
