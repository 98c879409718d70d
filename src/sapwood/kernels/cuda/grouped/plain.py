"""Experts of 16-bit weights.

A program takes the tiles that are a grid apart. Its two consumers take those in turn, so one has
the matrix units while the other stores its results.
A block of a list is up to three *strips* of 64 pairs, and only those that hold any are multiplied.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
)

from sapwood.kernels.cuda.grouped.ring import ROWS_LAYOUT, SWIZZLED, store_rows
from sapwood.kernels.cuda.grouped.tiles import first_tile, later_tile, pairs_of
from sapwood.kernels.cuda.hopper import async_load, bulk_load
from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.products import activate_product
from sapwood.kernels.cuda.rings import await_room, await_sums, make_barriers, release, sums_layout

BLOCK_OUT = tl.constexpr(128)  # rows of weights
BLOCK_IN = tl.constexpr(64)
STRIP = tl.constexpr(64)


@gluon.jit(do_not_specialize=["num_tokens"])
def grouped_product_kernel(
    x_ptr: tl.tensor,
    weight_blocks: tma.tensor_descriptor,
    bias_ptr: tl.tensor | None,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.tensor,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`weight_blocks` describes [experts x halves, outputs, inputs]."""
    dtype: tl.constexpr = weight_blocks.dtype
    num_strips: tl.constexpr = T.num_stages * T.block_rows // STRIP
    weights_shape: tl.constexpr = [T.num_stages, T.halves, BLOCK_OUT // T.halves, BLOCK_IN]
    ring = (
        gl.allocate_shared_memory(dtype, [num_strips, STRIP, BLOCK_IN], SWIZZLED),
        gl.allocate_shared_memory(dtype, weights_shape, weight_blocks.layout),
        make_barriers(2 * T.num_stages, 128 + 1),  # each loading thread, and the copy engine
        make_barriers(T.num_stages, 1),
    )
    lists = counts_ptr, lists_ptr, num_tokens
    await_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (_consume, (ring, lists, bias_ptr, out_ptr, gl.constexpr(0), T)),
            (_consume, (ring, lists, bias_ptr, out_ptr, gl.constexpr(1), T)),
            (_load, (ring, lists, x_ptr, weight_blocks, T)),
        ],
        [4, 4],
        [224, 56],
    )


@gluon.jit
def _arrival(ring: tl.tuple, turn: tl.tensor, i: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The barrier and the phase of step i of a program's tile.

    Each consumer has barriers of its own, since it would lose count of phases that it sat out.
    """
    own_step = turn // 2 * T.num_steps + i
    place = turn % 2 * T.num_stages + own_step % T.num_stages
    return ring[2].index(place), own_step // T.num_stages & 1


@gluon.jit
def _load(
    ring: tl.tuple,
    lists: tl.tuple,
    x_ptr: tl.tensor,
    weight_blocks: tma.tensor_descriptor,
    T: tl.constexpr,
) -> None:
    inputs, weights, _, emptied = ring
    num_strips: tl.constexpr = T.block_rows // STRIP
    columns = gl.arange(0, BLOCK_IN, gl.SliceLayout(0, ROWS_LAYOUT))[None, :]
    tile, search = first_tile(lists, _number_of(0), T)
    turn = 0
    while tile[3] > 0:
        first_output = tile[1] * (BLOCK_OUT // T.halves)
        pairs: tl.tuple = ()
        for strip in gl.static_range(num_strips):
            pairs += (pairs_of(lists, tile, strip * STRIP, STRIP),)
        for i in range(T.num_steps):
            step, arrival = turn * T.num_steps + i, _arrival(ring, turn, i, T)[0]
            stage = step % T.num_stages
            await_room(emptied, step, T)
            mbarrier.expect(arrival, weight_blocks.block_type.nbytes)
            place = [tile[0] * T.halves, first_output, i * BLOCK_IN]
            bulk_load(weight_blocks, place, arrival, weights.index(stage))
            for strip in gl.static_range(num_strips):
                if tile[3] > strip * STRIP:
                    rows = (pairs[strip] // T.pairs_per_row).to(gl.int64)
                    sources = x_ptr + i * BLOCK_IN + columns + rows * T.in_width
                    async_load(inputs.index(stage * num_strips + strip), sources, pairs[strip] >= 0)
            async_copy.mbarrier_arrive(arrival, increment_count=False)
        turn += 1
        tile, search = later_tile(lists, search, _number_of(turn), T)


@gluon.jit
def _consume(
    ring: tl.tuple,
    lists: tl.tuple,
    bias_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    CONSUMER: tl.constexpr,
    T: tl.constexpr,
) -> None:
    width: tl.constexpr = BLOCK_OUT // T.halves
    activation: tl.constexpr = T.activation
    indices = gl.arange(0, BLOCK_OUT, gl.SliceLayout(0, sums_layout(BLOCK_OUT)))
    tile, search = first_tile(lists, _number_of(CONSUMER), T)
    turn = gl.to_tensor(CONSUMER)
    while tile[3] > 0:
        first_output = tile[1] * width
        for num_strips in gl.static_range(1, T.block_rows // STRIP + 1):
            if (tile[3] + STRIP - 1) // STRIP == num_strips:
                sums = _multiply(ring, turn, num_strips, T)
                weight_rows = gl.minimum(first_output + indices % width, T.out_width - 1)
                weight_rows += (tile[0] * T.halves + indices // width) * T.out_width
                for i in gl.static_range(num_strips):
                    pairs = pairs_of(lists, tile, i * STRIP, STRIP)
                    y = activate_product(sums[i], bias_ptr, weight_rows, T.halves > 1, activation)
                    store_rows(out_ptr, y, pairs, first_output, T)
        turn += 2
        tile, search = later_tile(lists, search, _number_of(turn), T)


@gluon.jit
def _multiply(
    ring: tl.tuple, turn: tl.tensor, NUM_STRIPS: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """The sums of each strip. A step's products run on while the next one's are started."""
    inputs, weights, _, emptied = ring
    sums = (gl.zeros((STRIP, BLOCK_OUT), gl.float32, sums_layout(BLOCK_OUT)),) * NUM_STRIPS
    for i in range(T.num_steps):
        step, arrival = turn * T.num_steps + i, _arrival(ring, turn, i, T)
        mbarrier.wait(arrival[0], arrival[1])
        right = weights.index(step % T.num_stages).reshape((BLOCK_OUT, BLOCK_IN)).permute((1, 0))
        started: tl.tuple = ()
        for strip in gl.static_range(NUM_STRIPS):
            left = inputs.index(step % T.num_stages * (T.block_rows // STRIP) + strip)
            started += (warpgroup_mma(left, right, sums[strip], is_async=True),)
        sums = await_sums(started, NUM_STRIPS)
        release(emptied, step - 1, i > 0, T)
    sums = await_sums(sums, 0)
    release(emptied, (turn + 1) * T.num_steps - 1, True, T)
    return sums


@gluon.jit
def _number_of(turn: tl.tensor) -> tl.tensor:
    return gl.program_id(0) + turn * gl.num_programs(0)
