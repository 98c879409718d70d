"""The vector kernel's arithmetic: about two instructions for each weight.

Inputs are rounded to 13 bits, with a scale for each block. One instruction then multiplies two of
them by their codes, and adds.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.coded import decoding
from sapwood.kernels.cuda.coded.tiling import indices, pairs_layout, words_layout
from sapwood.kernels.cuda.launch import INTERPRETED

_WHOLE = gl.constexpr(1.5 * 2**23)  # near it floats are whole, and their low bits count along
_LARGEST_INPUT = gl.constexpr(4095.0)  # so that the sum of a thread's eight still has 16 bits


@gluon.jit
def round_inputs(x: tl.tensor, C: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """[blocks, 16, 8] -> the pairs of each n, each group's sum times any -zero, and the scales."""
    held: gl.constexpr = words_layout(T, 4)
    # Compared as integers, NaN is the largest, and so spoils the results as it should.
    sizes = x.to(gl.int32, bitcast=True) & 0x7FFFFFFF
    peaks = gl.max(gl.max(sizes, 2, keep_dims=True), 1, keep_dims=True)
    scales = peaks.to(gl.float32, bitcast=True) * (1 / _LARGEST_INPUT) + 1e-30
    whole = (x * (1 / scales) + _WHOLE).to(gl.int32, bitcast=True)
    low, high = whole.reshape(T.held_blocks, 16, 4, 2).split()
    joined = (low & 0xFFFF | high << 16).reshape(1, T.held_blocks, 4, 2, 2, 4)
    by_u = gl.convert_layout(joined.permute(0, 1, 5, 2, 4, 3), pairs_layout(T)).split()
    pairs: tl.tuple = ()
    sums: tl.tuple = ()
    for u in gl.static_range(2):
        first, second = by_u[u].split()
        first, second = gl.convert_layout(first, held), gl.convert_layout(second, held)
        pairs += (first, second)
        sums += (_dot(first, second, _in_each_byte(-C.zero if C.zero else 1), 0, True),)
    scales = gl.convert_layout(scales.reshape(1, T.held_blocks, 1, 1), held)
    return pairs, sums if C.group == 16 else (sums[0] + sums[1],), scales


@gluon.jit
def multiply_words(
    words: tl.tuple, inputs: tl.tuple, C: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Each thread's share of each row's sum: [rows, blocks, j, 1]."""
    pairs, sums, input_scales = inputs
    held: gl.constexpr = words_layout(T, 4)
    r, blocks = indices(4, 3, 4, held), indices(T.held_blocks, 1, 4, held)
    quads = decoding.quads_of(words, r, C)
    total: tl.tensor = 0
    bases: tl.tensor = 0
    for group in gl.static_range(len(sums)):
        own = sums[group] if C.zero else 0
        for u in gl.static_range(group, group + C.group // 16):
            own = _dot(pairs[2 * u], pairs[2 * u + 1], quads[u], own, C.is_signed)
        total += own * decoding.group_scale_of(words, r, group, C) if C.is_nested else own
        if (
            C.is_nested and C.has_minimum
        ):  # four groups' sums are to their minima as inputs to codes
            halves = (sums[group] & 0xFFFF) << (r & 1) * 16
            low = gl.sum(gl.where(r < 2, halves, 0), 3, keep_dims=True)
            high = gl.sum(gl.where(r < 2, 0, halves), 3, keep_dims=True)
            bases = _dot(low, high, decoding.group_minima_of(words, blocks, group, C), bases, False)
    if C.is_nested:
        total = gl.sum(total, 3, keep_dims=True)
    y = total.to(gl.float32) * decoding.scale_of(words, r, C)
    if C.has_minimum:
        y += (bases if C.is_nested else sums[0]).to(gl.float32) * decoding.minimum_of(words, r, C)
    return gl.sum(y, 3, keep_dims=True) * input_scales


@gluon.jit
def _dot(
    first: tl.tensor, second: tl.tensor, quad: tl.tensor, total: tl.tensor, IS_SIGNED: tl.constexpr
) -> tl.tensor:
    """Adds the products of four 16-bit integers, two in each word, with a quad's four bytes."""
    if INTERPRETED:
        for i in gl.static_range(4):
            half = ((first if i < 2 else second) >> i % 2 * 16).to(gl.int16)
            total += half.to(gl.int32) * decoding.byte_of(quad, i, IS_SIGNED)
    else:
        total = gl.inline_asm_elementwise(
            _dotting(IS_SIGNED), "=r,r,r,r,r", [first, second, quad, total], gl.int32, True, 1
        )
    return total


@gluon.constexpr_function
def _dotting(is_signed: bool) -> str:
    kinds = "s32.s32" if is_signed else "s32.u32"
    return f"{{ .reg .b32 y; dp2a.lo.{kinds} y, $1, $3, $4; dp2a.hi.{kinds} $0, $2, $3, y; }}"


@gluon.constexpr_function
def _in_each_byte(number: int) -> int:
    return int.from_bytes(number.to_bytes(1, "little", signed=True) * 4, "little", signed=True)
