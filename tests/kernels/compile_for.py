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
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget

from sapwood.kernels.backend import triton_backend
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.models.config import read_config
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
from sapwood.worker.startup.sizing import Sizes
from sapwood.worker.startup.warmup import run_every_kernel

TENSOR_MEMORY_COLUMNS = 512  # of sm_100
# Which of its buffers a kernel finds at `ptx.shared_base`, if not the first that it allocates.
BUFFER_AT_BASE = {"tall_product_kernel": 1}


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


def check_addresses(kernel):
    """Some kernels assume where Triton puts a descriptor or a buffer, which it does not promise."""
    ptx, source = kernel.asm["ptx"], kernel.asm["ttgir"]
    for name in re.findall(r"mov\.b64 [^,]+, (\w+); cvta\.param", ptx):
        assert f".b8 {name}[128]" in ptx, f"{name} is no descriptor"
    if "mov.u32 $0, global_smem;" not in source:
        return
    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    module = ir.parse_mlir_module(kernel.metadata_group[f"{kernel.name}.ttgir"], context)
    steps = ir.pass_manager(context)
    passes.convert.add_scf_to_cf(steps)
    passes.gluon.add_inliner(steps)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(steps, 90, 80)
    steps.run(module, "allocate")
    offsets = re.findall(r"ttg\.local_alloc.*allocation\.offset = (\d+)", str(module))
    assert offsets[BUFFER_AT_BASE.get(kernel.name, 0)] == "0", (kernel.name, offsets)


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
            check_addresses(kernel)
            print(json.dumps([kernel.name, shared_bytes(kernel), features]))


if __name__ == "__main__":
    main(*sys.argv[1:])
