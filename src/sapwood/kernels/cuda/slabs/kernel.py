"""Sets up a program's shared memory, and gives each warp its job."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.launch import release_next
from sapwood.kernels.cuda.slabs.consuming import consume
from sapwood.kernels.cuda.slabs.loading import load_inputs, load_weights

LOADER_REGISTERS = tl.constexpr(32)


@gluon.jit(do_not_specialize=["num_rows", "num_tiles", "num_blocks"])
def slab_product_kernel(
    x_blocks: tma.tensor_descriptor,
    weight_blocks: tma.tensor_descriptor,
    scales: tl.tuple,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_width: tl.tensor,
    num_tiles: tl.tensor,
    num_blocks: tl.tensor,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`num_blocks` are a program's in each tile. A pair has only one tile."""
    release_next(DEPENDENT)
    # A descriptor is followed by its sizes and strides.
    x_map = ptx.parameter_address("slab_product_kernel_param_0")
    weight_map = ptx.parameter_address("slab_product_kernel_param_5")
    thread = ptx.do("mov.u32 $0, %tid.x;")
    warp = ptx.from_first_thread(thread >> 5)
    num_consumers: tl.constexpr = 4 * T.num_groups
    if warp == num_consumers:
        ptx.run("prefetch.tensormap [$1]; prefetch.tensormap [$2];", ",l,l", (weight_map, x_map))
    memory = gl.allocate_shared_memory(gl.int64, [T.weights.end // 8, 1], mbarrier.MBarrierLayout())
    mbarrier.init(memory.index(0), count=1)
    _make_barriers(thread, tl.constexpr(T.inputs), num_consumers)
    _make_barriers(
        thread, tl.constexpr(T.weights), num_consumers * T.weights.depth // T.inputs.depth
    )
    ptx.do("fence.mbarrier_init.release.cluster; bar.sync 0;")

    sizes = num_rows, out_width, num_tiles, num_blocks
    if warp < num_consumers:
        if T.registers:
            ptx.do(ptx.filled_in("setmaxnreg.inc.sync.aligned.u32 %d;", tl.constexpr(T.registers)))
        consume(thread, warp, sizes, (scales, bias_ptr, residual_ptr, out_ptr), T)
    else:
        if T.registers:
            ptx.do(ptx.filled_in("setmaxnreg.dec.sync.aligned.u32 %d;", LOADER_REGISTERS))
        if warp == num_consumers:
            if ptx.is_elected():
                load_weights(weight_map, sizes, T)
        elif warp == num_consumers + 1:  # noqa: SIM102
            if ptx.is_elected():
                load_inputs(x_map, sizes, T)
        if T.num_splits == 2:  # not sooner, since no lane could then exit until all had arrived
            ptx.do("bar.warp.sync -1; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def _make_barriers(thread: tl.tensor, R: tl.constexpr, NUM_RELEASES: tl.constexpr) -> None:
    """Each warp of consumers releases its stages after every step."""
    if thread < 2 * R.num_stages:
        num_arrivals = gl.where(thread % 2 == 0, 1, NUM_RELEASES)
        ptx.make_barrier(ptx.shared_base() + R.barriers + 8 * thread, num_arrivals)
