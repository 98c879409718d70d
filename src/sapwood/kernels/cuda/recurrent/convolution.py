"""The causal convolution. A program slides along a tile, with the latest inputs in registers."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, release_next
from sapwood.kernels.cuda.recurrent.gates import silu
from sapwood.kernels.cuda.recurrent.pending import MAX_PENDING
from sapwood.kernels.cuda.recurrent.tables import (
    EARLIER_TOKENS,
    NO_STATE,
    SEGMENT_INTS,
    TILES,
    find_piece,
    find_runs,
    read_chunk,
    read_run,
    read_segment,
)

_LENGTH_EPS = tl.constexpr(1e-6)


@triton.jit(do_not_specialize=["piece"])
def convolution_kernel(
    layout_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    piece: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    IN_PAGE: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    STRIP: tl.constexpr,
    UNIT_STRIPS: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
    BLOCK_STRIP: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`short_conv` if GATED, and otherwise silu(convolution).

    Channels are taken in strips, of which the first UNIT_STRIPS are scaled to a length of 1.
    """
    release_next(DEPENDENT)
    num_groups: tl.constexpr = (CHANNELS + BLOCK_STRIPS * STRIP - 1) // (BLOCK_STRIPS * STRIP)
    ring: tl.constexpr = TAPS - 1 + MAX_PENDING
    size: tl.constexpr = ring * CHANNELS
    tile = tl.program_id(0) // num_groups
    num_tiles, tiles_ptr = find_runs(layout_ptr, TILES)
    if tile >= num_tiles:
        return
    start, stop, source, first_segment, end_segment = read_run(tiles_ptr, tile)
    position, keeper, num_drafted = read_chunk(tiles_ptr, tile, starts_ptr)
    # Added to a token's index, it gives its row of the history, but for whole turns of the ring.
    turn = position % ring + ring - start
    strips = tl.program_id(0) % num_groups * BLOCK_STRIPS + tl.arange(0, BLOCK_STRIPS)[:, None]
    offsets = tl.arange(0, BLOCK_STRIP)[None, :]
    channels = strips * STRIP + offsets
    inside = (offsets < STRIP) & (channels < CHANNELS)
    columns = inputs_ptr + channels, inside

    history_ptr = pool_ptr + find_piece(layout_ptr, source, piece, PAGE_STRIDE, IN_PAGE, size)
    history: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        pointers = history_ptr + (start + tap + 1 - TAPS + turn) % ring * CHANNELS + channels
        past = tl.load(pointers, inside & (source >= 0), 0.0, cache_modifier=".cg")
        history += (past.to(tl.float32),)
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weight_ptr + channels * TAPS + tap, inside, 0.0).to(tl.float32),)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + channels, inside, 0.0).to(tl.float32)
    if source == EARLIER_TOKENS:
        await_inputs(DEPENDENT)
        for tap in tl.static_range(1 - TAPS, 0):
            history = _shift(history, _input(columns, start + tap, STRIDE, CHANNELS, GATED))

    for segment in range(first_segment, end_segment, SEGMENT_INTS):
        first, end, target = read_segment(layout_ptr, segment)
        target_ptr = pool_ptr + find_piece(layout_ptr, target, piece, PAGE_STRIDE, IN_PAGE, size)
        await_inputs(DEPENDENT)
        for token in tl.range(tl.maximum(first, start), tl.minimum(end, stop), num_stages=STAGES):
            row, x = tl.cast(token, tl.int64), _input(columns, token, STRIDE, CHANNELS, GATED)
            y = tl.fma(x, weights[TAPS - 1], bias)
            for tap in tl.static_range(TAPS - 1):
                y = tl.fma(history[tap], weights[tap], y)
            history = _shift(history, x)
            if GATED:
                y *= tl.load(inputs_ptr + row * STRIDE + CHANNELS + channels, inside, 0.0)
            else:
                y = silu(y)
            if UNIT_STRIPS:
                scales = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _LENGTH_EPS)
                y *= tl.where(strips < UNIT_STRIPS, scales, 1.0)
            tl.store(out_ptr + row * CHANNELS + channels, y, inside)
        if target != NO_STATE:
            # Past its own tile, a program reads only what the history keeps.
            for token in range(tl.maximum(tl.maximum(first, stop), end - (TAPS - 1)), end):
                history = _shift(history, _input(columns, token, STRIDE, CHANNELS, GATED))
            tl.debug_barrier()  # the target may be the source, which every thread must have read
            for tap in tl.static_range(TAPS - 1):
                kept = end + tap + 1 - TAPS
                kept_ptrs = target_ptr + (kept + turn) % ring * CHANNELS + channels
                tl.store(kept_ptrs, history[tap], inside & ((kept >= start) | (target != source)))
            for token in range(end, end + tl.where(target == keeper, num_drafted, 0)):
                drafted = _input(columns, token, STRIDE, CHANNELS, GATED)
                tl.store(target_ptr + (token + turn) % ring * CHANNELS + channels, drafted, inside)


@triton.jit
def _input(
    columns: tl.tuple,
    token: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Rounded as a stored history is, so that it does not matter where a chunk resumes."""
    pointers, inside = columns
    pointers += tl.cast(token, tl.int64) * STRIDE
    x = tl.load(pointers, inside, 0.0)
    if GATED:
        x = (x.to(tl.float32) * tl.load(pointers + 2 * CHANNELS, inside, 0.0)).to(x.dtype)
    return x.to(tl.float32)


@triton.jit
def _shift(history: tl.tuple, x: tl.tensor) -> tl.tuple:
    shifted: tl.tuple = ()
    for tap in tl.static_range(1, len(history)):
        shifted += (history[tap] + 0.0,)  # Triton pipelines no loop that hands a value on as it is
    shifted += (x,)
    return shifted
