"""`python -m tests.kernels.compile_blocks CAPABILITY SHARED_KIB`, which needs no GPU.

Compiles the products of GGUF's largest types at the largest tiles, and checks that each fits.
"""

import sys

import torch
import triton

from sapwood.kernels.blocks import BlockRows, Blocks
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.interface import Experts, Norm, Routing
from tests.kernels.blocks import TYPES
from tests.kernels.compile_for import (
    TENSOR_MEMORY_COLUMNS,
    AbsentCard,
    check_addresses,
    shared_bytes,
)

WIDTH = 1024


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def main(capability, shared_kib):
    triton.runtime.driver.set_active(AbsentCard(capability))
    launch = Launcher(Card(capability, 132, shared_kib * 1024))
    ops = TritonOps(launch)

    def pack(name, *shape):
        data = torch.empty(*shape[:-1], TYPES[name].bytes_of(shape[-1]), dtype=torch.uint8)
        return ops.pack(
            Blocks((BlockRows(TYPES[name], data.flatten(0, -2)),), shape, torch.bfloat16)
        )

    with launch.compiling() as kernels:
        stacks = pack("Q8_0", 2, 2 * WIDTH, WIDTH), pack("Q6_K", 2, WIDTH, WIDTH)
        for num_rows in 1, 100, 1100:
            ops.experts(empty(num_rows, WIDTH), Experts(empty(2, WIDTH), *stacks, Routing(2)))
        for name, num_rows in ("Q5_1", 1), ("Q5_K", 20), ("Q4_K", 100), ("Q8_0", 200):
            x, weight = empty(num_rows, WIDTH), pack(name, WIDTH, WIDTH)
            ops.linear(x, weight, norm=Norm(empty(WIDTH), 1e-5), residual=x)
        ops.linear(empty(1, 28672), pack("Q8_0", 1024, 28672))
        ops.linear(empty(1, 4096), pack("Q8_0", 16384, 4096), gated=True)
        ops.embed(weight, torch.zeros(2, dtype=torch.int32))
    for kernel in kernels:
        assert shared_bytes(kernel) <= shared_kib * 1024, (kernel.name, shared_bytes(kernel))
        assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
        check_addresses(kernel)
        print(kernel.name)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
