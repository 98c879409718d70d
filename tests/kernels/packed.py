"""Cases of an encoder's attention, which every backend's tests share."""

import torch

from sapwood.kernels.interface import Heads, Norm
from sapwood.kernels.packed import PackedLayer
from sapwood.kernels.reference.packed import ReferencePacked

# The heads, a window, the size that is rotated, and whether it has norms, and biases.
CASES = {
    "plain": (Heads(2, 2, 32), None, 0, False, False),
    "biases": (Heads(3, 3, 26), None, 0, False, True),
    "window": (Heads(2, 2, 64), 9, 64, False, False),
    "normed": (Heads(3, 1, 256), 70, 256, True, False),
    "partly_turned": (Heads(4, 2, 12), None, 4, True, True),
}


def attention_case(name, counts, dtype, device):
    """`qkv`, the other arguments, and the result."""
    torch.manual_seed(0)
    heads, window, rotary, is_normed, is_biased = CASES[name]
    num_tokens, width = int(counts.sum()), (heads.num_query + 2 * heads.num_kv) * heads.size
    qkv = torch.randn(num_tokens, width, device=device).to(dtype)
    norms = [Norm(1 + torch.randn(heads.size, device=device) / 4, eps) for eps in (0.1, 0.01)]
    layer = PackedLayer(heads, heads.size**-0.5, window, *norms * is_normed)
    angles = 6 * torch.rand(num_tokens, rotary // 2, device=device)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if rotary else None
    biases = torch.randn(heads.num_query, 2 * counts.max() - 1, device=device)
    arguments = layer, rotation, biases if is_biased else None
    return qkv, arguments, ReferencePacked().prepare(counts, num_tokens)(qkv.float(), *arguments)
