"""How both fast backends hold the scales of 4-bit floats: a byte each, for MXFP4 and NVFP4 alike.

A byte has 5 bits of exponent e and 3 of mantissa m, and stands for (1 + m / 8) x 2^(e - 31) times
its row's *factor*. So a scale is exact unless it is under 2^-31 of the largest in its row.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import Quantized

GROUP_SIZES = 16, 32


def pack_scales(weight: Quantized, num_words: int) -> tuple[Tensor, Tensor]:
    """Each row's bytes, in so many int32 words, and its float32 factor."""
    assert weight.row_scales is not None
    if weight.group_size not in GROUP_SIZES:
        raise ValueError(f"group_size: 4-bit floats have 16 or 32, not {weight.group_size}")
    bits = weight.scales.to(torch.bfloat16).view(torch.int16) >> 4
    top = (bits.amax(-1, keepdim=True) >> 3).clamp_(min=31)
    held = (bits - (top - 31 << 3)).clamp_(min=0).to(torch.uint8)
    words = F.pad(held, (0, 4 * num_words - held.shape[-1])).contiguous().view(torch.int32)
    return words, weight.row_scales * (top.int() << 23).view(torch.float32)


def unpack_scales(words: Tensor, num_groups: int) -> Tensor:
    # `contiguous` would leave any stride on a last dimension of 1, which `view` refuses.
    held = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)[..., :num_groups]
    return ((held.to(torch.int16) << 4) + (127 - 31 << 7)).view(torch.bfloat16)
