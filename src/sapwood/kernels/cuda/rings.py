"""The barriers of a ring of `T.num_stages` stages in shared memory, and its consumers' sums."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from sapwood.kernels.cuda.hopper import barrier


@gluon.constexpr_function
def sums_layout(num_columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, num_columns, 16])


@gluon.jit
def make_barriers(SIZE: tl.constexpr, NUM_ARRIVALS: tl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(SIZE):
        mbarrier.init(barriers.index(i), count=NUM_ARRIVALS)
    return barriers


@gluon.jit
def await_room(emptied: gl.shared_memory_descriptor, step: tl.tensor, T: tl.constexpr) -> None:
    """Until the step before it in its stage has been released, if there is one."""
    mbarrier.wait(emptied.index(step % T.num_stages), step // T.num_stages + 1 & 1)


@gluon.jit
def release(
    emptied: gl.shared_memory_descriptor, step: tl.tensor, exists: tl.tensor, T: tl.constexpr
) -> None:
    barrier()  # one thread then speaks for all four warps
    mbarrier.arrive(emptied.index((step + T.num_stages) % T.num_stages), pred=exists)


@gluon.jit
def await_sums(sums: tl.tuple, NUM_OUTSTANDING: tl.constexpr) -> tl.tuple:
    done = warpgroup_mma_wait(NUM_OUTSTANDING, deps=sums)
    return done if len(sums) > 1 else (done,)
