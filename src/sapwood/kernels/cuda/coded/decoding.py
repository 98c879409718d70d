"""From a block's words to its codes, scales and weights, in a thread's own registers.

All are elementwise, so they serve any layout. `words` and `r` are as `planar.matrix` has them.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.coded.codings import Coding
from sapwood.kernels.cuda.launch import INTERPRETED


@triton.jit
def quads_of(words: tl.tuple, r: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For each u, the codes of columns 32 r + 16 u + 8 v + 2 j + h, in byte 2 v + h."""
    quads: tl.tuple = ()
    for u in tl.static_range(2):
        if C.bits == 8:
            quad = words[u]
        elif len(C.table) > 0:
            quad = _look_up(words[0], u, C)
        elif C.bits >= 4:
            quad = words[0] >> 4 * u & 0x0F0F0F0F
        else:
            quad = words[u] >> 2 * r & 0x03030303
        if C.bits == 6:
            quad |= words[1 + u] >> 2 * r << 4 & 0x30303030
        elif C.bits % 2 == 1:
            high = words[C.num_code_words - 1] >> 4 * u + r
            quad |= high << C.bits - 1 & 0x01010101 << C.bits - 1
        quads += (quad,)
    return quads


@triton.jit
def scale_of(words: tl.tuple, r: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.is_nested:
        scale = _half(words[len(words) - 1])
    elif C.has_exponents:  # halved, since its table is doubled
        scale = (byte_of(words[1], r, False) << 23).to(tl.float32, bitcast=True) * 0.5
    else:
        scale = _half_among(words[C.num_code_words], words[C.num_code_words + 1], r)
    return scale


@triton.jit
def minimum_of(words: tl.tuple, r: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """With the sign that makes it a base."""
    if C.is_nested:
        minimum = -_half(words[len(words) - 1] >> 16)
    else:
        minimum = _half_among(words[len(words) - 2], words[len(words) - 1], r)
    return minimum


@triton.jit
def group_scale_of(words: tl.tuple, r: tl.tensor, U: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    scales = words[C.num_code_words + (U if C.group == 16 else 0)]
    if C.has_minimum:
        scales &= ((1 << C.scale_bits) - 1) * 0x01010101
    return byte_of(scales, r, C.scale_bits == 8) - C.scale_zero


@triton.jit
def group_minima_of(
    words: tl.tuple, block: tl.tensor, U: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """In byte r."""
    if C.group == 16:
        minima = words[C.num_code_words + U] >> 4 & 0x0F0F0F0F
    else:
        minima = words[C.num_code_words + 1] >> (block & 1) * 4 & 0x0F0F0F0F
        minima |= words[C.num_code_words] >> 2 & 0x30303030
    return minima


@triton.jit
def widen(
    words: tl.tuple, r: tl.tensor, block: tl.tensor, C: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Codes are counted from their middle, where rounding a scale or a base matters the least."""
    middle: tl.constexpr = 0 if C.is_signed else 1 << C.bits - 1
    quads = quads_of(words, r, C)
    wide: tl.tuple = ()
    for u in tl.static_range(2):
        scale, base = scale_of(words, r, C), -0.0
        if C.is_nested:
            scale *= group_scale_of(words, r, u, C).to(tl.float32)
        if C.has_minimum:
            base = minimum_of(words, r, C)
            if C.is_nested:
                base *= byte_of(group_minima_of(words, block, u, C), r, False).to(tl.float32)
            base += middle * scale
        for v in tl.static_range(2):
            if INTERPRETED or tl.float32 == DTYPE:
                low = (byte_of(quads[u], 2 * v, C.is_signed) - middle).to(tl.float32)
                high = (byte_of(quads[u], 2 * v + 1, C.is_signed) - middle).to(tl.float32)
                low, high = (low * scale + base).to(DTYPE), (high * scale + base).to(DTYPE)
            else:
                low, high = tl.inline_asm_elementwise(
                    _widening(v, middle, tl.bfloat16 == DTYPE),
                    "=h,=h,r,r,r",
                    [quads[u], _twice(scale, DTYPE), _twice(base, DTYPE)],
                    (tl.int16, tl.int16),
                    is_pure=True,
                    pack=1,
                )
                low, high = low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)
            wide += (tl.join(low, high),)
    return wide


@triton.constexpr_function
def _widening(v: int, middle: int, is_bfloat16: bool) -> str:
    """Two of a quad's codes become the low bits of a power of two, which is then taken off.

    A `middle` of 0 means signed bytes. A bfloat16 has room for only seven of their bits, so the
    sign's goes into what is taken off.
    """
    kind, power, one = ("bf16x2", 0x43, 0x3F80) if is_bfloat16 else ("f16x2", 0x64, 0x3C00)
    lines = [f"prmt.b32 y, {power}, $2, {0x0504 + 0x202 * v}"]
    if middle:
        lines.append(f"mov.b32 z, {(0x8000 | power << 8 | middle) * 0x10001}")
    elif is_bfloat16:
        lines += ["lop3.b32 z, y, 0x00800080, 0xC300C300, 0xEA", "and.b32 y, y, 0xFF7FFF7F"]
    else:
        lines += ["xor.b32 y, y, 0x00800080", "mov.b32 z, 0xE480E480"]
    lines += [f"mov.b32 one, {one * 0x10001}", f"fma.rn.{kind} y, y, one, z"]
    lines += [f"fma.rn.{kind} y, y, $3, $4", "mov.b32 {$0, $1}, y"]
    return "{ .reg .b32 y, z, one; " + "; ".join(lines) + "; }"


@triton.jit
def _twice(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounded, in both halves of a word."""
    rounding: tl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $1, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $1, $1;"
    )
    return tl.inline_asm_elementwise(rounding, "=r,f", [x], tl.int32, is_pure=True, pack=1)


@triton.jit
def byte_of(words: tl.tensor, index: tl.tensor, IS_SIGNED: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        byte = (words >> 8 * index & 255 ^ 128 * IS_SIGNED) - 128 * IS_SIGNED
    else:  # a selector's top bit spreads that byte's sign
        byte = permute(words, 0, index * 0x1111 + 0x8880 if IS_SIGNED else index + 0x4440)
    return byte


@triton.jit
def _half(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _half_among(first: tl.tensor, second: tl.tensor, r: tl.tensor) -> tl.tensor:
    return _half(tl.where(r < 2, first, second) >> (r & 1) * 16)


@triton.jit
def _look_up(words: tl.tensor, U: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Each nibble of that half picks one of eight entries twice, and then between them."""
    places, tops = (words & 0x77777777) >> 16 * U, (words >> 1 & 0x44444444 | 0x32103210) >> 16 * U
    first = permute(_entries(C, 0), _entries(C, 4), places)
    return permute(first, permute(_entries(C, 8), _entries(C, 12), places), tops)


@triton.constexpr_function
def _entries(coding: Coding, first: int) -> int:
    own = bytes(each & 255 for each in coding.table[first : first + 4])
    return int.from_bytes(own, "little", signed=True)


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Each of four nibbles picks one of the two words' eight bytes."""
    if INTERPRETED:
        picked = selectors & 0
        for i in tl.static_range(4):
            own = selectors >> 4 * i
            picked |= (tl.where((own & 4) == 0, low, high) >> 8 * (own & 3) & 255) << 8 * i
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1
        )
    return picked
