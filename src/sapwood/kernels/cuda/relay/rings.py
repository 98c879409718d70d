"""How the warps wait for each other.

A *ring* is buffers that numbered blocks take in turn, and for each buffer a barrier that flips when
it is full, and one that flips when every consumer has released it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sapwood.kernels.cuda.hopper import barrier
from sapwood.kernels.cuda.relay.geometry import SLAB

# Triton renamed this after 3.6.
_Shared = gl.shared_memory_descriptor
view = getattr(_Shared, "reinterpret", None) or _Shared._reinterpret


@gluon.constexpr_function
def swizzled(rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


@gluon.jit
def new_ring(
    dtype: tl.constexpr,
    NUM_BUFFERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    G: tl.constexpr,
) -> tl.tuple:
    num_slabs: tl.constexpr = NUM_BUFFERS * WIDTH // SLAB
    slabs = gl.allocate_shared_memory(dtype, [num_slabs, HEIGHT, SLAB], swizzled(2))
    full = gl.allocate_shared_memory(gl.int64, [NUM_BUFFERS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [NUM_BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(NUM_BUFFERS):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=G.num_consumers)
    return slabs, full, free


@gluon.jit
def columns_of(
    ring: tl.tuple, index: tl.tensor, WIDTH: tl.constexpr
) -> gl.shared_memory_descriptor:
    """One run of so many, counting through all of its buffers."""
    shape: tl.constexpr = ring[0].shape[0] * SLAB // WIDTH, ring[0].shape[1], WIDTH
    return view(ring[0], ring[0].dtype, shape, swizzled(2)).index(index)


@gluon.jit
def _place(ring: tl.tuple, number: tl.tensor) -> tl.tuple:
    """That block's buffer, and the parity of its lap."""
    number = gl.to_tensor(number).to(gl.uint32)
    return (number % ring[1].shape[0]).to(gl.int32), (number // ring[1].shape[0] & 1).to(gl.int32)


@gluon.jit
def await_free(ring: tl.tuple, number: tl.tensor) -> tl.tensor:
    slot, lap = _place(ring, number)
    mbarrier.wait(ring[2].index(slot), lap ^ 1)
    return slot


@gluon.jit
def await_full(ring: tl.tuple, number: tl.tensor) -> tl.tensor:
    slot, lap = _place(ring, number)
    mbarrier.wait(ring[1].index(slot), lap)
    return slot


@gluon.jit
def release(ring: tl.tuple, number: tl.tensor) -> None:
    barrier()  # one thread arrives for the whole consumer
    mbarrier.arrive(ring[2].index(_place(ring, number)[0]))


@gluon.jit
def release_too(ring: tl.tuple, number: tl.tensor, is_done: tl.tensor) -> None:
    """Just after a `release`, whose barrier it shares."""
    mbarrier.arrive(ring[2].index(_place(ring, number)[0]), pred=is_done)


@gluon.jit
def take_turn(INDEX: tl.constexpr, G: tl.constexpr) -> None:
    if G.num_consumers > 1:
        _meet("bar.sync $1, 256; // $0", INDEX)


@gluon.jit
def pass_turn(INDEX: tl.constexpr, G: tl.constexpr) -> None:
    if G.num_consumers > 1:
        _meet("bar.arrive $1, 256; // $0", (INDEX + 1) % G.num_consumers)


@gluon.jit
def _meet(INSTRUCTION: tl.constexpr, INDEX: tl.constexpr) -> None:
    """At that consumer's hardware barrier, which lies above those that Triton uses."""
    gl.inline_asm_elementwise(INSTRUCTION, "=r,n", [gl.to_tensor(8 + INDEX)], gl.int32, False, 1)
