"""Says which products these kernels take, and launches them."""

import dataclasses
import math

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.shapes import strips as shapes
from sapwood.kernels.cuda.shapes.strips import NUM_CONSUMERS
from sapwood.kernels.cuda.strips.codings import RoundedCoding
from sapwood.kernels.cuda.strips.ending import SCRATCH_BYTES
from sapwood.kernels.cuda.strips.geometry import BLOCK, HALF, STRIP, StripTiling
from sapwood.kernels.cuda.strips.kernel import strip_product_kernel
from sapwood.kernels.cuda.strips.marks import MARK_BYTES
from sapwood.kernels.cuda.strips.matrix import StripMatrix

_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_BARRIER_BYTES = MARK_BYTES + 512


class Strips:
    """Its products must run in one stream, since they share the counts of arrivals."""

    def __init__(self, launch: Launcher, invariant: bool) -> None:
        self._launch = launch
        self._invariant = invariant
        self._arrivals: Tensor | None = None

    def takes(self, x: Tensor) -> bool:
        return self._launch.has_wgmma and x.itemsize == 2 and x.shape[1] % 8 == 0

    def multiply(self, x: Tensor, matrix: StripMatrix, ending: Ending, out: Tensor) -> Tensor:
        """`out` may be some columns of a wider tensor."""
        card, num_strips = self._launch.card, cdiv(out.shape[1] * (1 + ending.gated), STRIP.value)
        sizes = len(x), num_strips, cdiv(x.shape[1], BLOCK.value), self._invariant
        choices = shapes.strip_shapes(len(x))
        if self._launch.is_compiling:  # a dummy run's rows stand for others, which choose otherwise
            plans = [shapes.fastest(card, (shape,), *sizes) for shape in choices]
        else:
            plans = [shapes.fastest(card, choices, *sizes)]
        for shape, height, sharing in plans:
            tiling = self._tiling(x, matrix, ending, out, shape)
            self._run(x, matrix, ending, out, tiling, height, sharing)
        return out

    def _run(
        self,
        x: Tensor,
        matrix: StripMatrix,
        ending: Ending,
        out: Tensor,
        tiling: StripTiling,
        height: int,
        sharing: shapes.Sharing,
    ) -> None:
        if self._arrivals is None:
            size = self._launch.card.num_processors, NUM_CONSUMERS
            self._arrivals = x.new_zeros(size, dtype=torch.int32)
        owners = sharing.num_programs if sharing.num_shared else 1, NUM_CONSUMERS
        parts = x.new_empty(*owners, STRIP.value, tiling.block_rows, dtype=torch.float32)
        box = [math.gcd(*tiling.heights), HALF.value]
        self._launch(
            strip_product_kernel,
            (sharing.num_programs,),
            TensorDescriptor.from_tensor(x, box, _SWIZZLED),
            *(_describe_first_plane(matrix, tiling), matrix.words[1:], matrix.factors),
            *(ending.bias, ending.residual, out, parts, self._arrivals, len(x), height),
            *(*sharing[1:], matrix.widen, tiling),
            enable_fp_fusion=not self._invariant,
        )

    def _tiling(
        self, x: Tensor, matrix: StripMatrix, ending: Ending, out: Tensor, shape: shapes.StripShape
    ) -> StripTiling:
        """Rings fill shared memory."""
        block_rows, depth = shape.heights[-1], shape.depth
        room = self._launch.card.shared_bytes - NUM_CONSUMERS * SCRATCH_BYTES.value - _BARRIER_BYTES
        # Among three buffers smaller than the scratch, Triton leaves a gap of up to its size.
        if sum(plane.width <= 4 for plane in matrix.planes) > 2:
            room -= SCRATCH_BYTES.value
        stage_bytes = depth * block_rows * BLOCK.value * x.itemsize
        slot_bytes = depth * STRIP.value * matrix.block_bytes
        rings = shapes.rings(room, stage_bytes, slot_bytes)
        coding = matrix.coding
        scales_sums = shape.scales_sums and not self._invariant and matrix.has_block_scales
        if scales_sums:
            assert isinstance(coding, RoundedCoding)
            coding = dataclasses.replace(coding, scaled=False)
        return StripTiling(
            coding=coding,
            planes=matrix.planes,
            out_width=out.shape[1],
            out_stride=out.stride(0),
            gated=ending.gated,
            activation=ending.activation,
            num_out_blocks=cdiv(out.shape[1] * (1 + ending.gated), STRIP.value * NUM_CONSUMERS),
            num_steps=cdiv(x.shape[1], depth * BLOCK.value),
            heights=shape.heights,
            depth=depth,
            scales_sums=scales_sums,
            **rings._asdict(),
        )


def _describe_first_plane(matrix: StripMatrix, tiling: StripTiling) -> TensorDescriptor:
    plane, halves = matrix.planes[0], 1 + tiling.gated
    row_words = plane.length if plane.block_stride == plane.width else plane.width
    return TensorDescriptor(
        matrix.words[0],
        (plane.length // row_words, halves, tiling.out_width, row_words),
        (plane.block_stride, tiling.out_width * plane.row_stride, plane.row_stride, 1),
        [1, halves, STRIP.value // halves, plane.width],
        gl.NVMMASharedLayout(4 * plane.width if plane.width > 4 else 0, 32, rank=4),
    )
