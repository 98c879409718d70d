"""A layer's operations, rounded where transformers rounds."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.blocks import Blocks
from sapwood.kernels.interface import (
    PLAIN_QKV,
    Activation,
    ExpertAdapters,
    Experts,
    HeadNorms,
    Junction,
    LayerCache,
    LoraSlots,
    Norm,
    Ops,
    QkvLayout,
    Quantized,
    Routing,
    by_rows,
)
from sapwood.kernels.mixing import shared_output
from sapwood.kernels.reference.rounding import dequantize, narrow, round_inputs
from sapwood.protocol.errors import StartupError

Weight = Tensor | Quantized

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
    "clamped_silu": lambda x: x * torch.sigmoid(1.702 * x),
}


class ReferenceOps:
    def pack(self, weight: Weight | Blocks, *, gated: bool = False, exact: bool = False) -> Weight:
        return weight.decode() if isinstance(weight, Blocks) else weight

    def overwrite(self, matrix: Weight, weight: Weight | Blocks) -> None:
        copy_tensors(matrix, weight.decode() if isinstance(weight, Blocks) else weight)

    def unpack(self, matrix: Weight) -> Weight:
        return matrix

    def embed(self, weight: Weight, token_ids: Tensor) -> Tensor:
        if not isinstance(weight, Quantized):
            return weight.index_select(0, token_ids)
        return dequantize(by_rows(lambda x: x[token_ids], weight))

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        wide = x.float()
        if norm.centered:
            wide = wide - wide.mean(-1, keepdim=True)
        scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        rounds_early = norm.weight.dtype == x.dtype and not norm.centered
        y = norm.weight * (scaled.to(x.dtype) if rounds_early else scaled)
        y = (y if norm.bias is None else y + norm.bias).to(x.dtype)
        return y if residual is None else y + residual

    def post_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        return self.norm(x + residual, norm)

    def add_branches(
        self, residual: Tensor, junction: Junction, first: Tensor, second: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        def normed(x: Tensor, weight: Tensor) -> Tensor:
            return self.norm(x, Norm(weight, junction.eps))

        if second is not None:
            first_norm, second_norm = junction.branch_norms
            first = normed(first, first_norm) + normed(second, second_norm)
        x = residual + normed(first, junction.norm)
        if junction.scale is not None:
            x = (x * junction.scale).to(x.dtype)
        return x, *(normed(x, weight) for weight in junction.next_norms)

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        return x.mul_(factors)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = _multiply(x if norm is None else self.norm(x, norm), weight, bias)
        return finish(y, gated, activation, residual)

    def lora(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        adapters: LoraSlots,
        adapter_slots: Tensor,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = x if norm is None else self.norm(x, norm)
        y = _multiply(x, weight, bias) + low_rank_update(x, adapters, adapter_slots)
        return finish(y, gated, activation, residual)

    def low_rank(self, x: Tensor, adapters: LoraSlots, adapter_slots: Tensor) -> Tensor:
        members = enumerate(x.chunk(adapters.num_members, dim=1))
        return torch.cat(
            [low_rank_update(own, adapters, adapter_slots, i) for i, own in members], 1
        )

    def linear_by_head(self, x: Tensor, weights: Weight) -> Tensor:
        weights = dequantize(weights)
        return torch.einsum("thi,hoi->tho", x.unflatten(1, (len(weights), -1)), weights).flatten(1)

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        slots: Tensor | None = None,
        adapters: ExpertAdapters | None = None,
        router_x: Tensor | None = None,
    ) -> Tensor:
        x = x if norm is None else self.norm(x, norm)
        read = (x if router_x is None else router_x).float()
        logits = F.linear(read, experts.router.float())
        if adapters and adapters.router:
            logits += low_rank_update(read, adapters.router, adapters.slots)
        chosen, weights = route(logits[:, : experts.down.shape[0]], experts.routing)

        def multiply(x: Tensor, index: int, expert: int, tokens: Tensor) -> Tensor:
            """By that expert's `up` or `down`."""
            stack, bias = ((experts.up, experts.up_bias), (experts.down, experts.down_bias))[index]
            weight = stack.member(expert) if isinstance(stack, Quantized) else stack[expert]
            y = _multiply(x, weight, None if bias is None else bias[expert].to(x.dtype))
            if adapters and adapters.stacks:
                y += low_rank_update(x, adapters.stacks[index], adapters.slots[tokens], expert)
            return y

        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero().T
            inner = multiply(x[tokens], 0, expert, tokens)
            inner = finish(inner, experts.gated, experts.activation, None)
            total[tokens] += multiply(inner, 1, expert, tokens) * weights[tokens, ranks, None]
        if experts.shared:
            shared = shared_output(self, x, experts, adapters)
            total += shared * logits[:, -1:].sigmoid() if experts.shared.is_weighed else shared
        return total.to(x.dtype) if residual is None else total.to(x.dtype) + residual

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
        layout: QkvLayout = PLAIN_QKV,
    ) -> Tensor:
        _, num_kv, _, head_size = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_size))
        end = heads.shape[1] - layout.num_kv_parts * num_kv
        queries = heads[:, : end : 1 + layout.has_gates]
        if query_norm is not None:
            queries = self.norm(queries, query_norm)
        if layout.has_keys:
            keys, values = heads[:, end : end + num_kv], heads[:, -num_kv:]
            if key_norm is not None:
                keys = self.norm(keys, key_norm)
            if value_norm is not None:
                values = self.norm(values, value_norm)
            _store(cache, slots, rotate(keys, rotation), values)
        return rotate(queries, rotation)

    def project_and_store(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        norm: Norm | None,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        head_norms: HeadNorms,
    ) -> Tensor | None:
        qkv = self.linear(x, weight, bias, norm=norm)
        return self.rope_and_store(qkv, rotation, cache, slots, *head_norms)

    def absorb_and_store(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: Norm,
        key_weights: Weight,
    ) -> Tensor:
        key_weights = dequantize(key_weights)
        (num_heads, latent_size, plain_size), rotary_size = key_weights.shape, rotation.shape[1]
        latent, key = latents[:, None].split([latent_size, rotary_size], dim=-1)
        _store(cache, slots, rotate(key, rotation), self.norm(latent, norm))
        plain, rotary = queries.unflatten(1, (num_heads, -1)).split([plain_size, rotary_size], -1)
        absorbed = torch.einsum("thn,hcn->thc", plain, key_weights)
        return torch.cat([absorbed, rotate(rotary, rotation)], dim=-1)


