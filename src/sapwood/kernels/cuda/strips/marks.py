"""The barriers at which consumers mark a turn's weights as *taken*.

That frees those weights' slot, and the consumer's hold on the inputs that it multiplied last.
Around each arrival at a barrier of its own, Triton makes all four warps meet twice. So these lie in
shared memory that it does not know of, and each warp arrives by itself.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

MARK_BYTES = 1024  # which keeps Triton's buffers aligned

_MAKE = tl.constexpr(
    f".shared .align {MARK_BYTES} .b8 marks[{MARK_BYTES}];"
    "{ .reg .pred p; .reg .u32 t, at; mov.u32 t, %tid.x; mov.u32 at, marks;"
    "setp.lt.u32 p, t, $1; mad.lo.u32 at, t, 8, at; @p mbarrier.init.shared.b64 [at], 4; } // $0"
)
# Without the shuffle, the assembler would work the address out again at each use.
_FIND = tl.constexpr("mov.u32 $0, marks; shfl.sync.idx.b32 $0, $0, $1, 31, -1;")
_ONE_ARRIVES = "elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$1];"
_ARRIVE = tl.constexpr("{ .reg .pred p; " + _ONE_ARRIVES + " } // $0")
# It never loops. But the assembler then widens all weights first, and not during the turn.
_ARRIVE_EARLY = tl.constexpr(
    "{ .reg .pred p; again: " + _ONE_ARRIVES + "setp.eq.u32 p, $1, 0; @p bra.uni again; } // $0"
)
_WAIT = tl.constexpr(
    "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2;"
    "@!p bra.uni again; } // $0"
)


@gluon.jit
def make_marks(T: tl.constexpr) -> None:
    gl.inline_asm_elementwise(_MAKE, "=r,r", [gl.to_tensor(T.num_turns)], gl.int32, False, 1)


@gluon.jit
def find_marks() -> tl.tensor:
    return gl.inline_asm_elementwise(_FIND, "=r,r", [gl.to_tensor(0)], gl.int32, False, 1)


@gluon.jit
def mark_taken(marks: tl.tensor, turn: tl.tensor, T: tl.constexpr) -> None:
    """The next copy can overtake reads that have not been used. A fence stops that, but is slow."""
    if T.frees_early:
        fence_async_shared()
    asm: tl.constexpr = _ARRIVE_EARLY if T.frees_early else _ARRIVE
    gl.inline_asm_elementwise(asm, "=r,r", [marks + turn % T.num_turns * 8], gl.int32, False, 1)


@gluon.jit
def await_taken(marks: tl.tensor, turn: tl.tensor, T: tl.constexpr) -> None:
    """A negative turn, down to a whole ring before the first, counts as taken."""
    later = turn + T.num_turns
    arguments = marks + later % T.num_turns * 8, later // T.num_turns + 1 & 1
    gl.inline_asm_elementwise(_WAIT, "=r,r,r", arguments, gl.int32, False, 1)
