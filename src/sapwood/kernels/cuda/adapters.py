"""Launches the adapters of a product."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda import lora
from sapwood.kernels.cuda.linear import Products, Weight
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.shapes import adapters as shapes
from sapwood.kernels.interface import LoraSlots, Norm


class Rows(NamedTuple):
    """A product's rows: one for each token and member of the stack, or for each listed pair."""

    adapters: LoraSlots
    slots: Tensor  # by token
    lists: Lists | None = None

    @property
    def total(self) -> int:
        return self.lists.num_pairs if self.lists else len(self.slots) * self.adapters.num_members

    @property
    def usual(self) -> int:
        """Of one member."""
        return max(1, int(self.lists.usual_length)) if self.lists else len(self.slots)

    def num_blocks(self, block_rows: int) -> int:
        if self.lists:
            return self.lists.max_blocks(block_rows)
        return -(-len(self.slots) // block_rows) * self.adapters.num_members

    def arguments(self) -> tuple[object, ...]:
        """From `ranks_ptr` to `ROWS_PER_TOKEN`, in both kernels."""
        counts, pairs, _ = self.lists or (None, None, 0)
        num_tokens, num_members = len(self.slots), self.adapters.num_members
        sizes = num_tokens, num_members, next_power_of_2(num_members), self.total // num_tokens
        return self.adapters.ranks, self.slots, counts, pairs, *sizes


def multiply_adapted(
    products: Products, x: Tensor, weight: Weight, norm: Norm | None, ending: Ending, rows: Rows
) -> Tensor:
    """`norm` is an RMS norm, and is given only for a vector product's few rows."""
    low = _take_down(products, x, norm, rows)
    y = products.multiply(x, weight, norm, before_update(products, ending))
    return _take_up(products, x, low, y, ending, rows)


def before_update(products: Products, ending: Ending) -> Ending:
    """Unrounded, a token without an adapter ends with the bits that `linear` would give it."""
    return Ending(ending.bias, dtype=torch.float32 if products.invariant else ending.dtype)


def add_update(
    products: Products, x: Tensor, y: Tensor | None, ending: Ending, rows: Rows
) -> Tensor:
    """To `y`, the plain product of `x`, or to nothing. `ending` follows, but for its bias."""
    return _take_up(products, x, _take_down(products, x, None, rows), y, ending, rows)


def _take_down(products: Products, x: Tensor, norm: Norm | None, rows: Rows) -> Tensor:
    adapters = rows.adapters
    _, num_parts, rank, in_width = adapters.down.shape
    if rows.total <= products.max_vector_rows and adapters.num_members == 1:
        low = x.new_empty(1, rows.total, num_parts, rank, dtype=torch.float32)
        block_in = next_power_of_2(in_width)
        products.launch(
            lora.vector_down_kernel,
            (num_parts * rank, rows.total),
            *(x, norm and norm.weight, adapters.down, rows.slots, low, norm.eps if norm else 0.0),
            *(in_width, block_in),
            num_warps=min(16, max(1, block_in // 1024)),
        )
        return low
    card, invariant = products.launch.card, products.invariant
    shape = shapes.down_shape(card, rows.usual, in_width, x.itemsize, invariant)
    num_splits = cdiv(in_width, shape.split_width)
    low = x.new_empty(num_splits, rows.total, num_parts, rank, dtype=torch.float32)
    num_blocks = rows.num_blocks(shape.block_rows) * cdiv(rank, lora.BLOCK_RANK.value)
    products.launch(
        lora.down_kernel,
        (num_blocks * num_splits * num_parts, len(adapters.ranks)),
        *(x, adapters.down, low, *rows.arguments(), rows.total // len(x)),
        *(in_width, num_parts, rank, num_splits, *shape[:3]),
        num_stages=shape.num_stages,
    )
    return low


def _take_up(
    products: Products, x: Tensor, low: Tensor, y: Tensor | None, ending: Ending, rows: Rows
) -> Tensor:
    adapters, (num_splits, _, num_parts, rank) = rows.adapters, low.shape
    out = ending.result(x, rows.total, adapters.up.shape[1])
    part_starts = 0, *accumulate(adapters.part_rows[:-1])
    shape = shapes.up_shape(rows.usual, x.itemsize, products.invariant)
    products.launch(
        lora.up_kernel,
        (rows.num_blocks(shape.block_rows) * cdiv(out.shape[1], shape.block_out),),
        *(y, low, adapters.up, ending.residual, out, *rows.arguments()),
        *(out.shape[1], part_starts, num_parts, rank, num_splits),
        *(ending.gated, ending.activation, *shape[:3]),
        num_warps=shape.num_warps,
        enable_fp_fusion=not products.invariant,
    )
    return out
