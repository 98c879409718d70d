"""Describes a packed matrix to the kernel, as it lies: by rows, or block after block."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from sapwood.kernels.cuda.packing import RUN, PackedQuantized
from sapwood.kernels.cuda.planar.matrix import BLOCK, PlanarMatrix
from sapwood.kernels.cuda.strips import codings
from sapwood.kernels.cuda.strips.geometry import Plane

_VALUES: Any = {torch.int32: "int4", torch.int8: "int8", torch.float8_e4m3fn: "e4m3"}
_HALVES: Any = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class StripMatrix(NamedTuple):
    widen: Any
    coding: Hashable
    words: tuple[Tensor, ...]  # where each plane starts
    planes: tuple[Plane, ...]
    factors: Tensor | None  # float32, of each row's sums

    @property
    def has_block_scales(self) -> bool:
        return self.widen is codings.widen and len(self.planes) > 1 and self.planes[1].width == 1

    @property
    def block_bytes(self) -> int:
        """Of one row."""
        return 4 * sum(plane.width for plane in self.planes)


def of_planar(matrix: PlanarMatrix) -> StripMatrix:
    planes = []
    for words in matrix.planes:
        num_entries, _, width = words.shape
        strides, repeat = (width, words.stride(0)), matrix.num_blocks // num_entries
        planes.append(Plane(width, width // 4, num_entries * width, *strides, repeat=repeat))
    return StripMatrix(matrix.widen, matrix.coding, matrix.planes, tuple(planes), matrix.factors)


def of_quantized(matrix: PackedQuantized) -> StripMatrix:
    values, width = matrix.values.view(torch.int32), BLOCK * matrix.bits // 32
    plane = Plane(width, 1, values.shape[1], values.shape[1], width)
    coding = codings.RoundedCoding(_VALUES[matrix.values.dtype], _HALVES.get(matrix.scales.dtype))
    if not (matrix.group or matrix.has_zeros):
        return StripMatrix(codings.widen, coding, (values,), (plane,), matrix.scales)
    scales = matrix.scales.view(torch.int32).view(*matrix.scales.shape[:2], -1)
    _, num_groups, num_words = scales.shape
    group = matrix.group or cdiv(matrix.in_width, BLOCK) * BLOCK
    # A word for the whole block, or one beside each word of a thread's values.
    width = 1 if group % BLOCK == 0 else BLOCK // RUN * matrix.bits // 4
    strides = num_groups * num_words, width * num_words, num_words
    of_scales = Plane(width, 0, num_groups, *strides, repeat=group * width // BLOCK)
    planes = plane, *[of_scales] * num_words
    return StripMatrix(codings.widen, coding, (values, *scales.unbind(2)), planes, None)
