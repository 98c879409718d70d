"""Widens integers and E4M3, two at a time and without a conversion instruction.

A pair is a word with a 16-bit float in each half. Differences of whole numbers are exact in them,
so only the product with a scale is rounded.
"""

from dataclasses import dataclass
from typing import Literal

import triton
import triton.language as tl

_BOTH = tl.constexpr(0x00010001)
_SIGNS = tl.constexpr(0x80008000 - (1 << 32))


@dataclass(frozen=True)
class RoundedCoding:
    """After the values come no plane, one of float32 scales, that and one of zero points, or one
    whose words hold both, as `halves`.
    """

    values: Literal["int4", "int8", "e4m3"]
    halves: Literal["bf16", "fp16"] | None
    scaled: bool = True  # False leaves the scales to the caller


@triton.jit
def widen(
    words: tl.tuple, r: tl.tensor, block: tl.tensor, CODING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """As `PlanarMatrix.widen`. Bytes are [rows, j, 8], and give two tensors."""
    parts: tl.tuple = ()
    for n in tl.static_range(4 if CODING.values == "int4" else 2):
        if CODING.values == "int4":
            pairs = _raised(words[0] >> 4 * n, 15, DTYPE)
        elif CODING.values == "int8":  # the highest bit counts against the others
            both = words[0] >> 8 * n
            pairs = _pairwise("sub", _raised(both, 127, DTYPE), _raised(both, 128, DTYPE), DTYPE)
        else:
            pairs = _from_e4m3(words[0] << 8 - 8 * n, DTYPE)
        if len(words) > 1:
            pairs = _scaled(pairs, words[1:], CODING, DTYPE)
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
        parts += (tl.join(low, high).to(DTYPE, bitcast=True),)
    return parts


@triton.jit
def scales_of(words: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """Of a plane's words. A zero point is held as a scale is."""
    if CODING.halves is None:
        scales = words.to(tl.float32, bitcast=True)
    else:
        half: tl.constexpr = tl.bfloat16 if CODING.halves == "bf16" else tl.float16
        scales = words.to(tl.int16).to(half, bitcast=True)
    return scales


@triton.jit
def _raised(words: tl.tensor, MASK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Those bits of each half, plus `_base`. Given `&` and `|`, the compiler spends two steps."""
    arguments = words, MASK * _BOTH, _base(DTYPE)
    asm: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xea;"
    return tl.inline_asm_elementwise(asm, "=r,r,r,r", arguments, tl.int32, True, 1)


@triton.constexpr_function
def _base(dtype: tl.dtype) -> int:
    """Twice the power of two from which it counts in ones: 128 or 1,024."""
    return 0x43004300 if dtype == tl.bfloat16 else 0x64006400


@triton.jit
def _from_e4m3(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each half's upper byte. In the places of DTYPE's bits it is 2^120 or 2^8 times too small."""
    down: tl.constexpr = 4 if tl.bfloat16 == DTYPE else 1
    factor: tl.constexpr = 0x7B80 if tl.bfloat16 == DTYPE else 0x5C00
    small = words & _SIGNS | words >> down & (0x7F00 >> down) * _BOTH
    return _pairwise("mul", small, factor * _BOTH, DTYPE)


@triton.jit
def _scaled(
    pairs: tl.tensor, planes: tl.tuple, CODING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    scales = scales_of(planes[0], CODING)
    if len(planes) == 2 or CODING.halves is not None:
        zeros = scales_of(planes[1] if len(planes) == 2 else planes[0] >> 16, CODING)
        offsets = _twice(zeros, DTYPE)
        if CODING.values == "int4":
            offsets = _pairwise("add", offsets, _base(DTYPE), DTYPE)
        pairs = _pairwise("sub", pairs, offsets, DTYPE)
    if CODING.scaled and scales.dtype == DTYPE:
        pairs = _pairwise("mul", pairs, _twice(scales, DTYPE), DTYPE)
    elif CODING.scaled:  # a rounded scale would move its whole group one way
        rests = scales.to(tl.float32) - scales.to(tl.float32).to(DTYPE).to(tl.float32)
        terms = pairs, _twice(scales, DTYPE), _pairwise("mul", pairs, _twice(rests, DTYPE), DTYPE)
        asm: tl.constexpr = _instruction("fma", DTYPE)
        pairs = tl.inline_asm_elementwise(asm, "=r,r,r,r", terms, tl.int32, True, 1)
    return pairs


@triton.jit
def _twice(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype != DTYPE:
        x = x.to(tl.float32).to(DTYPE)
    return x.to(tl.uint16, bitcast=True).to(tl.int32) * _BOTH


@triton.jit
def _pairwise(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_instruction(NAME, DTYPE), "=r,r,r", [a, b], tl.int32, True, 1)


@triton.constexpr_function
def _instruction(name: str, dtype: tl.dtype) -> str:
    operands = "$0, $1, $2, $3" if name == "fma" else "$0, $1, $2"
    return f"{name}.rn.{'bf16x2' if dtype == tl.bfloat16 else 'f16x2'} {operands};"
