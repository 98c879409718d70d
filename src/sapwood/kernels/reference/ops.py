"""A layer's operations, rounded where transformers rounds."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import Activation, Experts, LayerCache, Norm, Ops, Routing

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class ReferenceOps:
    def pack(self, weight: Tensor, *, gated: bool = False, exact: bool = False) -> Tensor:
        return weight

    def embed(self, weight: Tensor, token_ids: Tensor) -> Tensor:
        return weight.index_select(0, token_ids)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        wide = x.float()
        if norm.centered:
            wide = wide - wide.mean(-1, keepdim=True)
        scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        rounds_early = norm.weight.dtype == x.dtype and not norm.centered
        y = norm.weight * (scaled.to(x.dtype) if rounds_early else scaled)
        y = (y if norm.bias is None else y + norm.bias).to(x.dtype)
        return y if residual is None else y + residual

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = F.linear(x if norm is None else self.norm(x, norm), weight, bias)
        if gated:
            gate, up = y.chunk(2, dim=-1)
            y = _ACTIVATIONS[activation or "silu"](gate) * up
        elif activation is not None:
            y = _ACTIVATIONS[activation](y)
        return y if residual is None else y + residual

    def linear_by_head(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("thi,hoi->tho", x.unflatten(1, (len(weights), -1)), weights).flatten(1)

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        x = x if norm is None else self.norm(x, norm)
        chosen, weights = route(F.linear(x.float(), experts.router.float()), experts.routing)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero().T
            gate_up, down = experts.gate_up[expert], experts.down[expert]
            inner = self.linear(x[tokens], gate_up, gated=True, activation=experts.activation)
            total[tokens] += self.linear(inner, down) * weights[tokens, ranks, None]
        return total.to(x.dtype) if residual is None else total.to(x.dtype) + residual

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        _, num_kv, _, head_size = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_size))
        queries, keys, values = heads.split([heads.shape[1] - 2 * num_kv, num_kv, num_kv], dim=1)
        if query_norm is not None:
            queries = self.norm(queries, query_norm)
        if key_norm is not None:
            keys = self.norm(keys, key_norm)
        _store(cache, slots, _rotate(keys, rotation), values)
        return _rotate(queries, rotation)

    def absorb_and_store(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: Norm,
        key_weights: Tensor,
    ) -> Tensor:
        (num_heads, latent_size, plain_size), rotary_size = key_weights.shape, rotation.shape[1]
        latent, key = latents[:, None].split([latent_size, rotary_size], dim=-1)
        _store(cache, slots, _rotate(key, rotation), self.norm(latent, norm))
        plain, rotary = queries.unflatten(1, (num_heads, -1)).split([plain_size, rotary_size], -1)
        absorbed = torch.einsum("thn,hcn->thc", plain, key_weights)
        return torch.cat([absorbed, _rotate(rotary, rotation)], dim=-1)


class CompiledOps(ReferenceOps):
    """The same definitions through `torch.compile`. Another backend routes, and stores KV."""

    def __init__(self, other: Ops) -> None:
        self.linear = torch.compile(super().linear, dynamic=True)  # type: ignore[method-assign]
        self.experts = other.experts  # type: ignore[method-assign]
        self.rope_and_store = other.rope_and_store  # type: ignore[method-assign]
        self.absorb_and_store = other.absorb_and_store  # type: ignore[method-assign]
        # A variant for each kind of layer, for one row and for many.
        torch._dynamo.config.recompile_limit = 64


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """[tokens, experts] -> each token's experts and their weights, both [tokens, chosen]."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    merits = scores if routing.bias is None else scores + routing.bias
    if routing.num_chosen_groups < routing.num_groups:
        groups = merits.unflatten(1, (routing.num_groups, -1))
        worths = groups.topk(routing.num_group_scores).values.sum(-1)
        best = worths.topk(routing.num_chosen_groups).indices
        is_out = torch.ones_like(worths, dtype=torch.bool).scatter(1, best, False)
        merits = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    chosen = merits.topk(routing.num_chosen).indices
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scale


def _rotate(heads: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return heads.contiguous()
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], rotation.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(heads.dtype)


def _store(cache: LayerCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    real, page_size = (slots >= 0).nonzero()[:, 0], cache.keys.shape[2]
    pages, places = slots[real] // page_size, slots[real] % page_size
    cache.keys[pages, :, places] = keys[real]
    cache.values[pages, :, places] = values[real]
