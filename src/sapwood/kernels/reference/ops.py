"""A layer's operations, rounded where transformers rounds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import LayerCache, Norm, Ops


class ReferenceOps:
    def pack(self, weight: Tensor, *, gated: bool = False) -> Tensor:
        return weight

    def embed(self, weight: Tensor, token_ids: Tensor) -> Tensor:
        return weight.index_select(0, token_ids)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        return norm.weight * scaled.to(x.dtype)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = F.linear(x if norm is None else self.norm(x, norm), weight, bias)
        if gated:
            gate, up = y.chunk(2, dim=-1)
            y = F.silu(gate) * up
        return y if residual is None else y + residual

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        _, num_kv, page_size, head_size = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_size))
        queries, keys, values = heads.split([heads.shape[1] - 2 * num_kv, num_kv, num_kv], dim=1)
        if query_norm is not None:
            queries = self.norm(queries, query_norm)
        if key_norm is not None:
            keys = self.norm(keys, key_norm)
        real = (slots >= 0).nonzero()[:, 0]
        pages, places = slots[real] // page_size, slots[real] % page_size
        cache.keys[pages, :, places] = _rotate(keys, rotation)[real]
        cache.values[pages, :, places] = values[real]
        return _rotate(queries, rotation)


class CompiledOps(ReferenceOps):
    """The same definitions through `torch.compile`. Another backend stores the KV."""

    def __init__(self, other: Ops) -> None:
        self.linear = torch.compile(super().linear, dynamic=True)  # type: ignore[method-assign]
        self.rope_and_store = other.rope_and_store  # type: ignore[method-assign]
        # A variant for each kind of layer, for one row and for many.
        torch._dynamo.config.recompile_limit = 64


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)
