"""Gluon has no interpreter, so this runs a module of it in Triton's.

Layouts mean nothing here. Copies and products take effect as late as they may, and a buffer holds
NaN while a copy is on its way, so a kernel that waits too little or reuses too soon goes wrong.
Races between warps are beyond it.
"""

from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.interpreter import TensorHandle


def value(x):
    return x.handle.data.item() if isinstance(x, tl.tensor) else x


def nothing(*args, **options):
    return None


class Shared:
    def __init__(self, dtype, numbers):
        self.dtype, self.numbers, self.shape = dtype, numbers, numbers.shape

    @staticmethod
    def allocate(dtype, shape, layout):
        shape = [int(x) for x in shape]
        if dtype == tl.int64:
            barriers = [Barrier() for _ in range(shape[0])]
            return SimpleNamespace(index=lambda i: barriers[value(i)])
        return Shared(dtype, np.full(shape, np.nan, np.float16))

    def index(self, i):
        return Shared(self.dtype, self.numbers[value(i)])

    def permute(self, order):
        return Shared(self.dtype, self.numbers.transpose(order))

    def store(self, x):
        self.numbers[:] = x.handle.data

    def load(self, layout=None):
        handle = TensorHandle(self.numbers.copy(), self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, list(self.shape)))


class Barrier:
    def init(self, count):
        self.phase, self.num_bytes, self.copy = 0, 0, None

    def expect(self, num_bytes, pred):
        if value(pred):
            assert not self.num_bytes, "the previous copy was never waited for"
            self.num_bytes = num_bytes

    def wait(self, phase):
        if value(phase) == self.phase:
            assert self.copy, "it would wait for ever"
            target, source = self.copy
            assert source.nbytes == self.num_bytes
            target[:] = source
            self.phase, self.num_bytes, self.copy = 1 - self.phase, 0, None

    def invalidate(self):
        assert not self.copy, "a copy would outlive its program"


def describe(rows, block_rows):
    shape = block_rows, rows.shape[1]
    block_type = SimpleNamespace(shape=shape, nbytes=shape[0] * shape[1] * rows.itemsize)
    return SimpleNamespace(rows=rows.numpy(), block_type=block_type, dtype=tl.float16, layout=None)


def async_load(blocks, place, barrier, target, pred):
    if value(pred):
        target.numbers[:] = np.nan
        (row, column), (height, width) = map(value, place), target.shape
        barrier.copy = target.numbers, blocks.rows[row : row + height, column : column + width]


class MatrixUnits:
    def __init__(self):
        self.running = []

    def start(self, a, b, sums, *, is_async, use_acc=True):
        self.running.append(product := SimpleNamespace(operands=(a, b, sums if use_acc else None)))
        return product

    def wait(self, num_outstanding, deps):
        while len(self.running) > num_outstanding:
            product = self.running.pop(0)
            operands = (x.load() if isinstance(x, Shared) else x for x in product.operands)
            product.result = tl.dot(*operands)
        results = [x.result if isinstance(x, SimpleNamespace) else x for x in deps]
        return results if len(deps) > 1 else results[0]


class Language:
    """What is not here is as in Triton."""

    BlockedLayout = SliceLayout = DotOperandLayout = staticmethod(nothing)
    num_warps = staticmethod(lambda: 8)
    allocate_shared_memory = staticmethod(Shared.allocate)
    arange = staticmethod(lambda start, end, layout: tl.arange(start, int(end)))
    zeros = staticmethod(lambda shape, dtype, layout: tl.full(shape, 0, dtype))
    full = staticmethod(lambda shape, fill, dtype, layout: tl.full(shape, fill, dtype))
    convert_layout = staticmethod(lambda x, layout: x)

    def __getattr__(self, name):
        return getattr(tl, name)


def interpret(module):
    names, units = vars(module), MatrixUnits()
    for name, function in names.items():
        if isinstance(function, GluonJITFunction):
            names[name] = triton.jit(function.fn)
    barriers = {x: getattr(Barrier, x) for x in ("init", "expect", "wait", "invalidate")}
    tl.block_type.layout = None
    names.update(
        dict.fromkeys(
            ["_product_layout", "_memory_layout", "_barrier", "fence_async_shared"], nothing
        ),
        gl=Language(),
        mbarrier=SimpleNamespace(MBarrierLayout=nothing, **barriers),
        warpgroup_mma=units.start,
        warpgroup_mma_wait=units.wait,
        describe=describe,
        _async_load=async_load,
        _pinned=lambda x: x,
    )
