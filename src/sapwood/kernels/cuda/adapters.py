"""Launches a product with adapters."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda import lora, shapes
from sapwood.kernels.cuda.linear import Ending, Products, Weight
from sapwood.kernels.interface import Adapters, Norm


def multiply_adapted(
    products: Products,
    x: Tensor,
    weight: Weight,
    norm: Norm | None,
    ending: Ending,
    adapters: Adapters,
    slots: Tensor,
) -> Tensor:
    """`norm` is an RMS norm, and is given only for a vector product's few rows."""
    _, num_parts, rank, _ = adapters.down.shape
    num_tokens, num_weight_rows = len(x), adapters.up.shape[1]
    low = _take_down(products, x, norm, adapters, slots)
    # Unrounded, a token without an adapter ends with the bits that `linear` would have given it.
    plain = Ending(ending.bias, dtype=torch.float32 if products.invariant else None)
    y = products.multiply(x, weight, norm, plain)
    out = ending.result(x, num_tokens, num_weight_rows)
    first, second, *_ = *adapters.part_rows, 0
    shape = shapes.up_shape(num_tokens, x.itemsize, products.invariant)
    products.launch(
        lora.up_kernel,
        (cdiv(num_tokens, shape.block_rows) * cdiv(out.shape[1], shape.block_out),),
        *(y, low, adapters.up, adapters.ranks, slots, ending.residual, out, num_tokens),
        *(out.shape[1], first, first + second, num_parts, rank, len(low)),
        *(ending.gated, ending.activation, *shape[:3]),
        num_warps=shape.num_warps,
        enable_fp_fusion=not products.invariant,
    )
    return out


def _take_down(
    products: Products, x: Tensor, norm: Norm | None, adapters: Adapters, slots: Tensor
) -> Tensor:
    num_tokens, (num_slots, num_parts, rank, in_width) = len(x), adapters.down.shape
    if num_tokens <= products.max_vector_rows:
        low = x.new_empty(1, num_tokens, num_parts, rank, dtype=torch.float32)
        block_in = next_power_of_2(in_width)
        products.launch(
            lora.vector_down_kernel,
            (num_parts * rank, num_tokens),
            *(x, norm and norm.weight, adapters.down, slots, low, norm.eps if norm else 0.0),
            *(in_width, block_in),
            num_warps=min(16, max(1, block_in // 1024)),
        )
        return low
    shape = shapes.down_shape(
        products.launch.card, num_tokens, in_width, x.itemsize, products.invariant
    )
    num_splits = cdiv(in_width, shape.split_width)
    low = x.new_empty(num_splits, num_tokens, num_parts, rank, dtype=torch.float32)
    num_blocks = cdiv(num_tokens, shape.block_rows) * cdiv(rank, lora.BLOCK_RANK.value)
    products.launch(
        lora.down_kernel,
        (num_blocks * num_splits * num_parts, num_slots),
        *(x, adapters.down, adapters.ranks, slots, low, num_tokens, in_width, num_parts, rank),
        *(num_splits, *shape[:3]),
        num_stages=shape.num_stages,
    )
    return low
