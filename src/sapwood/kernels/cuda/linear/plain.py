"""Products with matrices of floats that need no scales."""

import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.cuda.diagonal import multiply_diagonal
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.pointwise import finish_product
from sapwood.kernels.cuda.products import multiply_matrix, multiply_vector
from sapwood.kernels.cuda.shapes import products as shapes
from sapwood.kernels.cuda.shapes.slabs import SlabShape, slab_shape, suits_slabs
from sapwood.kernels.cuda.slabs.backend import multiply_slabs
from sapwood.kernels.cuda.staged import multiply_staged
from sapwood.kernels.cuda.tall.backend import TallProducts
from sapwood.kernels.cuda.tiled import multiply_tiled
from sapwood.kernels.interface import Norm


class PlainProducts:
    def __init__(self, launch: Launcher, invariant: bool) -> None:
        self.launch = launch
        self.invariant = invariant
        self._tall = TallProducts(launch, invariant)
        self.max_vector_rows = 0 if invariant else shapes.MAX_VECTOR_ROWS

    def multiply(self, x: Tensor, weight: Tensor, norm: Norm | None, ending: Ending) -> Tensor:
        normed, card = norm is not None, self.launch.card
        diagonal = shapes.diagonal_shape(card, len(weight), x.shape[1], normed, ending.gated)
        if diagonal and len(x) == 1 and weight.itemsize == 2 and not self.invariant:
            return multiply_diagonal(self.launch, x, weight, norm, ending, diagonal)
        if shape := self._staged_shape(len(x), weight, normed, ending.gated):
            return multiply_staged(self.launch, x, weight, norm, ending, shape)
        if len(x) <= self.max_vector_rows:
            return multiply_vector(self.launch, x, weight, norm, ending)
        if slabs := self._slab_shape(len(x), weight, ending.gated):
            return multiply_slabs(self.launch, x, weight, ending, slabs)
        if tall := self._tall.gated_shape(len(x), weight, ending):
            return self._tall.multiply(x, weight, ending, tall)
        return self.multiply_many(x, weight, ending)

    def fuses_norm(self, num_rows: int, weight: Tensor) -> bool:
        is_staged = self._staged_shape(num_rows, weight, normed=True) is not None
        return is_staged or num_rows <= self.max_vector_rows

    def multiply_many(self, x: Tensor, weight: Tensor, ending: Ending) -> Tensor:
        """Unlike `multiply`, it may take a matrix that the kernel before it writes."""
        launch, invariant, (num_rows, in_width) = self.launch, self.invariant, x.shape
        fits_matrix = launch.card.is_hopper_class and x.itemsize == 2 and in_width % 8 == 0
        if invariant or (
            fits_matrix and not shapes.suits_cublas(num_rows, len(weight), in_width, ending.gated)
        ):
            out = ending.result(x, num_rows, len(weight))
            if fits_matrix:
                return multiply_matrix(launch, x, None, weight, None, ending, out, invariant)
            return multiply_tiled(launch, x, None, weight, ending, out, invariant)
        if (
            fits_matrix
            and ending.activation == "gelu"
            and shapes.suits_fused_gelu(num_rows, in_width)
        ):
            out = ending.result(x, num_rows, len(weight))
            fitted = ending._replace(activation="gelu_fitted")
            return multiply_matrix(launch, x, None, weight, None, fitted, out, invariant)
        return self._cublas(x, weight, ending)

    def _cublas(self, x: Tensor, weight: Tensor, ending: Ending) -> Tensor:
        bias, _, activation, residual, _ = ending
        if residual is not None and bias is None and activation is None:
            return residual.addmm_(x, weight.T)
        y = F.linear(x, weight, bias)
        if activation is not None:
            out = ending.result(x, *y.shape)
            return finish_product(self.launch, y, ending._replace(bias=None), out)
        return y if residual is None else residual.add_(y)

    def _staged_shape(
        self, num_rows: int, weight: Tensor, normed: bool, gated: bool = False
    ) -> shapes.StagedShape | None:
        if self.invariant or weight.itemsize != 2:
            return None
        (num_weight_rows, in_width), card = weight.shape, self.launch.card
        return shapes.staged_shape(card, num_rows, num_weight_rows, in_width, normed, gated)

    def _slab_shape(self, num_rows: int, weight: Tensor, gated: bool) -> SlabShape | None:
        sizes = num_rows, len(weight), weight.shape[1]
        fits = self.launch.has_wgmma and weight.itemsize == 2 and weight.shape[1] % 8 == 0
        if self.invariant or not (fits and suits_slabs(*sizes)):
            return None
        return slab_shape(self.launch.card, *sizes, gated)
