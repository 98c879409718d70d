"""Adapters, in a kernel before the plain product and one after it.

The first takes each token down to its adapter's rank. The second takes that up again, adds it to
the product, and does what would have followed the product. Grids depend only on the number of
tokens and slots, so a graph serves any mix of adapters, in any order.

A *row* is a token, or one of its heads, or one of its pairs. A block of rows shares a member of the
stack: a head or an expert.

Between the two, `low` is float32 [splits of the inputs, rows, parts, rank]. Slots are read before
any wait, and so past L1, where their address may still hold another tensor's values.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.experts import listed_pairs, locate_block
from sapwood.kernels.cuda.launch import await_inputs, prefetch
from sapwood.kernels.cuda.pointwise import activate, activate_gate

BLOCK_RANK = tl.constexpr(16)
_NO_SLOT = tl.constexpr(1 << 30)


@triton.jit
def vector_down_kernel(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor | None,
    down_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    low_ptr: tl.tensor,
    eps: tl.tensor,
    IN_WIDTH: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For a token or two: a program makes one number, with any RMS norm applied to its sum."""
    row, token, num_rows = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    slot, columns = (
        tl.load(slots_ptr + token, cache_modifier=".cg").to(tl.int64),
        tl.arange(0, BLOCK_IN),
    )
    inside = columns < IN_WIDTH
    down_ptrs = down_ptr + (slot * num_rows + row) * IN_WIDTH + columns
    weights = tl.load(down_ptrs, inside & (slot >= 0), 0.0).to(tl.float32)
    if norm_ptr is not None:
        weights *= tl.load(norm_ptr + columns, inside, 0.0).to(tl.float32)
    await_inputs(DEPENDENT)
    x = tl.load(x_ptr + token * IN_WIDTH + columns, inside, 0.0).to(tl.float32)
    low = tl.sum(x * weights)
    if norm_ptr is not None:
        low *= tl.rsqrt(tl.sum(x * x) / IN_WIDTH + eps)
    tl.store(low_ptr + token * num_rows + row, low)


