"""Chooses and launches the kernels of a product, by its rows, its matrix and the card.

    rows        plain           weights quantised       inputs rounded too
    1 or 2      staged, vector  quantised vector        quantised vector
    up to 16    staged, matrix  tiled                   matrix; tiled for groups
    more        matrix          tiled                   matrix; tiled for groups
    many        cuBLAS, matrix  widened, then as plain  the same, or cuBLAS

4-bit floats have one kernel for all. On sm_90, `strips` takes the place of that, of tiled and of
widening, where inputs are not rounded. The staged and the matrix kernel need a Hopper-class card.
`invariant` products keep to one kernel for each matrix. The matrix units add in steps of a fixed
width, in order, so its tiles may still vary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sapwood.kernels.cuda import pointwise, products, quantized, rounding, staged, tiled
from sapwood.kernels.cuda.coded.backend import multiply_vector
from sapwood.kernels.cuda.coded.packing import PackedBlocks
from sapwood.kernels.cuda.fp4_packing import PackedFp4
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.packing import PackedQuantized
from sapwood.kernels.cuda.planar import backend as planar
from sapwood.kernels.cuda.shapes import products as shapes
from sapwood.kernels.cuda.shapes import quantized as quantized_shapes
from sapwood.kernels.cuda.strips.backend import Strips
from sapwood.kernels.cuda.strips.matrix import of_planar, of_quantized
from sapwood.kernels.interface import Norm

Planar = PackedFp4 | PackedBlocks
Packed = PackedQuantized | Planar
Weight = Tensor | Packed


class Products:
    def __init__(self, launch: Launcher, invariant: bool) -> None:
        self.launch = launch
        self.invariant = invariant
        self._strips = Strips(launch, invariant)
        self.max_vector_rows = 0 if invariant else shapes.MAX_VECTOR_ROWS

    def multiply(self, x: Tensor, weight: Weight, norm: Norm | None, ending: Ending) -> Tensor:
        """`norm` is an RMS norm, and is given only where `fuses_norm`."""
        if isinstance(weight, PackedQuantized):
            return self._multiply_quantized(x, weight, norm, ending)
        if isinstance(weight, PackedFp4):
            return self._multiply_planar(x, weight, ending)
        if isinstance(weight, PackedBlocks):
            return self._multiply_blocks(x, weight, norm, ending)
        (num_rows, in_width), (bias, gated, activation, residual, _) = x.shape, ending
        if shape := self._staged_shape(num_rows, weight, norm is not None, gated):
            return staged.multiply_staged(self.launch, x, weight, norm, ending, shape)
        if num_rows <= self.max_vector_rows:
            return self.vector(x, weight, norm, ending)
        card = self.launch.card
        fits_matrix = card.is_hopper_class and x.itemsize == 2 and in_width % 8 == 0
        if self.invariant or (
            fits_matrix and not shapes.suits_cublas(num_rows, weight.shape[0], in_width, gated)
        ):
            out = ending.result(x, num_rows, weight.shape[0])
            if fits_matrix:
                return self._matrix(x, None, weight, None, ending, out)
            return self._tiled(x, None, weight, ending, out)
        if fits_matrix and activation == "gelu" and shapes.suits_fused_gelu(num_rows, in_width):
            out = ending.result(x, num_rows, weight.shape[0])
            fitted = ending._replace(activation="gelu_fitted")
            return self._matrix(x, None, weight, None, fitted, out)
        if residual is not None and bias is None and activation is None:
            return residual.addmm_(x, weight.T)
        y = F.linear(x, weight, bias)
        if activation is not None:
            return self._finish(y, ending._replace(bias=None), ending.result(x, *y.shape))
        return y if residual is None else residual.add_(y)

    def fuses_norm(self, num_rows: int, weight: Weight) -> bool:
        """Whether some kernel of this product reads whole rows of inputs anyway."""
        # An adapter needs the norm apart, and a fused one rounds otherwise.
        if self.invariant or isinstance(weight, PackedFp4):
            return False
        if isinstance(weight, PackedBlocks) and weight.order is not None:
            return False
        if self._staged_shape(num_rows, weight, normed=True):
            return True
        return num_rows <= self.max_vector_rows or (
            isinstance(weight, PackedQuantized)
            and (weight.multiplies_bytes or weight.order is not None)
        )

    def by_head(self, x: Tensor, weights: Tensor | PackedQuantized, out: Tensor) -> None:
        """Both are [tokens, heads, size], with any strides."""
        if self.invariant or isinstance(weights, PackedQuantized):
            self._tiled(x, None, weights, Ending(), out)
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
            return self._blocks_vector(stack.in_order(x), stack, norm, ending, chosen)
        return self._quantized_vector(x, stack, norm, ending, chosen)

    def by_list(self, x: Tensor, stack: Packed, ending: Ending, lists: Lists) -> Tensor:
        """A row for each pair, of those that have been listed."""
        out = ending.result(x, lists.num_pairs, stack.shape[1])
        if isinstance(stack, Planar):
            shape = quantized_shapes.fp4_listed_shape(
                self.launch.card, lists.usual_length, x.itemsize
            )
            x = stack.in_order(x) if isinstance(stack, PackedBlocks) else x
            return self._planar(x, stack, ending, out, shape, lists)
        x, scales = self._inputs(x, stack, None) if stack.multiplies_bytes else (x, None)
        return self._tiled(x, scales, stack, ending, out, lists)

    def widen(
        self, weight: PackedQuantized | PackedBlocks, row_ids: Tensor | None = None
    ) -> Tensor:
        """Its columns stay in the order in which they are stored."""
        if isinstance(weight, PackedBlocks):
            return planar.widen_rows(self.launch, weight.sections, row_ids, weight.dtype)
        num_rows = len(weight.values if row_ids is None else row_ids)
        out = weight.values.new_empty(num_rows, weight.in_width, dtype=weight.dtype)
        block_rows, block_in = quantized_shapes.widening_shape(weight.group)
        self.launch(
            rounding.widen_kernel,
            (cdiv(num_rows, block_rows) * cdiv(weight.in_width, block_in),),
            *(*weight[:2], row_ids, out, num_rows, weight.in_width, weight.group),
            *(weight.has_zeros, weight.is_dealt, block_rows, block_in),
        )
        return out

    def _multiply_quantized(
        self, x: Tensor, weight: PackedQuantized, norm: Norm | None, ending: Ending
    ) -> Tensor:
        (num_rows, in_width), num_weight_rows = x.shape, len(weight.values)
        if weight.order is not None:
            x, norm = self._inputs(x, weight, norm)[0], None
        if num_rows <= self.max_vector_rows:
            return self._quantized_vector(x, weight, norm, ending)
        if weight.multiplies_bytes:
            return self._multiply_bytes(x, weight, norm, ending)
        if weight.suits_strips and self._strips.takes(x):
            out = ending.result(x, num_rows, num_weight_rows)
            return self._strips.multiply(x, of_quantized(weight), ending, out)
        if not self.invariant and quantized_shapes.suits_widening(
            num_rows, num_weight_rows, in_width
        ):
            return self.multiply(x, self.widen(weight), None, ending)
        return self._tiled(x, None, weight, ending, ending.result(x, num_rows, num_weight_rows))

    def _multiply_bytes(
        self, x: Tensor, weight: PackedQuantized, norm: Norm | None, ending: Ending
    ) -> Tensor:
        (rounded, scales), sizes = self._inputs(x, weight, norm), (len(x), len(weight.values))
        if weight.group or not self.launch.card.is_hopper_class:
            return self._tiled(rounded, scales, weight, ending, ending.result(x, *sizes))
        is_fp8 = rounded.is_floating_point() and x.dtype == torch.bfloat16
        is_bare = ending.activation is None and ending.residual is None
        if (
            is_fp8
            and is_bare
            and not self.invariant
            and quantized_shapes.suits_scaled_cublas(*sizes)
        ):
            assert scales is not None
            operands = rounded, weight.values.T, scales, weight.scales.view(1, -1), ending.bias
            return torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True)
        out = ending.result(x, *sizes)
        return self._matrix(rounded, scales, weight.values, weight.scales, ending, out)

    def _inputs(
        self, x: Tensor, weight: PackedQuantized, norm: Norm | None
    ) -> tuple[Tensor, Tensor | None]:
        """Rounded, with their scales, or else in the matrix's order."""
        num_rows, width = x.shape
        if weight.multiplies_bytes:
            out, group = weight.values.new_empty(num_rows, weight.values.shape[-1]), weight.group
            scales = x.new_empty(num_rows, weight.scales.shape[-1], dtype=torch.float32)
        else:
            out, group, scales = torch.empty_like(x), 0, None
        block_groups = next_power_of_2(cdiv(width, group or width))
        block = next_power_of_2(group or out.shape[1])
        self.launch(
            rounding.inputs_kernel,
            (num_rows,),
            *(x, norm and norm.weight, weight.order, out, scales, norm.eps if norm else 0.0),
            *(width, out.shape[1], group, block_groups, block),
            num_warps=min(16, max(1, block_groups * block // 512)),
        )
        return out, scales

    def vector(
        self,
        x: Tensor,
        weight: Tensor,
        norm: Norm | None,
        ending: Ending,
        normed: Tensor | None = None,
    ) -> Tensor:
        """For a row or two. It can leave `norm(x)` in `normed`, which saves a launch."""
        bias, gated, activation, residual, _ = ending
        num_rows, (num_weight_rows, in_width) = x.shape[0], weight.shape
        shape = shapes.vector_shape(num_rows, num_weight_rows, in_width, norm is not None, gated)
        out = ending.result(x, num_rows, num_weight_rows)
        self.launch(
            products.vector_product_kernel,
            (-(-num_weight_rows // shape.block_out),),
            *(x, weight, bias, norm and norm.weight, residual, out, normed),
            *(norm.eps if norm else 0.0, out.shape[1], None),
            *(num_rows, in_width, gated, activation, *shape[:2]),
            num_warps=shape.num_warps,
        )
        return out

    def _staged_shape(
        self, num_rows: int, weight: Weight, normed: bool, gated: bool = False
    ) -> shapes.StagedShape | None:
        if self.invariant or not isinstance(weight, Tensor) or weight.itemsize != 2:
            return None
        (num_weight_rows, in_width), card = weight.shape, self.launch.card
        return shapes.staged_shape(card, num_rows, num_weight_rows, in_width, normed, gated)

    def _quantized_vector(
        self,
        x: Tensor,
        weight: PackedQuantized,
        norm: Norm | None,
        ending: Ending,
        chosen: Tensor | None = None,
    ) -> Tensor:
        bias, gated, activation, residual, _ = ending
        num_weight_rows, in_width = weight.shape[-2:]
        num_rows, num_pairs = (len(x), 1) if chosen is None else (1, len(chosen))
        shape = quantized_shapes.quantized_vector_shape(num_rows, in_width, weight.bits)
        out = ending.result(x, num_rows * num_pairs, num_weight_rows)
        self.launch(
            quantized.quantized_vector_kernel,
            (cdiv(num_weight_rows, shape.block_out), num_pairs),
            *(x, *weight[:2], bias, norm and norm.weight, residual, chosen, out),
            *(norm.eps if norm else 0.0, out.shape[1], in_width, weight.group, weight.has_zeros),
            weight.is_dealt,
            *(num_rows, len(out) // len(x), gated, activation, shape.block_out, shape.block_in),
            num_warps=shape.num_warps,
            maxnreg=shape.max_registers,
        )
        return out

    def _matrix(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        weight: Tensor,
        weight_scales: Tensor | None,
        ending: Ending,
        out: Tensor,
    ) -> Tensor:
        bias, gated, activation, residual, _ = ending
        (num_rows, in_width), card = x.shape, self.launch.card
        shape = shapes.matrix_shape(
            card, num_rows, weight.shape[0], in_width, gated, x.itemsize, out.itemsize
        )
        halves = weight.view(1 + gated, -1, in_width)
        out_width, block_width = halves.shape[1], shape.block_out // (1 + gated)
        num_tiles = -(-num_rows // shape.block_rows) * -(-out_width // block_width)
        self.launch(
            products.matrix_product_kernel,
            (min(num_tiles, card.num_processors) if shape.persistent else num_tiles,),
            TensorDescriptor(x, x.shape, (in_width, 1), [shape.block_rows, shape.block_in]),
            TensorDescriptor.from_tensor(halves, [1 + gated, block_width, shape.block_in]),
            *(weight, x_scales, weight_scales, bias, residual, out, num_rows, out_width, in_width),
            *(gated, activation, shape.block_rows, shape.block_out, shape.block_in, shape.prefetch),
            *(
                shape.band,
                shape.persistent,
                self.invariant or x_scales is not None or not shape.persistent,
            ),
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
            enable_fp_fusion=not self.invariant,
        )
        return out

    def _tiled(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        weight: Tensor | PackedQuantized,
        ending: Ending,
        out: Tensor,
        lists: Lists | None = None,
    ) -> Tensor:
        """`x` and `out` have a dimension of heads if `weight` is a stack without `lists`."""
        card, (num_weight_rows, in_width) = self.launch.card, weight.shape[-2:]
        values, scales, group, has_zeros, is_dealt = (
            (weight.values, weight.scales, weight.group, weight.has_zeros, weight.is_dealt)
            if isinstance(weight, PackedQuantized)
            else (weight, None, 0, False, False)
        )
        num_experts, num_rows = lists.pairs.shape if lists else (0, len(x))
        rows = next_power_of_2(num_rows)
        if lists:  # room for twice an expert's usual pairs, so that few experts are read twice
            rows = int(2 * lists.usual_length)
        shape = shapes.tiled_shape(card, rows, group, x.itemsize, values.dtype != x.dtype)
        block_rows = shape.block_rows
        num_row_blocks = lists.max_blocks(block_rows) if lists else cdiv(num_rows, block_rows)
        num_out_blocks = cdiv(num_weight_rows, shape.block_out)
        split_width = cdiv(in_width, shape.block_in) * shape.block_in
        if len(weight.shape) == 2 and not self.invariant:
            num_tiles = cdiv(rows, shape.block_rows) * num_out_blocks
            split_width = shapes.split_width(card, num_tiles, in_width, shape)
        sums, now, num_splits = out, ending, cdiv(in_width, split_width)
        if num_splits > 1:
            sums, now = (
                out.new_empty(num_splits * num_rows, num_weight_rows, dtype=torch.float32),
                Ending(),
            )
        num_heads = x.shape[1] if x.ndim == 3 else 1
        self.launch(
            tiled.tiled_product_kernel,
            (num_row_blocks * num_out_blocks, num_heads, num_splits),
            *(
                x,
                x_scales,
                values,
                scales,
                now.bias,
                now.residual,
                *(lists or (None, None))[:2],
                sums,
            ),
            *(num_rows, *_strides(x), *_strides(sums), sums.shape[-1], in_width, group),
            *(has_zeros, is_dealt, num_experts, len(out) // len(x), now.gated, now.activation),
            *(next_power_of_2(num_experts), *shape[:3], split_width, shape.num_stages),
            num_warps=shape.num_warps,
            enable_fp_fusion=not self.invariant,
        )
        if num_splits > 1:
            self._finish(sums, ending, out)
        return out

    def _multiply_blocks(
        self, x: Tensor, weight: PackedBlocks, norm: Norm | None, ending: Ending
    ) -> Tensor:
        x = weight.in_order(x)
        if len(x) <= self.max_vector_rows:
            return self._blocks_vector(x, weight, norm, ending)
        widens = not (self.invariant or self._suits_strips(x, weight, ending))
        if widens and quantized_shapes.suits_widening(len(x), *weight.shape):
            return self.multiply(x, self.widen(weight), None, ending)
        return self._multiply_planar(x, weight, ending)

    def _blocks_vector(
        self,
        x: Tensor,
        weight: PackedBlocks,
        norm: Norm | None,
        ending: Ending,
        chosen: Tensor | None = None,
    ) -> Tensor:
        if not ending.gated or len(weight.sections) == 1:
            return multiply_vector(self.launch, x, weight, norm, ending, chosen)
        unrounded = Ending(ending.bias, dtype=torch.float32)
        sums = multiply_vector(self.launch, x, weight, norm, unrounded, chosen)
        return self._finish(sums, ending._replace(bias=None), ending.result(x, *sums.shape))

    def _suits_strips(self, x: Tensor, weight: Planar, ending: Ending) -> bool:
        """A gate and what it gates must be in one section."""
        return self._strips.takes(x) and (len(weight.sections) == 1 or not ending.gated)

    def _multiply_planar(self, x: Tensor, weight: Planar, ending: Ending) -> Tensor:
        out = ending.result(x, len(x), weight.shape[0])
        if self._suits_strips(x, weight, ending):
            for matrix, own_ending, columns in planar.by_section(weight.sections, ending, out):
                self._strips.multiply(x, of_planar(matrix), own_ending, columns)
            return out
        sizes = len(x), weight.shape[0], weight.shape[1], x.itemsize
        shape = quantized_shapes.fp4_dense_shape(self.launch.card, *sizes, not self.invariant)
        return self._planar(x, weight, ending, out, shape)

    def _planar(
        self,
        x: Tensor,
        weight: Planar,
        ending: Ending,
        out: Tensor,
        shape: quantized_shapes.Fp4Shape,
        lists: Lists | None = None,
    ) -> Tensor:
        sections, sums, now = weight.sections, out, ending
        # No one program then has all that an output needs.
        if shape.num_splits > 1 or (ending.gated and len(sections) > 1):
            sums = x.new_empty(shape.num_splits * len(out), weight.shape[-2], dtype=torch.float32)
            now = Ending(ending.bias)
        for section in planar.by_section(sections, now, sums):
            planar.multiply(self.launch, x, *section, shape, lists, self.invariant)
        return out if sums is out else self._finish(sums, ending._replace(bias=None), out)

    def _finish(self, sums: Tensor, ending: Ending, out: Tensor) -> Tensor:
        """`sums` is [splits x tokens, weight rows]."""
        bias, gated, activation, residual, _ = ending
        (num_tokens, width), block = out.shape, 1024
        self.launch(
            pointwise.activation_kernel,
            (num_tokens * -(-width // block),),
            *(
                sums,
                bias,
                residual,
                out,
                gated,
                activation,
                sums.shape[0] // num_tokens,
                width,
                block,
            ),
        )
        return out


def _strides(x: Tensor) -> tuple[int, int]:
    """Between tokens, and between any heads."""
    return x.stride(0), x.stride(1) if x.ndim == 3 else 0
