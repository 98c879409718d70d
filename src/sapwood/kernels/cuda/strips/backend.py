"""Says which products these kernels take, and launches them."""

import dataclasses

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.shapes import strips as shapes
from sapwood.kernels.cuda.strips.codings import RoundedCoding
from sapwood.kernels.cuda.strips.ending import SCRATCH_BYTES
from sapwood.kernels.cuda.strips.geometry import BLOCK, STRIP, StripTiling
from sapwood.kernels.cuda.strips.kernel import LOADER_REGISTERS, strip_product_kernel
from sapwood.kernels.cuda.strips.matrix import StripMatrix

_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_BARRIER_BYTES = 1024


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
        card, shape = self._launch.card, shapes.strip_shape(len(x))
        if self._arrivals is None:  # room for each consumer of each program
            self._arrivals = x.new_zeros(4 * card.num_processors, dtype=torch.int32)
        tiling = self._tiling(x, matrix, ending, out, shape)
        num_tiles = cdiv(len(x), shape.block_rows) * tiling.num_out_blocks
        sharing = shapes.sharing(card, num_tiles, tiling.num_steps, self._invariant)
        slots = sharing.num_programs if sharing.num_shared else 1, shape.num_consumers
        parts = x.new_empty(*slots, STRIP.value, shape.block_rows, dtype=torch.float32)
        self._launch(
            strip_product_kernel,
            (sharing.num_programs,),
            TensorDescriptor.from_tensor(x, [shape.block_rows, BLOCK.value], _SWIZZLED),
            *(_describe_first_plane(matrix, tiling), matrix.words[1:], matrix.factors),
            *(ending.bias, ending.residual, out, parts, self._arrivals, len(x), *sharing[1:]),
            *(matrix.widen, tiling),
            enable_fp_fusion=not self._invariant,
        )
        return out

    def _tiling(
        self, x: Tensor, matrix: StripMatrix, ending: Ending, out: Tensor, shape: shapes.StripShape
    ) -> StripTiling:
        """Stages fill shared memory, and consumers take the registers that loaders leave."""
        block_rows, num_consumers, depth = shape[:3]
        block_out = STRIP.value * num_consumers
        block_bytes = block_rows * BLOCK.value * x.itemsize + block_out * matrix.block_bytes
        room = self._launch.card.shared_bytes - num_consumers * SCRATCH_BYTES.value - _BARRIER_BYTES
        num_stages = min(shapes.MAX_STAGES, room // (depth * block_bytes))
        registers = (512 - LOADER_REGISTERS.value) // num_consumers // 8 * 8
        coding = matrix.coding
        scales_sums = shape.scales_sums and not self._invariant and matrix.has_block_scales
        if scales_sums:
            assert isinstance(coding, RoundedCoding)
            coding = dataclasses.replace(coding, scaled=False)
        return StripTiling(
            *(coding, matrix.planes, out.shape[1], out.stride(0), ending.gated, ending.activation),
            cdiv(out.shape[1] * (1 + ending.gated), block_out),
            cdiv(x.shape[1], depth * BLOCK.value),
            *(block_rows, num_consumers, depth, num_stages, registers, scales_sums),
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
