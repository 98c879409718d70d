"""Products with matrices of integers or 8-bit floats, and their scales."""

import torch
from torch import Tensor

from sapwood.kernels.cuda.linear.plain import PlainProducts
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.packing import PackedQuantized
from sapwood.kernels.cuda.products import multiply_matrix
from sapwood.kernels.cuda.quantized import multiply_quantized_vector
from sapwood.kernels.cuda.rounding import prepare_inputs, widen_matrix
from sapwood.kernels.cuda.shapes import quantized as shapes
from sapwood.kernels.cuda.shapes.slabs import slab_shape, suits_slabs
from sapwood.kernels.cuda.slabs.backend import multiply_slabs
from sapwood.kernels.cuda.strips.backend import Strips
from sapwood.kernels.cuda.strips.matrix import of_quantized
from sapwood.kernels.cuda.tiled import multiply_tiled
from sapwood.kernels.interface import Norm


class QuantizedProducts:
    def __init__(self, plain: PlainProducts, strips: Strips) -> None:
        self._plain = plain
        self._strips = strips
        self._launch = plain.launch
        self._invariant = plain.invariant

    def multiply(
        self, x: Tensor, weight: PackedQuantized, norm: Norm | None, ending: Ending
    ) -> Tensor:
        launch, (num_rows, in_width), num_weight_rows = self._launch, x.shape, len(weight.values)
        if weight.order is not None:
            x, norm = prepare_inputs(launch, x, weight, norm)[0], None
        if num_rows <= self._plain.max_vector_rows:
            return multiply_quantized_vector(launch, x, weight, norm, ending)
        if weight.multiplies_bytes:
            return self._multiply_bytes(x, weight, norm, ending)
        if weight.suits_strips and self._strips.takes(x):
            out = ending.result(x, num_rows, num_weight_rows)
            return self._strips.multiply(x, of_quantized(weight), ending, out)
        if not self._invariant and shapes.suits_widening(num_rows, num_weight_rows, in_width):
            return self._plain.multiply_many(x, widen_matrix(launch, weight), ending)
        out = ending.result(x, num_rows, num_weight_rows)
        return multiply_tiled(launch, x, None, weight, ending, out, self._invariant)

    def fuses_norm(self, num_rows: int, weight: PackedQuantized) -> bool:
        prepares_inputs = weight.multiplies_bytes or weight.order is not None
        return prepares_inputs or num_rows <= self._plain.max_vector_rows

    def by_list(self, x: Tensor, stack: PackedQuantized, ending: Ending, lists: Lists) -> Tensor:
        launch, out = self._launch, ending.result(x, lists.num_pairs, stack.shape[1])
        x, scales = prepare_inputs(launch, x, stack, None) if stack.multiplies_bytes else (x, None)
        return multiply_tiled(launch, x, scales, stack, ending, out, self._invariant, lists)

    def _multiply_bytes(
        self, x: Tensor, weight: PackedQuantized, norm: Norm | None, ending: Ending
    ) -> Tensor:
        launch, invariant, sizes = self._launch, self._invariant, (len(x), len(weight.values))
        rounded, scales = prepare_inputs(launch, x, weight, norm)
        if weight.group or not launch.card.is_hopper_class:
            out = ending.result(x, *sizes)
            return multiply_tiled(launch, rounded, scales, weight, ending, out, invariant)
        assert scales is not None
        if rounded.is_floating_point() and x.itemsize == 2 and not invariant:
            # Two bytes cost a slab what one 16-bit number does.
            slabs = slab_shape(launch.card, *sizes, rounded.shape[1] // 2, ending.gated)
            if slabs and launch.has_wgmma and suits_slabs(*sizes, x.shape[1]):
                typed = ending._replace(dtype=ending.dtype or x.dtype)
                both = scales, weight.scales
                return multiply_slabs(launch, rounded, weight.values, typed, slabs, both)
            is_bare = ending.activation is None and ending.residual is None
            if is_bare and x.dtype == torch.bfloat16 and shapes.suits_scaled_cublas(*sizes):
                operands = rounded, weight.values.T, scales, weight.scales.view(1, -1), ending.bias
                return torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True)
        out = ending.result(x, *sizes)
        return multiply_matrix(
            launch, rounded, scales, weight.values, weight.scales, ending, out, invariant
        )
