"""Says which products by expert are faster in these kernels, and launches them."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.fp4_packing import PackedFp4
from sapwood.kernels.cuda.grouped import fp4, plain
from sapwood.kernels.cuda.grouped.ring import Tiling
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.linear import Products, Weight
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.planar.matrix import BLOCK

_SWIZZLED_HALVES = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)


class GroupedShape(NamedTuple):
    block_rows: int
    num_stages: int


def grouped_shape(
    launch: Launcher, dtype: torch.dtype, stack: Weight, ending: Ending, lists: Lists
) -> GroupedShape | None:
    """None leaves it to Triton's own kernels. Each shape fills shared memory with its stages."""
    usual_pairs, in_width = lists.usual_length, stack.shape[2]
    if not launch.has_wgmma:
        return None
    if torch.float32 in (dtype, ending.dtype) or in_width % 64 or stack.shape[1] % 32:
        return None
    if isinstance(stack, PackedFp4) and usual_pairs >= 2:
        return GroupedShape(64, 6) if usual_pairs <= 64 else GroupedShape(128, 4)
    if not isinstance(stack, Tensor):
        return None
    if usual_pairs > 256 and ending.bias is None:  # their sums leave no registers for a bias
        return GroupedShape(192, 5)
    if usual_pairs > 16:
        return GroupedShape(128, 6)
    # Short lists only stream the weights. Triton is as fast at that, unless its programs are brief.
    return GroupedShape(64, 8) if usual_pairs >= 1 and in_width <= 1024 else None


def num_tallies(num_experts: int) -> int:
    """For `fp4`: the tiles taken by `up` and `down`, then what `up` has stored of each expert."""
    return 2 + num_experts


def multiply_grouped(
    products: Products,
    x: Tensor,
    stack: Weight,
    ending: Ending,
    lists: Lists,
    shape: GroupedShape,
    tallies: Tensor,
    is_down: bool,
    partner: Weight | None = None,
) -> Tensor:
    """A row for each pair. `x` has one for each pair too, or for each token.

    `tallies` are zeros before `up`. `partner` is the other stack, if that is multiplied here too,
    and nothing comes between the two.
    """
    (num_experts, num_weight_rows, in_width), halves = stack.shape, 1 + ending.gated
    out = ending.result(x, lists.num_pairs, num_weight_rows)
    ends = ending.bias, *lists[:2], out, lists.pairs.shape[1]
    arguments: tuple[object, ...]
    if isinstance(stack, PackedFp4):
        block_out, block_in = fp4.STRIP.value * fp4.NUM_CONSUMERS.value, BLOCK
        num_stored, awaited = None, 0
        if isinstance(partner, PackedFp4):
            num_stored, awaited = tallies[2:], is_down * cdiv(partner.shape[1], block_out)
        arguments = (
            x,
            *stack[:3],
            *ends,
            tallies[int(is_down) :],
            num_stored,
            awaited,
            stack.group_size,
        )
        kernel = fp4.grouped_fp4_kernel
    else:
        assert isinstance(stack, Tensor)
        block_out, block_in = plain.BLOCK_OUT.value, plain.BLOCK_IN.value
        by_half = stack.view(num_experts * halves, -1, in_width)
        block = [halves, block_out // halves, block_in]
        blocks = TensorDescriptor.from_tensor(by_half, block, _SWIZZLED_HALVES)
        kernel, arguments = plain.grouped_product_kernel, (x, blocks, *ends)
    tiling = Tiling(
        *(num_experts, len(out) // len(x), out.shape[1], in_width, halves, ending.activation),
        *(*shape, cdiv(num_weight_rows, block_out), cdiv(in_width, block_in)),
    )
    grid = (products.launch.card.num_processors,)
    products.launch(kernel, grid, *arguments, tiling, enable_fp_fusion=not products.invariant)
    return out
