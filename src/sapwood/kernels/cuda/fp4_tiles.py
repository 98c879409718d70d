"""Loads tiles of 4-bit floats, and widens them in the registers that the matrix units read."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.planar.tiles import in_own_order, joined

# In both halves of a word. Under the first, a number is a bfloat16 that is 2^126 times too small.
_NUMBER = tl.constexpr(0x81C081C0 - (1 << 32))
_SIGN = tl.constexpr(0x80008000 - (1 << 32))
_SCALE_BIAS = tl.constexpr((127 + 126 - 31 << 7) * 0x00010001)


@triton.jit
def load_block(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    NUM_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_LAST_USE: tl.constexpr,
) -> tl.tuple:
    """Those rows' words of numbers, and their one or two words of scales."""
    places = (block * NUM_ROWS + rows)[:, None] * 16 + tl.arange(0, 16)[None, :]
    eviction: tl.constexpr = "evict_first" if IS_LAST_USE else ""
    packed: tl.tuple = (tl.load(values_ptr + places, eviction_policy=eviction),)
    for part in tl.static_range(32 // GROUP):
        packed += (tl.load(scales_ptr + (block * (32 // GROUP) + part) * NUM_ROWS + rows),)
    return packed


@triton.jit
def widen_block(packed: tl.tuple, NUM_WARPS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Widens a block that was loaded in `load_order`, and puts its rows back in their own."""
    scales: tl.tuple = ()
    for part in tl.static_range(1, len(packed)):
        scales += (packed[part][:, None, None],)
    r = tl.arange(0, 4)[None, None, :]
    return in_own_order(widen_words(packed[0], _widen_scales(scales, r), DTYPE), NUM_WARPS)


@triton.jit
def widen(
    words: tl.tuple, r: tl.tensor, block: tl.tensor, CODING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """`PlanarMatrix.widen`"""
    return _widen_numbers(words[0], _widen_scales(words[1:], r), DTYPE)


@triton.jit
def _widen_scales(scales: tl.tuple, r: tl.tensor) -> tl.tuple:
    """For the first and the last 16 columns of each word: 2^126 times their scale, in both halves.

    Each is [rows, 1, r].
    """
    words = scales[0]
    if len(scales) == 1:
        first = twice(words >> 8 * r)
        last = first
    else:
        words = tl.where(r < 2, words, scales[1]) >> r % 2 * 16
        first, last = twice(words), twice(words >> 8)
    return first, last


@triton.jit
def twice(words: tl.tensor) -> tl.tensor:
    """The scale in each word's lowest byte, as `widen_words` takes it."""
    return (words & 255) * 0x00100010 + _SCALE_BIAS


@triton.jit
def widen_words(words: tl.tensor, scales: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, 16] -> [rows, 128]"""
    return joined(_widen_numbers(words.reshape(words.shape[0], 4, 4), scales, DTYPE))


@triton.jit
def _widen_numbers(words: tl.tensor, scales: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """A number times its scale is exact even in bfloat16."""
    n0 = _scale(words & _NUMBER, scales[0], DTYPE)
    n1 = _scale(words << 3 & _NUMBER, scales[0], DTYPE)
    n2 = _scale((words & 0x40074007) * 66 & _NUMBER, scales[1], DTYPE)  # two shifts at once
    n3 = _scale(words >> 3 & 0x01C001C0 | words << 2 & _SIGN, scales[1], DTYPE)
    return n0, n1, n2, n3


@triton.jit
def _scale(pairs: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Multiplies words of two bfloat16, and takes them apart along a new last dimension."""
    if tl.bfloat16 != DTYPE:
        low = (pairs << 16).to(tl.float32, bitcast=True)
        high = (pairs >> 16 << 16).to(tl.float32, bitcast=True)
        factors = (scales << 16).to(tl.float32, bitcast=True)
        wide = tl.join(low * factors, high * factors)
    else:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 y; mov.b32 y, 0x80008000; fma.rn.bf16x2 y, $2, $3, y; "
            "mov.b32 {$0, $1}, y; }",
            "=h,=h,r,r",
            [pairs, scales],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
        wide = tl.join(low, high)
    return wide.to(DTYPE)
