"""Launches kernels on one card, and compiles them ahead of use.

With dependent launch (sm_90 and later) a kernel starts while earlier ones still run. Before
`await_inputs`, it may read only weights and what was there at the host's last upload, and may write
nothing. At least one program must call it, so that its end implies the end of all before it.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sapwood.kernels.cuda.compilers import ForkedCompileMode

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    num_processors: int
    shared_bytes: int  # that one program may use

    @staticmethod
    def of(device: torch.device) -> "Card":
        found: Any = torch.cuda.get_device_properties(device)
        capability = 10 * found.major + found.minor
        return Card(capability, found.multi_processor_count, found.shared_memory_per_block_optin)

    @property
    def is_hopper_class(self) -> bool:
        """Whether it has the copy engine, and the shared memory, that the largest tiles need."""
        return self.capability >= 90 and self.shared_bytes >= 227 * 1024

    @property
    def has_e4m3(self) -> bool:
        return self.capability >= 89


class Launcher:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.dependent = card.capability >= 90 and not INTERPRETED
        # For the kernels in Gluon that need sm_90's matrix units. Gluon has no interpreter.
        self.has_wgmma = card.capability == 90 and not INTERPRETED
        self._compiling: list[Any] | None = None

    @property
    def is_compiling(self) -> bool:
        return self._compiling is not None

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self.alone(
            kernel, grid, *args, DEPENDENT=self.dependent, launch_pdl=self.dependent, **options
        )

    def in_clusters(
        self, kernel: Any, num_clusters: int, size: int, *args: Any, **options: Any
    ) -> None:
        """Neighbouring programs run at once, and can reach each other's shared memory.

        Triton's `num_ctas` would also spread each tensor over them, so only the launch is told.
        A variant must always have the same `size`, and DEPENDENT must be its last parameter.
        """
        options |= {"DEPENDENT": True, "launch_pdl": True, "enable_fp_fusion": True}
        if self._compiling is not None:
            self.alone(kernel, (num_clusters,), *args, **options)
            return
        compiled = kernel.run(*args, grid=None, warmup=True, **options)
        num_warps, _, shared_bytes = compiled.packed_metadata
        compiled.packed_metadata = num_warps, size, shared_bytes
        compiled[num_clusters, 1, 1](*args, True)

    def alone(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Beside no other kernel, so that later ones may read what it writes as if uploaded."""
        options.setdefault("enable_fp_fusion", True)  # Triton's default, but only until 3.10
        if self._compiling is None:
            kernel[grid](*args, **options)
        else:
            self._compiling.append(kernel.run(*args, grid=grid, warmup=True, **options))

    @contextmanager
    def compiling(self) -> Iterator[list[Any]]:
        """Inside, a launch runs nothing: it queues its variant for compiling, on every core.

        The list holds the compiled kernels afterwards.
        """
        kernels: list[Any] = []
        queued: list[Any] = []
        self._compiling = queued
        try:
            with ForkedCompileMode():
                yield kernels
        finally:
            self._compiling = None
        done = (k.result() if isinstance(k, triton.FutureKernel) else k for k in queued)
        kernels.extend(dict.fromkeys(done))

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """`compiling`, and then loading onto the current device, so that no later launch of these
        variants waits for a compiler or for the driver.
        """
        with self.compiling() as kernels:
            yield
        load(kernels)


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Lets the next kernel start, and waits for the previous one to finish."""
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def release_next(DEPENDENT: tl.constexpr) -> None:
    """Lets the next kernel start at once, where much is looked up before `await_inputs`."""
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def await_inputs_for_both(DEPENDENT: tl.constexpr) -> None:
    """Waits first, so the next kernel starts with these inputs ready, and can run alongside."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """Starts moving these 128-byte lines into L2. It reads no value, so it is safe at any time."""
    if DEPENDENT:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def prefetch_run(pointer: tl.tensor, NUM_BYTES: tl.constexpr) -> None:
    """The same for adjoining bytes, in multiples of 16, by one instruction of sm_90 and later."""
    asm: tl.constexpr = (
        "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0"
    )
    tl.inline_asm_elementwise(asm, "=r,l,r", [pointer, NUM_BYTES], tl.int32, is_pure=False, pack=1)


def load(kernels: list[Any]) -> None:
    """Triton 3.6 builds a small C launcher for each kernel, which is slow, so threads do that.

    They keep none. The launchers are modules of one name, and of two that are imported at once,
    one may get the other's function.
    """
    build = triton.runtime.driver.active.launcher_cls
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), kernels))
    for kernel in kernels:
        _ = kernel.run
