"""The products of a token or two with experts of 4-bit floats.

One row of inputs would leave the matrix units' columns empty, and make a few programs with long
loops. So a step multiplies several *slices*, each one block of one pair: their weights lie one
under another, and their inputs side by side. Programs are then many, and load all at once.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.experts import shared_share
from sapwood.kernels.cuda.fp4_tiles import load_block, widen_block
from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both
from sapwood.kernels.cuda.planar.tiles import BLOCK_IN, activate_tile, load_order, tile_rows
from sapwood.kernels.cuda.products import outputs_of


@triton.jit
def fp4_pair_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor | None,
    shared_ptr: tl.tensor | None,
    shared_shares_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    DEPTH: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A few outputs of one pair's `up`, or with `shares`, of the sum of all a token's `down`s.

    A step takes DEPTH blocks of each pair, and is loaded AHEAD steps early. An `up` waits before it
    lets the `down` start, which may then read the choices, and so its weights, at once.
    """
    is_down: tl.constexpr = shares_ptr is not None
    num_weight_rows: tl.constexpr = 2 * OUT_WIDTH if GATED else OUT_WIDTH
    num_blocks: tl.constexpr = (IN_WIDTH + BLOCK_IN - 1) // BLOCK_IN
    num_steps: tl.constexpr = (num_blocks + DEPTH - 1) // DEPTH
    num_slices: tl.constexpr = BLOCK_PAIRS * DEPTH
    size: tl.constexpr = num_slices * BLOCK_OUT
    num_pairs: tl.constexpr = NUM_CHOSEN if is_down else 1
    out_block, row = tl.program_id(0), tl.program_id(1)
    if not is_down:
        await_inputs_for_both(DEPENDENT)
    order = load_order(size, NUM_WARPS)
    first_pair, depths = row * num_pairs, order // BLOCK_OUT % DEPTH
    ranks = tl.minimum(order // (BLOCK_OUT * DEPTH), num_pairs - 1) if is_down else 0
    # Past L1, which only a wait makes current.
    experts = tl.load(chosen_ptr + first_pair + ranks, cache_modifier=".cg")
    first_blocks = experts.to(tl.int64) * num_blocks + depths
    rows = tile_rows(out_block, order % BLOCK_OUT, BLOCK_OUT, OUT_WIDTH, GATED)
    loaded: tl.tuple = ()
    for step in tl.static_range(min(AHEAD, num_steps)):
        blocks = first_blocks + _within(step * DEPTH, depths, num_blocks, DEPTH)
        loaded += (load_block(values_ptr, scales_ptr, blocks, rows, num_weight_rows, GROUP, True),)
    own = tl.arange(0, BLOCK_PAIRS)[None, :]
    own_pairs = first_pair + tl.minimum(own, num_pairs - 1)
    stack_rows = tl.load(chosen_ptr + own_pairs, cache_modifier=".cg") * num_weight_rows
    stack_rows += tile_rows(
        out_block, tl.arange(0, BLOCK_OUT)[:, None], BLOCK_OUT, OUT_WIDTH, GATED
    )
    factors = tl.load(factors_ptr + stack_rows)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + stack_rows)
    outputs = outputs_of(out_block, GATED, BLOCK_OUT)
    places, is_output = row * OUT_WIDTH + outputs, outputs < OUT_WIDTH
    if is_down:
        await_inputs(DEPENDENT)
        shares = tl.load(shares_ptr + own_pairs, own < num_pairs, 0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + places, is_output)

    # With fewer than 16 columns, the compiler would choose slower instructions.
    slices = tl.arange(0, max(16, num_slices))
    x_rows = first_pair + slices[:, None] // DEPTH if is_down else row // NUM_CHOSEN
    columns = slices[:, None] % DEPTH * BLOCK_IN + tl.arange(0, BLOCK_IN)[None, :]
    inputs: tl.tuple = ()
    for step in tl.static_range(min(AHEAD, num_steps)):
        inputs += (_load_slices(x_ptr, x_rows, columns, step * DEPTH, num_pairs * DEPTH, IN_WIDTH),)
    y = tl.zeros((size, max(16, num_slices)), tl.float32)
    for step in tl.static_range(num_steps):
        if step + AHEAD < num_steps:
            blocks = first_blocks + _within((step + AHEAD) * DEPTH, depths, num_blocks, DEPTH)
            loaded += (
                load_block(values_ptr, scales_ptr, blocks, rows, num_weight_rows, GROUP, True),
            )
            inputs += (
                _load_slices(
                    x_ptr, x_rows, columns, (step + AHEAD) * DEPTH, num_pairs * DEPTH, IN_WIDTH
                ),
            )
        x = inputs[step]
        y = tl.dot(widen_block(loaded[step], NUM_WARPS, x.dtype), x.T, y, input_precision="ieee")

    # Only a slice's product with its own inputs counts.
    is_own = tl.arange(0, size)[:, None] // BLOCK_OUT == slices[None, :]
    y = tl.sum(tl.sum(tl.where(is_own, y, 0.0), 1).reshape(BLOCK_PAIRS, DEPTH, BLOCK_OUT), 1).T
    y = y * factors + bias
    y = tl.sum(y * shares, 1)[None, :] if is_down else activate_tile(y, GATED, ACTIVATION)
    if shared_ptr is not None:
        y += shared_share(shared_shares_ptr, row) * tl.load(shared_ptr + places, is_output)
    if residual_ptr is not None:
        y += residual
    tl.store(out_ptr + places, y, is_output)


@triton.jit
def _within(
    FIRST: tl.constexpr, depths: tl.tensor, NUM_BLOCKS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """FIRST, less what would take a slice past the last block, where its inputs are zeros."""
    return FIRST if FIRST + DEPTH <= NUM_BLOCKS else tl.minimum(FIRST, NUM_BLOCKS - 1 - depths)


@triton.jit
def _load_slices(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    FIRST_BLOCK: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    columns += FIRST_BLOCK * BLOCK_IN
    inside = (tl.arange(0, columns.shape[0])[:, None] < NUM_SLICES) & (columns < WIDTH)
    return tl.load(x_ptr + rows * WIDTH + columns, inside, 0.0)
