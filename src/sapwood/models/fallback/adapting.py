"""Adds adapters' updates to the products that transformers' own code makes."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.models.families.foreign.sites import ProductsOf, Site
from sapwood.models.linear import Linear


@dataclass
class ForwardContext:
    """What the model's own code cannot pass down to its layers."""

    dtype: torch.dtype  # of the backend's activations
    adapter_slots: Tensor | None = None


def adapt(module: Any, site: Site, linears: list[Linear], call: ForwardContext) -> None:
    """`linears` are the site's. They hold only slots, and the module keeps its own matrices."""
    kind = {"table": _AdaptedEmbedding, "router": _AdaptedRouter, "experts": _AdaptedExperts}.get(
        site.role, _AdaptedLayer
    )
    module.forward = kind(module, linears, call)


class _AdaptedLayer:
    """Stands in for a module's `forward`, which alone runs unless it has adapters in this step."""

    def __init__(self, module: Any, linears: list[Linear], call: ForwardContext) -> None:
        self._module, self._plain = module, module.forward
        self._linears, self._call = linears, call

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self._call.adapter_slots is None or self._linears[0].adapters is None:
            return self._plain(*args, **options)
        return self._adapted(*args, **options)

    def _adapted(self, x: Tensor, *args: Any, **options: Any) -> Any:
        return self._add_updates(x, self._plain(x, *args, **options))

    def _add_updates(self, x: Tensor, y: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._call.dtype)
        return self._linears[0].add_updates(rows, self._call.adapter_slots, y)


class _AdaptedEmbedding(_AdaptedLayer):
    def _adapted(self, x: Tensor, *args: Any, **options: Any) -> Any:
        downs = self._linears[0].entry_downs
        assert downs is not None
        scale = getattr(self._module, "embed_scale", 1)  # which PEFT gives the update too
        low = downs[self._call.adapter_slots, x.flatten()].to(self._call.dtype) * scale
        return self._add_updates(low, self._plain(x, *args, **options))


class _AdaptedRouter(_AdaptedLayer):
    def _adapted(self, x: Tensor, *args: Any, **options: Any) -> Any:
        with ProductsOf(self._module, self._add_updates):
            return self._plain(x, *args, **options)


class _AdaptedExperts(_AdaptedLayer):
    """None of transformers' ways to run experts tells which token a row is, so this is ours."""

    def _adapted(self, x: Tensor, *args: Any, **options: Any) -> Any:
        return self._mix(x, *args, **options)

    def _mix(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, slots, (up, down) = self._module, self._call.adapter_slots, self._linears
        assert slots is not None and up.num_stacked
        # A row for each pair of a token and an expert. Each expert of each slot counts as a slot
        # of its own, and the base model's are negative.
        members, order = (slots[:, None] * up.num_stacked + top_k_index).flatten().int().sort()
        experts = top_k_index.flatten()[order]
        hit, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))

        def multiply(rows: Tensor, name: str, linear: Linear) -> Tensor:
            stack = getattr(module, name).mT if module.is_transposed else getattr(module, name)
            assert linear.adapters is not None
            ranks = linear.adapters.ranks.repeat_interleave(len(stack))
            runs = zip(hit, rows.to(stack.dtype).split(counts), strict=True)
            y = torch.cat([F.linear(run, stack[expert]) for expert, run in runs])
            adapters = linear.adapters._replace(ranks=ranks)
            return y.add_(linear.ops.low_rank(rows.to(self._call.dtype), adapters, members))

        rows = x[order // top_k_index.shape[1]]
        if module.has_gate:
            inner = module._apply_gate(multiply(rows, "gate_up_proj", up))
        else:
            inner = module.act_fn(multiply(rows, "up_proj", up))
        pairs = multiply(inner.contiguous(), "down_proj", down)
        if getattr(module, "has_post_expert_norm", False):  # which transformers 5.17 lacks
            pairs = module._apply_post_expert_norm(pairs, experts)
        by_token: Tensor = pairs[order.argsort()].unflatten(0, top_k_index.shape)
        return (by_token.float() * top_k_weights[..., None]).sum(1).to(x.dtype)
