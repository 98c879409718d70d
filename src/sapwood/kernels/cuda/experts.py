"""The products of chosen experts: pair by pair for a token or two, and by expert for more.

Grids depend only on the number of tokens, so a graph serves any routing.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both
from sapwood.kernels.cuda.products import (
    activate_product,
    outputs_of,
    sum_eights,
    vector_product_kernel,
    weight_rows_of,
)
from sapwood.kernels.cuda.stagger import await_turn


@triton.jit(do_not_specialize=["num_tokens"])
def pair_up_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    shared_weight_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    chosen_ptr: tl.tensor,
    inner_ptr: tl.tensor,
    shared_inner_ptr: tl.tensor | None,
    eps: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    INNER_WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """It waits before it lets `pair_down_kernel` start, which may then read the choices at once.

    A shared expert's programs come first, and fetch their weights while the choices are made.
    """
    halves: tl.constexpr = 2 if GATED else 1
    num_blocks: tl.constexpr = (halves * INNER_WIDTH + BLOCK_OUT - 1) // BLOCK_OUT
    num_shared_blocks: tl.constexpr = (halves * SHARED_WIDTH + BLOCK_OUT - 1) // BLOCK_OUT
    program = tl.program_id(0) - num_tokens * num_shared_blocks
    if shared_weight_ptr is not None:  # noqa: SIM102
        if program < 0:
            token = tl.program_id(0) // num_shared_blocks
            vector_product_kernel(
                x_ptr=x_ptr + token * WIDTH,
                weight_ptr=shared_weight_ptr,
                bias_ptr=None,
                norm_ptr=norm_ptr,
                residual_ptr=None,
                out_ptr=shared_inner_ptr + token * SHARED_WIDTH,
                normed_ptr=None,
                eps=eps,
                out_width=SHARED_WIDTH,
                out_block=tl.program_id(0) % num_shared_blocks,
                gap_cycles=None,
                num_staggered=None,
                NUM_ROWS=1,
                IN_WIDTH=WIDTH,
                GATED=GATED,
                ACTIVATION=ACTIVATION,
                BLOCK_OUT=BLOCK_OUT,
                BLOCK_IN=BLOCK_IN,
                DEPENDENT=DEPENDENT,
            )
            return
    pair = program // num_blocks
    await_inputs_for_both(DEPENDENT)
    first_row = tl.load(chosen_ptr + pair).to(tl.int64) * halves * INNER_WIDTH
    if bias_ptr is not None:
        bias_ptr += first_row
    vector_product_kernel(
        x_ptr=x_ptr + pair // NUM_CHOSEN * WIDTH,
        weight_ptr=weight_ptr + first_row * WIDTH,
        bias_ptr=bias_ptr,
        norm_ptr=norm_ptr,
        residual_ptr=None,
        out_ptr=inner_ptr + pair * INNER_WIDTH,
        normed_ptr=None,
        eps=eps,
        out_width=INNER_WIDTH,
        out_block=program % num_blocks,
        gap_cycles=None,
        num_staggered=None,
        NUM_ROWS=1,
        IN_WIDTH=WIDTH,
        GATED=GATED,
        ACTIVATION=ACTIVATION,
        BLOCK_OUT=BLOCK_OUT,
        BLOCK_IN=BLOCK_IN,
        DEPENDENT=False,
    )


@triton.jit(do_not_specialize=["gap_cycles", "num_staggered"])
def pair_down_kernel(
    inner_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    shared_inner_ptr: tl.tensor | None,
    shared_weight_ptr: tl.tensor | None,
    shared_shares_ptr: tl.tensor | None,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    gap_cycles: tl.tensor,
    num_staggered: tl.tensor,
    WIDTH: tl.constexpr,
    INNER_WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program sums a few of a token's outputs over all of its experts, a shared one too."""
    await_turn(gap_cycles, num_staggered, DEPENDENT)
    token, first_pair = tl.program_id(1), tl.program_id(1) * NUM_CHOSEN
    weight_rows = weight_rows_of(tl.program_id(0), WIDTH, False, BLOCK_OUT)[:, None]
    rows: tl.tuple = ()
    for rank in tl.static_range(NUM_CHOSEN):
        # Past L1, which only a wait makes current.
        expert = tl.load(chosen_ptr + first_pair + rank, cache_modifier=".cg").to(tl.int64)
        rows += (expert * WIDTH + weight_rows,)
    outputs = outputs_of(tl.program_id(0), False, BLOCK_OUT)
    sums = tl.zeros((BLOCK_OUT, BLOCK_IN // 8), tl.float32)
    widest: tl.constexpr = max(INNER_WIDTH, SHARED_WIDTH)
    for start in tl.static_range(0, widest, BLOCK_IN):
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        inside, inside_shared = columns < INNER_WIDTH, columns < SHARED_WIDTH
        weights: tl.tuple = ()
        for rank in tl.static_range(NUM_CHOSEN if start < INNER_WIDTH else 0):
            places = weight_ptr + rows[rank] * INNER_WIDTH + columns
            weights += (tl.load(places, inside, 0.0, eviction_policy="evict_first"),)
        if start < SHARED_WIDTH:
            places = shared_weight_ptr + weight_rows.to(tl.int64) * SHARED_WIDTH + columns
            shared_weights = tl.load(places, inside_shared, 0.0, eviction_policy="evict_first")
        if start == 0:
            await_inputs(DEPENDENT)
            if residual_ptr is not None:
                residual = tl.load(residual_ptr + token * WIDTH + outputs, outputs < WIDTH)
        for rank in tl.static_range(NUM_CHOSEN if start < INNER_WIDTH else 0):
            x = tl.load(inner_ptr + (first_pair + rank) * INNER_WIDTH + columns, inside, 0.0)
            products = sum_eights(weights[rank].to(tl.float32) * x.to(tl.float32))
            sums += products * tl.load(shares_ptr + first_pair + rank)
        if start < SHARED_WIDTH:
            x = tl.load(shared_inner_ptr + token * SHARED_WIDTH + columns, inside_shared, 0.0)
            products = sum_eights(shared_weights.to(tl.float32) * x.to(tl.float32))
            sums += products * shared_share(shared_shares_ptr, token)
    y = tl.sum(sums, 1, keep_dims=True)
    if bias_ptr is not None:
        for rank in tl.static_range(NUM_CHOSEN):
            y += tl.load(bias_ptr + rows[rank]) * tl.load(shares_ptr + first_pair + rank)
    y = y.T
    if residual_ptr is not None:
        y += residual
    tl.store(out_ptr + token * WIDTH + outputs, y, outputs < WIDTH)


@triton.jit
def shared_share(shares_ptr: tl.tensor | None, token: tl.tensor) -> tl.tensor:
    return 1.0 if shares_ptr is None else tl.load(shares_ptr + token)


@triton.jit(do_not_specialize=["num_tokens"])
def listed_product_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    HALVES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes a block of one expert's list, and writes a block of those pairs' outputs.

    Programs beyond the last list do nothing. With HALVES, a block that is at most half full does
    half the arithmetic.
    """
    num_weight_rows: tl.constexpr = 2 * OUT_WIDTH if GATED else OUT_WIDTH
    num_out_blocks: tl.constexpr = (num_weight_rows + BLOCK_OUT - 1) // BLOCK_OUT
    row_block, out_block = tl.program_id(0) // num_out_blocks, tl.program_id(0) % num_out_blocks
    await_inputs(DEPENDENT)
    expert, before = locate_block(counts_ptr, row_block, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_ROWS)
    if expert >= NUM_EXPERTS:
        return
    first_place = (row_block - tl.sum(before)) * BLOCK_ROWS
    num_left = tl.load(counts_ptr + expert) - first_place
    lists_ptr += expert * num_tokens + first_place
    weight_ptr += expert.to(tl.int64) * num_weight_rows * IN_WIDTH
    if bias_ptr is not None:
        bias_ptr += expert * num_weight_rows
    for halving in tl.static_range(2 if HALVES else 1):
        if not HALVES or (num_left <= BLOCK_ROWS // 2) == halving:
            _multiply_pairs(
                (x_ptr, weight_ptr, lists_ptr, out_ptr, num_left, out_block),
                bias_ptr,
                PAIRS_PER_ROW,
                OUT_WIDTH,
                IN_WIDTH,
                GATED,
                ACTIVATION,
                BLOCK_ROWS >> halving,
                BLOCK_OUT,
                BLOCK_IN,
            )


@triton.jit
def _multiply_pairs(
    operands: tl.tuple,
    bias_ptr: tl.tensor | None,
    PAIRS_PER_ROW: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    x_ptr, weight_ptr, list_ptr, out_ptr, num_pairs, out_block = operands
    places, columns = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_IN)[None, :]
    is_listed = places < num_pairs
    pairs = tl.load(list_ptr + places, is_listed, 0).to(tl.int64)
    x_ptrs = x_ptr + pairs // PAIRS_PER_ROW * IN_WIDTH + columns
    # The matrix units want 64 rows on the left, so with fewer the weights go there.
    swapped: tl.constexpr = BLOCK_ROWS < 64
    weight_rows = weight_rows_of(out_block, OUT_WIDTH, GATED, BLOCK_OUT)
    weight_ptrs = weight_ptr + weight_rows[:, None] * IN_WIDTH + columns
    y = tl.zeros((BLOCK_OUT, BLOCK_ROWS) if swapped else (BLOCK_ROWS, BLOCK_OUT), tl.float32)
    for start in range(0, IN_WIDTH, BLOCK_IN):
        inside = columns < IN_WIDTH - (start if IN_WIDTH % BLOCK_IN else 0)
        x = tl.load(x_ptrs + start, is_listed & inside, 0.0)
        weights = tl.load(weight_ptrs + start, inside, 0.0)
        if swapped:
            y = tl.dot(weights, x.T, y, input_precision="ieee")
        else:
            y = tl.dot(x, weights.T, y, input_precision="ieee")
    results = activate_product(y.T if swapped else y, bias_ptr, weight_rows, GATED, ACTIVATION)
    outputs = outputs_of(out_block, GATED, BLOCK_OUT)
    tl.store(out_ptr + pairs * OUT_WIDTH + outputs, results, is_listed & (outputs < OUT_WIDTH))


@triton.jit
def locate_block(
    counts_ptr: tl.tensor,
    row_block: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    """The expert whose list holds it, if any, and the number of blocks in each earlier list."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    num_blocks = tl.cdiv(tl.load(counts_ptr + experts, experts < NUM_EXPERTS, 0), BLOCK_ROWS)
    is_before = tl.cumsum(num_blocks) <= row_block
    return tl.sum(is_before.to(tl.int32)), tl.where(is_before, num_blocks, 0)


@triton.jit
def listed_pairs(
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    num_tokens: tl.tensor,
    expert: tl.tensor,
    index: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    """That block of an expert's list, as a column, and where it holds a pair."""
    places = index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    is_listed = places < tl.load(counts_ptr + expert)
    return tl.load(lists_ptr + expert * num_tokens + places, is_listed, 0).to(tl.int64), is_listed


@triton.jit(do_not_specialize=["has_slots"])
def sum_pairs_kernel(
    pairs_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    shared_ptr: tl.tensor | None,
    shared_shares_ptr: tl.tensor | None,
    slots_ptr: tl.tensor,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    has_slots: tl.tensor,
    WIDTH: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Adds up each token's pairs, in a fixed order. Those of padding were never written."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    is_real = tl.load(slots_ptr + token, has_slots != 0, 0) >= 0
    await_inputs(DEPENDENT)
    y = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(NUM_CHOSEN):
        pair = token * NUM_CHOSEN + rank
        share = tl.load(shares_ptr + pair, is_real, 0.0)
        y += share * tl.load(pairs_ptr + pair * WIDTH + columns, inside & is_real, 0.0)
    if shared_ptr is not None:
        shared = tl.load(shared_ptr + token * WIDTH + columns, inside).to(tl.float32)
        y += tl.where(is_real, shared_share(shared_shares_ptr, token) * shared, 0.0)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + token * WIDTH + columns, inside)
    tl.store(out_ptr + token * WIDTH + columns, y, inside)
