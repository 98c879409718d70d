"""The barriers at which consumers mark a turn's weights as *taken*.

That frees those weights' slot, and the consumer's hold on the inputs that it multiplied last.
Around each arrival at a barrier of its own, Triton makes all four warps meet twice. So these lie in
shared memory that it does not know of, and each warp arrives by itself.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from sapwood.kernels.cuda import ptx

MARK_BYTES = 1024  # which keeps Triton's buffers aligned

_DECLARE = tl.constexpr(f".shared .align {MARK_BYTES} .b8 marks[{MARK_BYTES}];")


@gluon.jit
def make_marks(T: tl.constexpr) -> None:
    ptx.do(_DECLARE)
    thread = ptx.do("mov.u32 $0, %tid.x;")
    if thread < T.num_turns:
        ptx.make_barrier(ptx.do("mov.u32 $0, marks;") + 8 * thread, gl.to_tensor(4))


@gluon.jit
def find_marks() -> tl.tensor:
    """Without the shuffle, the assembler would work the address out again at each use."""
    return ptx.do("mov.u32 $0, marks; shfl.sync.idx.b32 $0, $0, 0, 31, -1;")


@gluon.jit
def mark_taken(marks: tl.tensor, turn: tl.tensor, T: tl.constexpr) -> None:
    """The next copy can overtake reads that have not been used. A fence stops that, but is slow."""
    if T.frees_early:
        fence_async_shared()
    ptx.arrive(marks + turn % T.num_turns * 8, ptx.is_elected())


@gluon.jit
def await_taken(marks: tl.tensor, turn: tl.tensor, T: tl.constexpr) -> None:
    """A negative turn, down to a whole ring before the first, counts as taken."""
    later = turn + T.num_turns
    ptx.wait(marks + later % T.num_turns * 8, later // T.num_turns + 1 & 1)
