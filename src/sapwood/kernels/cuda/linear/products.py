"""Hands each product to the part that knows its kind of matrix."""

import torch
from torch import Tensor

from sapwood.kernels.cuda.coded.packing import PackedBlocks
from sapwood.kernels.cuda.fp4_packing import PackedFp4
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.linear.plain import PlainProducts
from sapwood.kernels.cuda.linear.planar import Planar, PlanarProducts
from sapwood.kernels.cuda.linear.quantized import QuantizedProducts
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.packing import PackedQuantized
from sapwood.kernels.cuda.planar.backend import widen_rows
from sapwood.kernels.cuda.products import multiply_vector
from sapwood.kernels.cuda.quantized import multiply_quantized_vector
from sapwood.kernels.cuda.rounding import widen_matrix
from sapwood.kernels.cuda.strips.backend import Strips
from sapwood.kernels.cuda.tiled import multiply_tiled
from sapwood.kernels.interface import Norm

Packed = PackedQuantized | Planar
Weight = Tensor | Packed


class Products:
    def __init__(self, launch: Launcher, invariant: bool) -> None:
        self.launch = launch
        self.invariant = invariant
        strips = Strips(launch, invariant)
        self._plain = PlainProducts(launch, invariant)
        self._quantized = QuantizedProducts(self._plain, strips)
        self._planar = PlanarProducts(self._plain, strips)
        self.max_vector_rows = self._plain.max_vector_rows

    def multiply(self, x: Tensor, weight: Weight, norm: Norm | None, ending: Ending) -> Tensor:
        """`norm` is an RMS norm, and is given only where `fuses_norm`."""
        if isinstance(weight, PackedQuantized):
            return self._quantized.multiply(x, weight, norm, ending)
        if isinstance(weight, PackedFp4):
            return self._planar.multiply(x, weight, ending)
        if isinstance(weight, PackedBlocks):
            return self._planar.multiply_blocks(x, weight, norm, ending)
        return self._plain.multiply(x, weight, norm, ending)

    def fuses_norm(self, num_rows: int, weight: Weight) -> bool:
        """Whether some kernel of this product reads whole rows of inputs anyway."""
        # An adapter needs the norm apart, and a fused one rounds otherwise.
        if self.invariant:
            return False
        if isinstance(weight, PackedQuantized):
            return self._quantized.fuses_norm(num_rows, weight)
        if isinstance(weight, Planar):
            return self._planar.fuses_norm(num_rows, weight)
        return self._plain.fuses_norm(num_rows, weight)

    def vector(
        self, x: Tensor, weight: Tensor, norm: Norm | None, ending: Ending, normed: Tensor | None
    ) -> Tensor:
        """For a row or two. It can leave `norm(x)` in `normed`, which saves a launch."""
        return multiply_vector(self.launch, x, weight, norm, ending, normed)

    def by_head(self, x: Tensor, weights: Tensor | PackedQuantized, out: Tensor) -> None:
        """Both are [tokens, heads, size], with any strides."""
        if self.invariant or isinstance(weights, PackedQuantized):
            multiply_tiled(self.launch, x, None, weights, Ending(), out, self.invariant)
        else:
            torch.bmm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))

    def by_pair(
        self,
        x: Tensor,
        stack: PackedQuantized | PackedBlocks,
        norm: Norm | None,
        ending: Ending,
        chosen: Tensor,
    ) -> Tensor:
        """A row for each pair. `x` has one for each pair too, or for each token."""
        if isinstance(stack, PackedBlocks):
            return self._planar.vector(stack.in_order(x), stack, norm, ending, chosen)
        return multiply_quantized_vector(self.launch, x, stack, norm, ending, chosen)

    def by_list(self, x: Tensor, stack: Packed, ending: Ending, lists: Lists) -> Tensor:
        """A row for each pair, of those that have been listed."""
        if isinstance(stack, Planar):
            return self._planar.by_list(x, stack, ending, lists)
        return self._quantized.by_list(x, stack, ending, lists)

    def widen(self, weight: PackedQuantized | PackedBlocks, row_ids: Tensor) -> Tensor:
        """Its columns stay in the order in which they are stored."""
        if isinstance(weight, PackedBlocks):
            return widen_rows(self.launch, weight.sections, row_ids, weight.dtype)
        return widen_matrix(self.launch, weight, row_ids)
