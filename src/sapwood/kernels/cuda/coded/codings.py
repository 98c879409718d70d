"""What each of GGUF's types stands for, and where its bits lie in a file and on a card.

    weight = scale x group's scale x (code - zero) + base

A *nested* type has a scale for 256 columns, and small integers for their groups. Its base is
-minimum x group's minimum. The others have a scale for 32 columns, and their minimum is the base.

Packing only moves bits. So both layouts are written as arrays of the numbers of a file's bits, the
lowest first, with -1 where a card holds a zero.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from sapwood.kernels.cuda.planar.matrix import BLOCK
from sapwood.protocol.blocks import BlockType

_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_TWICE_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12


@dataclass(frozen=True)
class Coding:
    bits: int  # of a code
    zero: int = 0
    has_minimum: bool = False
    group: int = 32
    scale_bits: int = 0  # of a group's own, if it is nested. 8 have a sign.
    scale_zero: int = 0  # by how much that is stored too high
    table: tuple[int, ...] = ()  # in which a code is looked up
    has_exponents: bool = False  # as scales, of a byte each, rather than float16

    @property
    def is_nested(self) -> bool:
        return self.scale_bits > 0

    @property
    def is_signed(self) -> bool:
        """Whether its codes, once looked up, are."""
        return self.bits == 8 or bool(self.table)

    @property
    def num_code_words(self) -> int:
        """The scales follow these, among what `widen` gets."""
        return {2: 2, 3: 3, 4: 1, 5: 2, 6: 3, 8: 2}[self.bits]


CODINGS = {
    "Q4_0": Coding(4, 8),
    "Q4_1": Coding(4, has_minimum=True),
    "Q5_0": Coding(5, 16),
    "Q5_1": Coding(5, has_minimum=True),
    "Q8_0": Coding(8),
    "Q2_K": Coding(2, has_minimum=True, group=16, scale_bits=4),
    "Q3_K": Coding(3, 4, group=16, scale_bits=6, scale_zero=32),
    "Q4_K": Coding(4, has_minimum=True, scale_bits=6),
    "Q5_K": Coding(5, has_minimum=True, scale_bits=6),
    "Q6_K": Coding(6, 32, group=16, scale_bits=8),
    "IQ4_NL": Coding(4, table=_NONLINEAR),
    "IQ4_XS": Coding(4, scale_bits=6, scale_zero=32, table=_NONLINEAR),
    "MXFP4": Coding(4, table=_TWICE_FP4, has_exponents=True),
}


class _Fields(NamedTuple):
    """Of one of a file's blocks."""

    codes: list[np.ndarray]  # [columns, bits], for each plane: the low bits, and any others
    scale: np.ndarray  # followed by any minimum
    groups: np.ndarray | None = None  # [groups, bits]: each one's scale, and then any minimum


@cache
def plane_bits(type: BlockType) -> tuple[np.ndarray, ...]:
    """For each plane, [entries, words, 32] of a *unit*: the fewest columns that fill them all."""
    coding, (codes, scale, groups) = CODINGS[type.name], _fields(type)
    starts = 8 * type.num_bytes * np.arange(max(1, BLOCK // type.num_weights))[:, None, None]
    planes = [plane for part in codes for plane in _code_planes(part + starts, coding)]
    if groups is None:  # the words of four scales, and then those of four minima
        by_field = (scale + starts).reshape(4, 1 + coding.has_minimum, -1).swapaxes(0, 1)
        return (*planes, *by_field.reshape(-1, 1, 1, 32))
    if coding.group == 16:  # byte r of plane u
        planes += list(_padded(groups, 8).reshape(2, 4, 2, 8).transpose(2, 0, 1, 3))
    elif coding.has_minimum:  # its high bits fill the scale's byte, and two blocks share the rest
        planes.append(np.hstack([groups[:, :6], groups[:, 10:]]).reshape(2, -1))
        planes.append(groups[:, 6:10].reshape(2, 4, 4).swapaxes(0, 1)[None])
    else:
        planes.append(_padded(groups, 8).reshape(2, -1))
    planes.append(_padded(scale[None], 32))
    return tuple(each.reshape(len(each), -1, 32) for each in planes)


def _code_planes(part: np.ndarray, coding: Coding) -> list[np.ndarray]:
    """A shift and a mask give a thread's *quad* of 16 columns: a code in each byte, in order."""
    width = part.shape[-1]
    blocks = part.reshape(-1, 4, 2, 2, 4, 2, width)  # with n = 2 u + v
    order = {8: "ubjrvhw", 4: "bjrvhuw", 2: "bjuvhrw", 1: "bjvhurw"}[width]
    if coding.table:  # a lookup takes four neighbouring nibbles
        order = "bjruvhw"
    moved = np.einsum(f"bruvjhw->{order}", blocks)
    return list(moved.reshape(-1, len(blocks), 4 * min(4, width), 32))


def _padded(bits: np.ndarray, width: int) -> np.ndarray:
    return np.pad(bits, [(0, 0), (0, width - bits.shape[1])], constant_values=-1)


def _fields(type: BlockType) -> _Fields:
    bits = np.arange(8 * type.num_bytes).reshape(-1, 8)

    def numbers(start: int, end: int, width: int = 8, run: int = 1) -> np.ndarray:
        """A run of bytes holds as many numbers in its lowest bits, then in its next, and so on."""
        return bits[start:end].reshape(-1, run, 8 // width, width).swapaxes(1, 2).reshape(-1, width)

    match type.name:
        case "Q8_0":
            return _Fields([numbers(2, 34)], bits[:2].ravel())
        case "Q2_K":
            return _Fields([numbers(16, 80, 2, 32)], bits[80:].ravel(), numbers(0, 16))
        case "Q3_K":
            codes = [numbers(32, 96, 2, 32), numbers(0, 32, 1, 32)]
            groups = np.hstack([numbers(96, 104, 4, 8), numbers(104, 108, 2, 4)])
            return _Fields(codes, bits[108:].ravel(), groups)
        case "Q4_K" | "Q5_K":
            codes = [numbers(len(bits) - 128, len(bits), 4, 32), numbers(16, 48, 1, 32)]
            scales, minima, rest = bits[4:16].reshape(3, 4, 8)
            first = np.hstack([scales[:, :6], minima[:, :6]])
            last = np.hstack([rest[:, :4], scales[:, 6:], rest[:, 4:], minima[:, 6:]])
            groups = np.vstack([first, last])
            return _Fields(codes[: CODINGS[type.name].bits - 3], bits[:4].ravel(), groups)
        case "Q6_K":
            codes = [numbers(0, 128, 4, 64), numbers(128, 192, 2, 32)]
            return _Fields(codes, bits[208:].ravel(), numbers(192, 208))
        case "IQ4_XS":
            groups = np.hstack([numbers(4, 8, 4), numbers(2, 4, 2)])
            return _Fields([numbers(8, 136, 4, 16)], bits[:2].ravel(), groups)
        case "Q5_0" | "Q5_1":
            return _Fields(
                [numbers(-16, len(bits), 4, 16), numbers(-20, -16, 1)], bits[:-20].ravel()
            )
        case _:
            return _Fields([numbers(-16, len(bits), 4, 16)], bits[:-16].ravel())
