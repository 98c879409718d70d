"""How a card holds 4-bit floats.

Columns come in *blocks* of 128, and a matrix lies block after block, so that a tile of it is one
piece of memory. A row of a block is 16 words. Word 4 j + r holds columns 32 r + 8 n + 2 j + h, in
its half h, so what one thread gives the matrix units is 16 neighbouring bytes. The four numbers n
of a half have their bits where a shift or two takes them to a bfloat16's sign and lowest exponent.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.cuda.fp4_tiles import widen
from sapwood.kernels.cuda.planar.matrix import BLOCK, PlanarMatrix
from sapwood.kernels.fp4 import pack_scales, unpack_scales
from sapwood.kernels.interface import Quantized

_PLACES = (6, 15), (3, 12), (0, 14), (9, 13)  # of each n's three bits of size, and of its sign


class PackedFp4(NamedTuple):
    """A stack has one more dimension in front."""

    values: Tensor  # int32 [blocks, rows, 16]
    scales: Tensor  # int32 [blocks x 32 / group_size, rows], as `kernels.fp4` has them
    factors: Tensor  # float32 [rows, 1]
    dtype: torch.dtype
    in_width: int
    group_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.factors.shape[:-1], self.in_width

    @property
    def sections(self) -> tuple[PlanarMatrix]:
        scales = self.scales.unflatten(-2, (-1, 32 // self.group_size)).unsqueeze(-1).unbind(-3)
        return (PlanarMatrix(widen, None, (self.values, *scales), self.factors, *self.shape[-2:]),)

    def rows(self, indices: Tensor) -> "PackedFp4":
        values, scales = (x.index_select(1, indices) for x in self[:2])
        return PackedFp4(values, scales, self.factors.index_select(0, indices), *self[3:])


def pack(weight: Quantized) -> PackedFp4:
    *members, num_rows, in_width = weight.shape
    num_blocks = -(-in_width // BLOCK)
    values = weight.values.new_empty((*members, num_blocks, num_rows, 16), dtype=torch.int32)
    step = max(1, (1 << 27) // (num_rows * in_width))  # members, which bounds the temporaries
    sources = weight.values.reshape(-1, num_rows, in_width).split(step)
    targets = values.view(torch.int16).view(-1, num_blocks, num_rows, 4, 4, 2).split(step)
    for source, target in zip(sources, targets, strict=True):
        codes = F.pad(source, (0, -in_width % BLOCK)).unflatten(-1, (num_blocks, 4, 4, 4, 2))
        halves = torch.zeros_like(codes[..., 0, :, :], dtype=torch.int16)
        for own, (size, sign) in zip(codes.unbind(-3), _PLACES, strict=True):
            halves |= (own & 7).short() << size | (own >> 3).short() << sign
        target.copy_(halves.permute(0, 2, 1, 4, 3, 5))
    words, factors = pack_scales(weight, num_blocks * BLOCK // (4 * weight.group_size))
    return PackedFp4(
        *(values, words.mT.contiguous(), factors.contiguous()),
        *(weight.dtype, in_width, weight.group_size),
    )


def unpack(matrix: PackedFp4) -> Quantized:
    halves = matrix.values.view(torch.int16).unflatten(-1, (4, 4, 2))
    halves = halves.transpose(-5, -4).transpose(-3, -2)
    codes = [(halves >> size & 7 | (halves >> sign & 1) << 3).byte() for size, sign in _PLACES]
    return Quantized(
        torch.stack(codes, -3).flatten(-5)[..., : matrix.in_width],
        unpack_scales(matrix.scales.mT, -(-matrix.in_width // matrix.group_size)),
        matrix.dtype,
        matrix.group_size,
        row_scales=matrix.factors,
    )
