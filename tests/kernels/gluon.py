"""Gluon has no interpreter, so this runs a module of it in Triton's.

Layouts mean nothing here. Copies and products take effect as late as they may, and a buffer holds
NaN while a copy is on its way, so a kernel that waits too little or reuses too soon goes wrong.
Each group of warps is a thread, and runs until it has to wait. Races within a group are beyond it.
"""

import threading
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.interpreter import TensorHandle

SLAB = 64


def value(x):
    return x.handle.data.item() if isinstance(x, tl.tensor) else int(x)


def nothing(*args, **options):
    return None


class Warps:
    """Only the thread that holds the lock runs."""

    def __init__(self):
        self.changed, self.waiting, self.errors, self.num_alive = threading.Condition(), [], [], 0

    def run(self, jobs, *sizes):
        self.errors, self.num_alive = [], len(jobs)
        threads = [threading.Thread(target=self._work, args=job) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]

    def _work(self, function, args):
        with self.changed:
            try:
                function.rewrite()(*(tl.constexpr(x) if type(x) is int else x for x in args))
            except BaseException as error:
                self.errors.append(error)
            self.num_alive -= 1
            self.changed.notify_all()

    def until(self, is_ready):
        self.waiting.append(is_ready)
        try:
            while not is_ready():
                is_stuck = len(self.waiting) == self.num_alive and not any(
                    x() for x in self.waiting
                )
                assert not (is_stuck or self.errors), "it would wait for ever"
                self.changed.notify_all()
                self.changed.wait()
        finally:
            self.waiting.remove(is_ready)


WARPS = Warps()


class Shared:
    """`places` are in `memory`, which holds a matrix as one strip of 64 columns after another."""

    def __init__(self, dtype, memory, places):
        self.dtype, self.memory, self.places, self.shape = dtype, memory, places, places.shape

    @staticmethod
    def allocate(dtype, shape, layout, numbers=None):
        if numbers is not None:
            return SimpleNamespace(load=lambda layout: numbers)
        if dtype == tl.int64:
            barriers = [Barrier() for _ in range(value(shape[0]))]
            return SimpleNamespace(shape=shape, index=lambda i: barriers[value(i)])
        if dtype == tl.int32:
            places = np.arange(np.prod([*map(value, shape)])).reshape([*map(value, shape)])
            return Shared(dtype, np.full(places.size, -1, np.int32), places)
        memory = np.full(np.prod([*map(value, shape)]), np.nan, np.float16)
        return Shared(dtype, memory, memory).view(dtype, shape, layout)

    def view(self, dtype, shape, layout):
        *outer, height, width = map(value, shape)
        strips = np.arange(len(self.memory)).reshape(*outer, width // SLAB, height, SLAB)
        return Shared(dtype, self.memory, strips.swapaxes(-2, -3).reshape(*outer, height, width))

    def index(self, i):
        return Shared(self.dtype, self.memory, self.places[value(i)])

    def permute(self, order):
        return Shared(self.dtype, self.memory, self.places.transpose(order))

    def load(self, layout=None):
        handle = TensorHandle(self.memory[self.places], self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, list(self.shape)))

    def promise(self, numbers):
        """Returns what completes the copy."""
        self.memory[self.places] = -1 if self.dtype == tl.int32 else np.nan  # as scales, also NaN
        return lambda: self.memory.put(self.places, numbers)


class Barrier:
    def init(self, count):
        self.phase, self.count = 0, value(count)
        self.num_arrived, self.num_bytes, self.copies = 0, 0, []

    def arrive(self, pred=True):
        self.num_arrived += value(pred)
        assert self.num_arrived <= self.count, "the previous phase was never waited for"

    def expect(self, num_bytes):
        self.num_bytes += value(num_bytes)
        self.arrive()

    def wait(self, phase):
        WARPS.until(lambda: value(phase) != self.phase or self._is_complete())
        if value(phase) == self.phase:
            for finish in self.copies:
                finish()
            self.phase, self.num_arrived, self.copies = 1 - self.phase, 0, []

    def _is_complete(self):
        return self.num_arrived == self.count and not self.num_bytes


