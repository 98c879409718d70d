"""Attention's wide tiles on sm_90, in Gluon, where the order of copies and products is ours.

Triton asks for a block only after the previous one's softmax, and leaves the matrix units idle
during that. Here the copy engine runs ahead, and values lag a block behind keys:

    matrix units   | scores of block i | values of block i - 1 |
    the rest       | decay the sums    | softmax of block i    |

Tiles and results are those of `paged.attention_kernel`. Gluon has no interpreter.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.launch import await_inputs, await_inputs_for_both, prefetch
from sapwood.kernels.cuda.paged import (
    FIRST_KEY,
    HEADER_INTS,
    LAST_KEY,
    LOG2_E,
    NO_SCORE,
    PART_ZERO,
    TILE_INTS,
    TOKEN_INTS,
    WEIGHT_COPIES,
    WHOLE,
    cache_row,
    capped,
)

# Triton renamed these after 3.6.
_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


def describe(rows: Tensor, block_rows: int) -> TensorDescriptor:
    """[rows, head size] of 16-bit numbers, for the copy engine."""
    swizzled = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    return TensorDescriptor.from_tensor(rows, [block_rows, rows.shape[1]], swizzled)


@gluon.constexpr_function
def _product_layout(num_rows: int, num_columns: int, num_warps: int) -> gl.NVMMADistributedLayout:
    """A warp takes 16 rows at a time. Warps that are left over share the columns."""
    across = max(1, 16 * num_warps // num_rows)
    return gl.NVMMADistributedLayout(
        [3, 0], [num_warps // across, across], [16, num_columns // across, 16]
    )


@gluon.constexpr_function
def _memory_layout(num_warps: int) -> gl.BlockedLayout:
    """A thread takes 16 bytes at a time, and few rows."""
    return gl.BlockedLayout([1, 8], [4, 8], [num_warps, 1], [1, 0])


@gluon.jit(do_not_specialize=["column"])
def wide_attention_kernel(
    layout_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    key_blocks: tma.tensor_descriptor,
    value_blocks: tma.tensor_descriptor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    part_weights_ptr: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    column: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    gates_ptr: tl.tensor | None,
    GATES_TOKEN_STRIDE: tl.constexpr,
    GATES_HEAD_STRIDE: tl.constexpr,
    WINDOWED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    NUM_BUFFERS: tl.constexpr,
    NUM_RESIDENT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """NUM_RESIDENT programs run at once, so each asks L2 for the queries of one that much later."""
    block_keys: tl.constexpr = key_blocks.block_type.shape[0]
    size: tl.constexpr = key_blocks.block_type.shape[1]
    holds_queries: tl.constexpr = size == 64  # in registers, rather than in shared memory
    # Where warps share a row, adding up its weights takes barriers, and so is left to the end.
    adds_late: tl.constexpr = 16 * gl.num_warps() > BLOCK_ROWS
    dtype: tl.constexpr = key_blocks.dtype
    of_scores: tl.constexpr = _product_layout(BLOCK_ROWS, block_keys, gl.num_warps())
    of_sums: tl.constexpr = _product_layout(BLOCK_ROWS, size, gl.num_warps())
    of_weights: tl.constexpr = gl.DotOperandLayout(0, of_sums, 2)
    of_memory: tl.constexpr = _memory_layout(gl.num_warps())
    score_rows = gl.arange(0, BLOCK_ROWS, gl.SliceLayout(1, of_scores))
    memory_rows = gl.arange(0, BLOCK_ROWS, gl.SliceLayout(1, of_memory))
    dims = gl.arange(0, size, gl.SliceLayout(0, of_memory))[None, :]
    no_scores = gl.zeros((BLOCK_ROWS, block_keys), gl.float32, of_scores)

    keys, values = _ring(key_blocks, NUM_BUFFERS), _ring(value_blocks, NUM_BUFFERS)
    num_done = 0  # blocks that have passed through the rings
    num_tiles, tiles_ptr = gl.load(layout_ptr + 2), layout_ptr + gl.load(layout_ptr + 3)
    for work in range(gl.program_id(0), num_tiles * NUM_KV, gl.num_programs(0)):
        tile_ptr, kv_head = tiles_ptr + work // NUM_KV * TILE_INTS, work % NUM_KV
        table_ptr = layout_ptr + gl.load(tile_ptr + 2)
        if column is not None:
            table_ptr += column
        start, end = gl.load(tile_ptr + 3), gl.load(tile_ptr + 4)
        tokens, heads, is_real = _rows(layout_ptr, tile_ptr, kv_head, memory_rows, GROUP)
        scored = _rows(layout_ptr, tile_ptr, kv_head, score_rows, GROUP)[0]
        token_ptrs = layout_ptr + HEADER_INTS + TOKEN_INTS * scored
        lasts = gl.load(token_ptrs + LAST_KEY)
        firsts = gl.load(token_ptrs + FIRST_KEY) if WINDOWED else lasts
        later = gl.minimum(work + NUM_RESIDENT, num_tiles * NUM_KV - 1)
        later_tile = tiles_ptr + later // NUM_KV * TILE_INTS
        later_lines = _lines(
            layout_ptr,
            later_tile,
            later % NUM_KV,
            NUM_KV * GROUP * size,
            size,
            GROUP,
            BLOCK_ROWS,
            size,
        )
        if gates_ptr is not None:
            gate_lines = _lines(
                layout_ptr,
                tile_ptr,
                kv_head,
                GATES_TOKEN_STRIDE,
                GATES_HEAD_STRIDE,
                GROUP,
                BLOCK_ROWS,
                size,
            )
        await_inputs_for_both(DEPENDENT)
        places = (tokens * (NUM_KV * GROUP) + heads)[:, None].to(gl.int64) * size
        queries = gl.load(queries_ptr + places + dims, cache_modifier=".cg")

        end = gl.minimum(end, gl.max(lasts, 0) + 1)
        clear, clear_end = start, gl.min(lasts, 0) + 1  # every row sees the keys between these
        if WINDOWED:  # a block is left even if no row sees it
            lowest = gl.minimum(gl.min(firsts, 0), end - 1)
            start, clear = gl.maximum(start, lowest // block_keys * block_keys), gl.max(firsts, 0)
        seen = firsts, lasts, clear, clear_end
        table = table_ptr, kv_head, end
        fence_async_shared()
        _barrier()
        for i in gl.static_range(NUM_BUFFERS):
            row = _row(table, start + i * block_keys, PAGE_ROWS, PAGE_SIZE, TABLE_WIDTH)
            _request(keys, num_done + i, row, start + i * block_keys < end)
            _request(values, num_done + i, row, start + i * block_keys < end)
        ahead: tl.constexpr = NUM_BUFFERS * block_keys
        row = _row(table, start + ahead, PAGE_ROWS, PAGE_SIZE, TABLE_WIDTH)
        if holds_queries:
            held = gl.convert_layout(queries, gl.DotOperandLayout(0, of_scores, 2))
        else:
            held = gl.allocate_shared_memory(dtype, [1, BLOCK_ROWS, size], key_blocks.layout)
            held.index(0).store(queries)
            fence_async_shared()
            _barrier()

        scores = warpgroup_mma(
            held if holds_queries else _only(held, num_done),
            _arrived(keys, num_done).permute((1, 0)),
            no_scores,
            use_acc=False,
            is_async=True,
        )
        scores = warpgroup_mma_wait(0, deps=[scores])
        _barrier()
        _request(keys, num_done + NUM_BUFFERS, row, start + ahead < end)
        prefetch(queries_ptr + later_lines, DEPENDENT)
        if gates_ptr is not None:
            prefetch(gates_ptr + gate_lines, DEPENDENT)
        peaks = gl.full((BLOCK_ROWS,), NO_SCORE, gl.float32, gl.SliceLayout(1, of_scores))
        exps, peaks, decay = _softmax(scores, peaks, scale, cap, seen, start, WINDOWED)
        totals = exps if adds_late else gl.sum(exps, 1)
        weights = gl.convert_layout(exps.to(dtype), of_weights)
        sums = gl.zeros((BLOCK_ROWS, size), gl.float32, of_sums)
        for first in range(start + block_keys, end, block_keys):
            next_row = _row(table, first + ahead, PAGE_ROWS, PAGE_SIZE, TABLE_WIDTH)
            block = _arrived(keys, num_done + 1).permute((1, 0))
            new = warpgroup_mma(
                held if holds_queries else _only(held, num_done),
                block,
                no_scores,
                use_acc=False,
                is_async=True,
            )
            sums *= _by_row(_pinned(decay), of_sums)
            summing = warpgroup_mma(weights, _arrived(values, num_done), sums, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[new])
            if NUM_BUFFERS == 1:
                _barrier()
                _request(keys, num_done + 1 + NUM_BUFFERS, next_row, first + ahead < end)
            exps, peaks, decay = _softmax(scores, peaks, scale, cap, seen, first, WINDOWED)
            if adds_late:
                totals = totals * decay[:, None] + exps
            else:
                totals = totals * decay + gl.sum(exps, 1)
            # This is long true, but it branches, and so keeps the next wait below the softmax.
            _arrived(values, num_done)
            sums, weights, exps = warpgroup_mma_wait(0, deps=[summing, weights, exps])
            _barrier()
            if NUM_BUFFERS > 1:
                _request(keys, num_done + 1 + NUM_BUFFERS, next_row, first + ahead < end)
            _request(values, num_done + NUM_BUFFERS, row, first - block_keys + ahead < end)
            weights = gl.convert_layout(exps.to(dtype), of_weights)
            row, num_done = next_row, num_done + 1

        last = _arrived(values, num_done)
        num_done += 1
        if end % block_keys != 0:
            # Past `end` a page holds whatever its last owner left, and 0 x NaN is NaN.
            offsets = gl.arange(0, block_keys, gl.SliceLayout(1, of_memory))[:, None]
            last.store(gl.where(offsets < end % block_keys, last.load(of_memory), 0.0))
            fence_async_shared()
            _barrier()
        summing = warpgroup_mma(weights, last, sums * _by_row(decay, of_sums), is_async=True)
        total = gl.sum(totals, 1) if adds_late else totals
        part = gl.load(tile_ptr + 5)
        if sinks_ptr is not None:
            sinks = gl.load(sinks_ptr + kv_head * GROUP + score_rows % GROUP) * LOG2_E
            total += gl.where(part == WHOLE, gl.exp2(sinks - peaks), 0.0)
        total = gl.maximum(total, 1e-30)  # a row may have seen none of this tile's keys
        tokens, heads, is_real = _rows(layout_ptr, tile_ptr, kv_head, memory_rows, GROUP)
        if gates_ptr is not None:
            gates_at = tokens.to(gl.int64) * GATES_TOKEN_STRIDE + heads * GATES_HEAD_STRIDE
            gates = gl.load(
                gates_ptr + gates_at[:, None] + dims, part == WHOLE, cache_modifier=".cg"
            )
        sums, weights = warpgroup_mma_wait(0, deps=[summing, weights])
        sums *= _by_row(1 / total, of_sums)
        if part == WHOLE:
            mixed = gl.convert_layout(sums.to(dtype), of_memory)
            if gates_ptr is not None:
                mixed = (mixed * tl.sigmoid(gates.to(gl.float32))).to(dtype)
            places = (tokens * (NUM_KV * GROUP) + heads)[:, None].to(gl.int64) * size
            gl.store(out_ptr + places + dims, mixed, is_real[:, None])
        else:
            _store_parts(
                layout_ptr,
                tile_ptr,
                kv_head,
                parts_ptr,
                part_weights_ptr,
                sums,
                peaks + gl.log2(total),
                NUM_KV,
                GROUP,
            )
    for i in gl.static_range(NUM_BUFFERS):
        mbarrier.invalidate(keys[2].index(i))
        mbarrier.invalidate(values[2].index(i))
    if gl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@gluon.jit
def _store_parts(
    layout_ptr: tl.tensor,
    tile_ptr: tl.tensor,
    kv_head: tl.tensor,
    parts_ptr: tl.tensor,
    part_weights_ptr: tl.tensor,
    mixed: tl.tensor,
    log_weights: tl.tensor,
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    layout: tl.constexpr = mixed.type.layout
    rows = gl.arange(0, mixed.shape[0], gl.SliceLayout(1, layout))
    dims = gl.arange(0, mixed.shape[1], gl.SliceLayout(0, layout))[None, :]
    tokens, heads, is_real = _rows(layout_ptr, tile_ptr, kv_head, rows, GROUP)
    parts = gl.load(layout_ptr + HEADER_INTS + tokens * TOKEN_INTS + PART_ZERO)
    parts = (parts + gl.load(tile_ptr + 5)) * (NUM_KV * GROUP) + heads
    gl.store(
        parts_ptr + parts[:, None].to(gl.int64) * mixed.shape[1] + dims, mixed, is_real[:, None]
    )
    log_weights = gl.convert_layout(log_weights, rows.type.layout)
    for i in gl.static_range(WEIGHT_COPIES):
        gl.store(part_weights_ptr + parts * WEIGHT_COPIES + i, log_weights, is_real)


@gluon.jit
def _rows(
    layout_ptr: tl.tensor,
    tile_ptr: tl.tensor,
    kv_head: tl.tensor,
    rows: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:
    num_members = gl.load(tile_ptr + 1)
    tokens = gl.load(layout_ptr + gl.load(tile_ptr) + gl.minimum(rows // GROUP, num_members - 1))
    return tokens, kv_head * GROUP + rows % GROUP, rows // GROUP < num_members


@gluon.jit
def _lines(
    layout_ptr: tl.tensor,
    tile_ptr: tl.tensor,
    kv_head: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Where each 128 bytes of a tile's queries or gates start."""
    spread: tl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    places = gl.arange(0, BLOCK_ROWS * SIZE // 64, spread) * 64
    tokens, heads, _ = _rows(layout_ptr, tile_ptr, kv_head, places // SIZE, GROUP)
    return tokens.to(gl.int64) * TOKEN_STRIDE + heads * HEAD_STRIDE + places % SIZE


@gluon.jit
def _row(
    table: tl.tuple,
    position: tl.tensor,
    PAGE_ROWS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
) -> tl.tensor:
    table_ptr, kv_head, end = table
    return cache_row(
        table_ptr, gl.minimum(position, end - 1), kv_head, PAGE_ROWS, PAGE_SIZE, TABLE_WIDTH
    )


@gluon.jit
def _pinned(x: tl.tensor) -> tl.tensor:
    """The same 32 bits, but nothing that depends on them is computed any earlier than here."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def _by_row(x: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def _softmax(
    scores: tl.tensor,
    peaks: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    seen: tl.tuple,
    first: tl.tensor,
    WINDOWED: tl.constexpr,
) -> tl.tuple:
    """A block's weights, the new peaks, and the decay of what was summed under the old ones."""
    firsts, lasts, clear, clear_end = seen
    scores = capped(scores, cap)
    if (first < clear) | (first + scores.shape[1] > clear_end):
        offsets = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = offsets <= (lasts - first)[:, None]
        if WINDOWED:
            visible &= offsets >= (firsts - first)[:, None]
        scores = gl.where(visible, scores, -float("inf"))
    new_peaks = gl.maximum(peaks, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - new_peaks[:, None]), new_peaks, gl.exp2(peaks - new_peaks)


@gluon.jit
def _ring(blocks: tma.tensor_descriptor, NUM_BUFFERS: tl.constexpr) -> tl.tuple:
    """Buffers that blocks take in turn, and for each a barrier that flips when one has arrived."""
    shape: tl.constexpr = blocks.block_type.shape
    buffers = gl.allocate_shared_memory(
        blocks.dtype, [NUM_BUFFERS, shape[0], shape[1]], blocks.layout
    )
    barriers = gl.allocate_shared_memory(gl.int64, [NUM_BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(NUM_BUFFERS):
        mbarrier.init(barriers.index(i), count=1)
    return blocks, buffers, barriers


@gluon.jit
def _request(ring: tl.tuple, number: tl.tensor, row: tl.tensor, exists: tl.tensor) -> None:
    """Every warp must be done with the block whose buffer this takes."""
    blocks, buffers, barriers = ring
    turn = number % buffers.shape[0]
    mbarrier.expect(barriers.index(turn), blocks.block_type.nbytes, pred=exists)
    _async_load(blocks, [row, 0], barriers.index(turn), buffers.index(turn), pred=exists)


@gluon.jit
def _arrived(ring: tl.tuple, number: tl.tensor) -> gl.shared_memory_descriptor:
    buffers, barriers = ring[1], ring[2]
    turn = number % buffers.shape[0]
    mbarrier.wait(barriers.index(turn), number // buffers.shape[0] & 1)
    return _only(buffers, number) if buffers.shape[0] == 1 else buffers.index(turn)


@gluon.jit
def _only(buffers: gl.shared_memory_descriptor, number: tl.tensor) -> gl.shared_memory_descriptor:
    """If the compiler knew its index for 0, it would hold each slice's address in registers."""
    return buffers.index(number >> 30)
