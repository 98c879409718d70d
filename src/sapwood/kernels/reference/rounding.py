"""What quantised weights, inputs and KV stand for."""

import torch
from torch import Tensor

from sapwood.kernels.interface import Quantized


def dequantize(weight: Tensor | Quantized, dtype: torch.dtype | None = None) -> Tensor:
    """The plain matrix or stack, by default in the model's dtype."""
    if not isinstance(weight, Quantized):
        return weight.to(dtype or weight.dtype)
    groups = torch.arange(weight.shape[-1], device=weight.values.device) // weight.group_width
    plain = weight.values.float()
    if weight.is_fp4:  # sizes step by a half up to 2, by 1 up to 4, and then by 2
        sizes = plain % 8
        sizes = torch.maximum(torch.maximum(sizes / 2, sizes - 2), 2 * sizes - 8)
        plain = sizes.where(plain < 8, -sizes)
    if weight.zeros is not None:
        plain -= weight.zeros[..., groups]
    plain *= weight.scales[..., groups]
    if weight.row_scales is not None:
        plain *= weight.row_scales
    if weight.order is not None:
        plain = torch.empty_like(plain).index_copy_(1, weight.order.long(), plain)
    return plain.to(dtype or weight.dtype)


def round_inputs(x: Tensor, weight: Quantized) -> Tensor:
    """Float32 inputs as a matrix that `rounds_inputs` sees them."""
    dtype, groups = weight.values.dtype, []
    # As a tensor, since a GPU would multiply by a plain number's reciprocal.
    limit = x.new_full((), 127 if dtype == torch.int8 else 448, dtype=torch.float32)
    for group in x.float().split(weight.group_width, dim=-1):
        scale = group.abs().amax(-1, keepdim=True).clamp(min=1e-12) / limit
        steps = group / scale
        groups.append(
            (steps.round() if dtype == torch.int8 else narrow(steps, dtype)).float() * scale
        )
    return torch.cat(groups, dim=-1)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Where a plain cast to fp8 would overflow, this gives the largest finite value."""
    if dtype.itemsize == 1:
        limit = torch.finfo(dtype).max
        x = x.clamp(-limit, limit)
    return x.to(dtype)