def describe(pages):
    return SimpleNamespace(pages=pages.numpy(), dtype=tl.float16, layout=None)


def bulk_load(source, place, barrier, target):
    page, head, row, column = map(value, place)
    numbers = np.zeros(target.shape[2:], np.float16)
    numbers[-row:] = source.pages[page, head, : len(numbers) + row, column : column + SLAB]
    barrier.num_bytes -= numbers.nbytes
    barrier.copies.append(target.promise(numbers))


class Copies:
    def __init__(self):
        self.groups = [[]]  # the last is still open

    def start(self, target, pointers, mask, **options):
        self.groups[-1].append(target.promise(tl.load(pointers, mask, 0).handle.data))

    def commit_group(self):
        self.groups.append([])

    def wait_group(self, num_outstanding):
        while len(self.groups) > value(num_outstanding) + 1:
            for finish in self.groups.pop(0):
                finish()


class MatrixUnits:
    def __init__(self):
        self.running, self.turns = defaultdict(list), Counter()

    def start(self, a, b, sums, *, is_async, use_acc=True):
        product = SimpleNamespace(operands=(a, b, sums if use_acc else None))
        self.running[threading.get_ident()].append(product)
        return product

    def wait(self, num_outstanding, deps):
        running = self.running[threading.get_ident()]
        while len(running) > num_outstanding:
            product = running.pop(0)
            product.result = tl.dot(*map(self._read, product.operands))
        return [*map(self._read, deps)] if len(deps) > 1 else self._read(*deps)

    @staticmethod
    def _read(x):
        return x.load() if isinstance(x, Shared) else getattr(x, "result", x)

    def meet(self, instruction, consumer):
        consumer = value(consumer)
        if "sync" in str(instruction):
            WARPS.until(lambda: self.turns[consumer])
        else:
            assert not self.turns[consumer], "two arrivals would open the barrier by themselves"
        self.turns[consumer] ^= 1


class Language:
    """What is not here is as in Triton."""

    BlockedLayout = SliceLayout = DotOperandLayout = num_warps = staticmethod(nothing)
    NVMMADistributedLayout = SwizzledSharedLayout = staticmethod(nothing)
    allocate_shared_memory = staticmethod(Shared.allocate)
    warp_specialize = staticmethod(WARPS.run)
    arange = staticmethod(lambda start, end, layout: tl.arange(start, int(end)))
    zeros = staticmethod(lambda shape, dtype, layout: tl.full(shape, 0, dtype))
    full = staticmethod(lambda shape, fill, dtype, layout: tl.full(shape, fill, dtype))
    convert_layout = staticmethod(lambda x, layout: x)
    to_tensor = staticmethod(lambda x: tl.full((), value(x), tl.int32))

    def __getattr__(self, name):
        return getattr(tl, name)


def interpret(*modules):
    units, copies = MatrixUnits(), Copies()
    barriers = {x: getattr(Barrier, x) for x in ("init", "arrive", "expect", "wait")}
    idle = "_product_layout", "_in_each_warp", "swizzled", "barrier", "fence_async_shared", "_touch"
    idle += (
        *(f"{x}_layout" for x in ("words", "lanes", "copied", "inputs", "kept", "ends")),
        "along",
    )
    stand_ins = dict.fromkeys(idle, nothing) | {
        "gl": Language(),
        "mbarrier": SimpleNamespace(MBarrierLayout=nothing, **barriers),
        "mma_v2": lambda a, b, sums: tl.dot(a, b, sums),
        "async_load": copies.start,
        "warpgroup_mma": units.start,
        "warpgroup_mma_wait": units.wait,
        "async_copy": copies,
        "view": Shared.view,
        "bulk_load": bulk_load,
        "describe": describe,
        "_meet": units.meet,
        "_pinned": lambda x: x,
    }
    tl.block_type.layout = None
    for names in map(vars, modules):
        for name, found in names.items():
            if name in stand_ins:
                names[name] = stand_ins[name]
            elif isinstance(found, GluonJITFunction):
                names[name] = triton.jit(found.fn)