class CompiledOps(ReferenceOps):
    """The same definitions through `torch.compile`. Another backend does what needs indices."""

    def __init__(self, other: Ops) -> None:
        self.linear = torch.compile(super().linear, dynamic=True)  # type: ignore[method-assign]
        self.add_branches = other.add_branches  # type: ignore[method-assign]
        self.lora = other.lora  # type: ignore[method-assign]
        self.low_rank = other.low_rank  # type: ignore[method-assign]
        self.experts = other.experts  # type: ignore[method-assign]
        self.rope_and_store = other.rope_and_store  # type: ignore[method-assign]
        self.absorb_and_store = other.absorb_and_store  # type: ignore[method-assign]
        # A variant for each kind of layer, for one row and for many.
        torch._dynamo.config.recompile_limit = 64

    def pack(self, weight: Weight | Blocks, *, gated: bool = False, exact: bool = False) -> Weight:
        if isinstance(weight, Quantized):
            raise StartupError("--enable-torch-compile takes no quantised weights: leave it out")
        return super().pack(weight)


def copy_tensors(target: Tensor | tuple[object, ...], source: Tensor | tuple[object, ...]) -> None:
    """Between two tensors, or two matrices made of several. It writes nothing unless all fit."""
    targets, sources = (x if isinstance(x, tuple) else (x,) for x in (target, source))
    old, new = (
        [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in fields]
        for fields in (targets, sources)
    )
    if old != new:
        raise ValueError(f"a matrix of {old} cannot be overwritten with one of {new}")
    for into, values in zip(targets, sources, strict=True):
        if isinstance(into, Tensor) and isinstance(values, Tensor):
            into.copy_(values)


def low_rank_update(
    x: Tensor, adapters: LoraSlots, adapter_slots: Tensor, member: int = 0
) -> Tensor:
    """What each token's adapter adds to its product: [tokens, the matrix's rows]."""
    update = x.new_zeros(len(x), adapters.up.shape[1])
    for slot in adapter_slots[adapter_slots >= 0].unique().tolist():
        tokens = (adapter_slots == slot).nonzero()[:, 0]
        index = slot * adapters.num_members + member
        downs, ups = adapters.down[index].to(x.dtype), adapters.up[index].to(x.dtype)
        parts = zip(downs, ups.split(list(adapters.part_rows)), strict=True)
        own = x[tokens]
        update[tokens] = torch.cat([F.linear(F.linear(own, down), up) for down, up in parts], 1)
    return update


def finish(
    y: Tensor, gated: bool, activation: Activation | None, residual: Tensor | None
) -> Tensor:
    """What follows a product in `linear`."""
    if gated:
        gate, up = y.chunk(2, dim=-1)
        if activation == "clamped_silu":
            gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        y = _ACTIVATIONS[activation or "silu"](gate) * up
    elif activation is not None:
        y = _ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def _multiply(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Quantized) and weight.rounds_inputs:
        y = F.linear(round_inputs(x, weight), dequantize(weight, torch.float32))
        return (y if bias is None else y + bias).to(x.dtype)
    return F.linear(x, dequantize(weight, x.dtype), bias)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """[tokens, experts] -> each token's experts and their weights, both [tokens, chosen]."""
    logits = logits * routing.logit_scale
    if routing.logit_bias is not None:
        logits += routing.logit_bias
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
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[chosen]
    return chosen, weights * routing.scale


def rotate(heads: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return heads.contiguous()
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], rotation.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(heads.dtype)


def _store(cache: LayerCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    real, page_size = (slots >= 0).nonzero()[:, 0], cache.keys.shape[2]
    pages, places = slots[real] // page_size, slots[real] % page_size
    cache.keys[pages, :, places] = narrow(keys[real], cache.keys.dtype)
    cache.values[pages, :, places] = narrow(values[real], cache.values.dtype)
