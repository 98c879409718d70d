"""Single instructions, on addresses in shared memory."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# The clock's upper word counts units of 4 s. After a minute, an error is better than a hang.
_WAIT = tl.constexpr("""{ .reg .pred p; .reg .b32 start, waited;
    mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @p bra.uni DONE;
    mov.u32 start, %globaltimer_hi;
    AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @p bra.uni DONE;
    mov.u32 waited, %globaltimer_hi; sub.u32 waited, waited, start;
    setp.lt.u32 p, waited, 15; @p bra.uni AGAIN;
    trap;
    DONE: }""")


@gluon.constexpr_function
def filled_in(text: str, *values: object) -> str:
    return text % values


@gluon.jit
def run(TEXT: tl.constexpr, TYPES: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """$0 is a result, which may be left unset."""
    return gl.inline_asm_elementwise(TEXT, "=r" + TYPES, operands, gl.int32, False, 1)


@gluon.jit
def do(TEXT: tl.constexpr) -> tl.tensor:
    return run(TEXT, "", ())


@gluon.jit
def shared_base() -> tl.tensor:
    """The address of the program's largest allocation, which Triton puts first."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", (), gl.uint32, True, 1)


@gluon.jit
def is_elected() -> tl.tensor:
    """True in one thread of a warp."""
    return do("{ .reg .pred p; elect.sync _|p, -1; selp.u32 $0, 1, 0, p; }") != 0


@gluon.jit
def from_first_thread(x: tl.tensor) -> tl.tensor:
    """Of the warp. The assembler then knows it to be the same in all, and keeps it only once."""
    return run("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", ",r", (x,))


@gluon.jit
def evict_first() -> tl.tensor:
    """The policy of a copy whose lines are to leave L2 before any others."""
    text: tl.constexpr = "createpolicy.fractional.L2::evict_first.b64 $0;"
    return gl.inline_asm_elementwise(text, "=l", (), gl.int64, True, 1)


@gluon.jit
def make_barrier(barrier: tl.tensor, num_arrivals: tl.tensor) -> None:
    run("mbarrier.init.shared::cta.b64 [$1], $2;", ",r,r", (barrier, num_arrivals))


@gluon.jit
def expect(barrier: tl.tensor, NUM_BYTES: tl.constexpr) -> None:
    run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", ",r,r", (barrier, NUM_BYTES))


@gluon.jit
def arrive(barrier: tl.tensor, does: tl.tensor) -> None:
    run(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p mbarrier.arrive.shared::cta.b64 _, [$1]; }",
        ",r,r",
        (barrier, does.to(gl.int32)),
    )


@gluon.jit
def wait(barrier: tl.tensor, phase: tl.tensor) -> None:
    run(_WAIT, ",r,r", (barrier, phase))


@gluon.jit
def parameter_address(NAME: tl.constexpr) -> tl.tensor:
    text: tl.constexpr = filled_in("mov.b64 $0, %s; cvta.param.u64 $0, $0;", NAME)
    return gl.inline_asm_elementwise(text, "=l", (), gl.int64, True, 1)


@gluon.jit
def in_program(address: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The same place, in that program of the cluster."""
    return run("mapa.shared::cluster.u32 $0, $1, $2;", ",r,r", (address, rank))
