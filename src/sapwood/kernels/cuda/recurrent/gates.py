"""What surrounds a rule: the gates that steer it, and the gated norm of its result.

Mamba-2 is the delta rule without its correction, so the kernels serve both. C is then the query,
B the key, x the value, and the step is the strength with which a token is written.
"""

import math

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.recurrent.tables import TILES, find_runs, read_run

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def find_columns(
    head: tl.tensor,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> tl.tuple:
    """Of its query, key and value in the convolution's result: | q | k | v |, or | x | B | C |."""
    shared, own = head // (HEADS // KEY_HEADS) * KEY_SIZE, head * VALUE_SIZE
    keys: tl.constexpr = KEY_HEADS * KEY_SIZE
    values: tl.constexpr = HEADS * VALUE_SIZE
    if DELTA:
        columns = shared, keys + shared, 2 * keys + own
    else:
        columns = values + keys + shared, values + shared, own
    return columns


@triton.jit
def load_gates(pointers: tl.tensor, DELTA: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """A head's b and a, or its dt twice."""
    first = tl.load(pointers, cache_modifier=".cg")
    return first, tl.load(pointers + HEADS, cache_modifier=".cg") if DELTA else first


@triton.jit
def open_gates(gates: tl.tuple, steering: tl.tuple, DELTA: tl.constexpr) -> tl.tuple:
    """The decay's log in base 2, and the strength."""
    log_rate, step_bias, min_step, max_step = steering
    step = _softplus(gates[1] + step_bias)
    if DELTA:
        strength = tl.sigmoid(gates[0].to(tl.float32))
    else:
        step = tl.clamp(step, min_step, max_step, tl.PropagateNan.ALL)
        strength = step
    return tl.exp(log_rate) * -_LOG2_E * step, strength


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # What adding 1 rounds away is put back, or a short step would keep few of its digits.
    rounded = 1 + small
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    """In half the instructions of a division, which count here: little else is done to a value."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return x * root * root


@triton.jit
def rms_norm(y: tl.tensor, weight: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of each row, which holds zeros from SIZE on."""
    return y * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) * (1 / SIZE) + eps) * weight


@triton.jit
def gated_norm_kernel(
    layout_ptr: tl.tensor,
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_ptr: tl.tensor | None,
    eps: tl.tensor,
    Z_STRIDE: tl.constexpr,
    DELTA: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
    BLOCK_STRIP: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """In place. It is a pass of its own, since a scan's program holds only part of a strip."""
    num_groups: tl.constexpr = (WIDTH + BLOCK_STRIPS * STRIP - 1) // (BLOCK_STRIPS * STRIP)
    tile = tl.program_id(0) // num_groups
    num_tiles, tiles_ptr = find_runs(layout_ptr, TILES)
    if tile < num_tiles:
        start, stop, _, _, _ = read_run(tiles_ptr, tile)
        strips = tl.program_id(0) % num_groups * BLOCK_STRIPS + tl.arange(0, BLOCK_STRIPS)[:, None]
        offsets = tl.arange(0, BLOCK_STRIP)[None, :]
        columns = strips * STRIP + offsets
        inside = (offsets < STRIP) & (columns < WIDTH)
        if norm_ptr is not None:
            places = columns % STRIP if DELTA else columns
            weight = tl.load(norm_ptr + places, inside, 0.0).to(tl.float32)
        await_inputs(DEPENDENT)
        for token in tl.range(start, stop, num_stages=STAGES):
            row = tl.cast(token, tl.int64)
            y = tl.load(out_ptr + row * WIDTH + columns, inside, 0.0).to(tl.float32)
            z = tl.load(z_ptr + row * Z_STRIDE + columns, inside, 0.0).to(tl.float32)
            if DELTA:
                y = rms_norm(y, weight, eps, STRIP)
            y *= silu(z)
            if not DELTA and norm_ptr is not None:
                y = rms_norm(y, weight, eps, STRIP)
            tl.store(out_ptr + row * WIDTH + columns, y, inside)
    elif tl.program_id(0) == 0:
        await_inputs(DEPENDENT)