@triton.jit(do_not_specialize=["num_tokens"])
def down_kernel(
    x_ptr: tl.tensor,
    down_ptr: tl.tensor,
    low_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    NUM_MEMBERS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    RANK: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    SPLIT_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes those of a block of rows that use one slot, and ends at once if none do."""
    num_rank_blocks: tl.constexpr = (RANK + BLOCK_RANK - 1) // BLOCK_RANK
    work, slot = tl.program_id(0), tl.program_id(1)
    part, work = work % NUM_PARTS, work // NUM_PARTS
    first_rank, work = work % num_rank_blocks * BLOCK_RANK, work // num_rank_blocks
    split, row_block = work % NUM_SPLITS, work // NUM_SPLITS
    member, rows, is_row = _rows_of(
        row_block,
        counts_ptr,
        lists_ptr,
        num_tokens,
        NUM_MEMBERS,
        BLOCK_MEMBERS,
        BLOCK_ROWS,
        DEPENDENT,
    )
    slots = tl.load(slots_ptr + rows // ROWS_PER_TOKEN, is_row, -1, cache_modifier=".cg")
    is_own = slots == slot
    has_work = (tl.max(is_own.to(tl.int32)) > 0) & (first_rank < tl.load(ranks_ptr + slot))
    if has_work | (tl.program_id(0) + slot == 0):
        await_inputs(DEPENDENT)
    if has_work:
        ranks = first_rank + tl.arange(0, BLOCK_RANK)[None, :]
        index = (slot * NUM_MEMBERS + member).to(tl.int64)
        down_ptrs = down_ptr + ((index * NUM_PARTS + part) * RANK + ranks) * IN_WIDTH
        x_ptrs = x_ptr + rows // ROWS_PER_INPUT * IN_WIDTH
        low = tl.zeros((BLOCK_ROWS, BLOCK_RANK), tl.float32)
        for start in range(0, SPLIT_WIDTH, BLOCK_IN):
            columns = split * SPLIT_WIDTH + start + tl.arange(0, BLOCK_IN)
            across, along = columns[None, :], columns[:, None]
            x = tl.load(x_ptrs + across, is_own & (across < IN_WIDTH), 0.0)
            weights = tl.load(down_ptrs + along, (ranks < RANK) & (along < IN_WIDTH), 0.0)
            low = tl.dot(x, weights, low, input_precision="ieee")
        places = ((split * num_tokens * ROWS_PER_TOKEN + rows) * NUM_PARTS + part) * RANK + ranks
        tl.store(low_ptr + places, low, is_own & (ranks < RANK))


@triton.jit(do_not_specialize=["num_tokens"])
def up_kernel(
    y_ptr: tl.tensor | None,
    low_ptr: tl.tensor,
    up_ptr: tl.tensor,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    NUM_MEMBERS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    PART_STARTS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    RANK: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOT_STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`y` is any plain product. PART_STARTS are the weight rows where the parts start.

    A block of rows meets each of its slots in turn, and a row is zero for all but its own.
    """
    num_weight_rows: tl.constexpr = 2 * OUT_WIDTH if GATED else OUT_WIDTH
    slot_size: tl.constexpr = NUM_MEMBERS * num_weight_rows * RANK
    num_out_blocks: tl.constexpr = (OUT_WIDTH + BLOCK_OUT - 1) // BLOCK_OUT
    first_output = tl.program_id(0) % num_out_blocks * BLOCK_OUT
    row_block = tl.program_id(0) // num_out_blocks
    member, rows, is_row = _rows_of(
        row_block,
        counts_ptr,
        lists_ptr,
        num_tokens,
        NUM_MEMBERS,
        BLOCK_MEMBERS,
        BLOCK_ROWS,
        DEPENDENT,
    )
    slots = tl.load(slots_ptr + rows // ROWS_PER_TOKEN, is_row, -1, cache_modifier=".cg")
    up_ptr += member.to(tl.int64) * num_weight_rows * RANK
    outputs = first_output + tl.arange(0, BLOCK_OUT)[None, :]
    inside = is_row & (outputs < OUT_WIDTH)
    own_ranks = tl.load(ranks_ptr + slots, slots >= 0, 0)
    first_slot, last_slot = tl.min(tl.where(own_ranks > 0, slots, _NO_SLOT)), tl.max(slots)
    max_rank = tl.max(own_ranks)
    for half in tl.static_range(0, num_weight_rows, OUT_WIDTH):
        offsets = (half + tl.minimum(outputs, OUT_WIDTH - 1)) * RANK
        prefetch(up_ptr + tl.maximum(last_slot, 0).to(tl.int64) * slot_size + offsets, DEPENDENT)
    await_inputs(DEPENDENT)

    places, ranks = rows * OUT_WIDTH + outputs, tl.arange(0, BLOCK_RANK)[None, :]
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + places, inside)
    products: tl.tuple = ()
    if y_ptr is not None:
        for half in tl.static_range(0, num_weight_rows, OUT_WIDTH):
            products += (tl.load(y_ptr + rows * num_weight_rows + half + outputs, inside),)
    depths = tl.arange(0, BLOCK_RANK)[:, None]
    halves: tl.tuple = ()
    for half in tl.static_range(0, num_weight_rows, OUT_WIDTH):
        weight_rows, update = half + outputs, tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
        last_row = half + tl.minimum(first_output + BLOCK_OUT, OUT_WIDTH) - 1
        first_part = _part_of(half + first_output, PART_STARTS, NUM_PARTS)
        for part in range(first_part, _part_of(last_row, PART_STARTS, NUM_PARTS) + 1):
            in_part = (outputs < OUT_WIDTH) & (
                _part_of(weight_rows, PART_STARTS, NUM_PARTS) == part
            )
            for first_rank in range(0, max_rank, BLOCK_RANK):
                is_low = (first_rank < own_ranks) & (first_rank + ranks < RANK)
                low = tl.zeros((BLOCK_ROWS, BLOCK_RANK), tl.float32)
                for split in tl.static_range(NUM_SPLITS):
                    low_rows = (split * num_tokens * ROWS_PER_TOKEN + rows) * NUM_PARTS + part
                    low += tl.load(low_ptr + low_rows * RANK + first_rank + ranks, is_low, 0.0)
                low, up_ranks = low.to(up_ptr.dtype.element_ty), first_rank + depths
                up_ptrs, is_up = up_ptr + weight_rows * RANK + up_ranks, in_part & (up_ranks < RANK)
                for slot in tl.range(first_slot, last_slot + 1, num_stages=SLOT_STAGES):
                    up = tl.load(up_ptrs + tl.cast(slot, tl.int64) * slot_size, is_up, 0.0)
                    own = tl.where(slots == slot, low, 0.0)
                    update = tl.dot(own, up, update, input_precision="ieee")
        if y_ptr is not None:
            update = products[half // OUT_WIDTH].to(tl.float32) + update
        halves += (update,)
    if GATED:
        y = activate_gate(halves[0], halves[1], ACTIVATION)
    else:
        y = activate(halves[0], ACTIVATION)
    if residual_ptr is not None:
        y += residual.to(tl.float32)
    tl.store(out_ptr + places, y, inside)


@triton.jit
def _rows_of(
    block: tl.tensor,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    NUM_MEMBERS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> tl.tuple:
    """That block's member, its rows as a column, and which of them are real."""
    if lists_ptr is None:
        tokens = (block // NUM_MEMBERS).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[
            :, None
        ]
        member = block % NUM_MEMBERS
        rows, is_row = tokens * NUM_MEMBERS + member, tokens < num_tokens
    else:
        await_inputs(DEPENDENT)  # a kernel wrote the lists
        expert, before = locate_block(counts_ptr, block, NUM_MEMBERS, BLOCK_MEMBERS, BLOCK_ROWS)
        member = tl.minimum(expert, NUM_MEMBERS - 1)
        index = block - tl.sum(before)
        rows, is_row = listed_pairs(counts_ptr, lists_ptr, num_tokens, member, index, BLOCK_ROWS)
        is_row &= expert < NUM_MEMBERS
    return member, rows, is_row


@triton.jit
def _part_of(rows: tl.tensor, PART_STARTS: tl.constexpr, NUM_PARTS: tl.constexpr) -> tl.tensor:
    part = tl.zeros_like(rows)
    for later in tl.static_range(1, NUM_PARTS):
        part += (rows >= PART_STARTS[later]).to(tl.int32)
    return part
