"""Products with GGUF's blocks and with 4-bit floats, which are both held as planes."""

import torch
from torch import Tensor

from sapwood.kernels.cuda.coded.backend import multiply_vector
from sapwood.kernels.cuda.coded.packing import PackedBlocks
from sapwood.kernels.cuda.fp4_packing import PackedFp4
from sapwood.kernels.cuda.linear.plain import PlainProducts
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.planar import backend as planar
from sapwood.kernels.cuda.pointwise import finish_product
from sapwood.kernels.cuda.shapes import quantized as shapes
from sapwood.kernels.cuda.strips.backend import Strips
from sapwood.kernels.cuda.strips.matrix import of_planar
from sapwood.kernels.interface import Norm

Planar = PackedFp4 | PackedBlocks


class PlanarProducts:
    def __init__(self, plain: PlainProducts, strips: Strips) -> None:
        self._plain = plain
        self._strips = strips
        self._launch = plain.launch
        self._invariant = plain.invariant

    def multiply(self, x: Tensor, weight: Planar, ending: Ending) -> Tensor:
        """On the matrix units."""
        out = ending.result(x, len(x), weight.shape[0])
        if self._suits_strips(x, weight, ending):
            for matrix, own_ending, columns in planar.by_section(weight.sections, ending, out):
                self._strips.multiply(x, of_planar(matrix), own_ending, columns)
            return out
        sizes = len(x), weight.shape[0], weight.shape[1], x.itemsize
        shape = shapes.fp4_dense_shape(self._launch.card, *sizes, not self._invariant)
        return self._in_tiles(x, weight, ending, out, shape)

    def multiply_blocks(
        self, x: Tensor, weight: PackedBlocks, norm: Norm | None, ending: Ending
    ) -> Tensor:
        x = weight.in_order(x)
        if len(x) <= self._plain.max_vector_rows:
            return self.vector(x, weight, norm, ending)
        widens = not (self._invariant or self._suits_strips(x, weight, ending))
        if widens and shapes.suits_widening(len(x), *weight.shape):
            wide = planar.widen_rows(self._launch, weight.sections, None, weight.dtype)
            return self._plain.multiply_many(x, wide, ending)
        return self.multiply(x, weight, ending)

    def fuses_norm(self, num_rows: int, weight: Planar) -> bool:
        is_in_order = isinstance(weight, PackedBlocks) and weight.order is None
        return is_in_order and num_rows <= self._plain.max_vector_rows

    def vector(
        self,
        x: Tensor,
        weight: PackedBlocks,
        norm: Norm | None,
        ending: Ending,
        chosen: Tensor | None = None,
    ) -> Tensor:
        if not ending.gated or len(weight.sections) == 1:
            return multiply_vector(self._launch, x, weight, norm, ending, chosen)
        unrounded = Ending(ending.bias, dtype=torch.float32)
        sums = multiply_vector(self._launch, x, weight, norm, unrounded, chosen)
        out = ending.result(x, *sums.shape)
        return finish_product(self._launch, sums, ending._replace(bias=None), out)

    def by_list(self, x: Tensor, stack: Planar, ending: Ending, lists: Lists) -> Tensor:
        out = ending.result(x, lists.num_pairs, stack.shape[1])
        shape = shapes.fp4_listed_shape(self._launch.card, lists.usual_length, x.itemsize)
        x = stack.in_order(x) if isinstance(stack, PackedBlocks) else x
        return self._in_tiles(x, stack, ending, out, shape, lists)

    def _suits_strips(self, x: Tensor, weight: Planar, ending: Ending) -> bool:
        """A gate and what it gates must be in one section."""
        return self._strips.takes(x) and (len(weight.sections) == 1 or not ending.gated)

    def _in_tiles(
        self,
        x: Tensor,
        weight: Planar,
        ending: Ending,
        out: Tensor,
        shape: shapes.Fp4Shape,
        lists: Lists | None = None,
    ) -> Tensor:
        sections, sums, now = weight.sections, out, ending
        # No one program then has all that an output needs.
        if shape.num_splits > 1 or (ending.gated and len(sections) > 1):
            sums = x.new_empty(shape.num_splits * len(out), weight.shape[-2], dtype=torch.float32)
            now = Ending(ending.bias)
        for section in planar.by_section(sections, now, sums):
            planar.multiply(self._launch, x, *section, shape, lists, self._invariant)
        if sums is out:
            return out
        return finish_product(self._launch, sums, ending._replace(bias=None), out)
