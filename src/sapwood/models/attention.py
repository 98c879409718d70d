"""The mixers that keep each token's keys and values."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sapwood.kernels.interface import (
    PLAIN_QKV,
    FusedAttend,
    HeadNorms,
    Heads,
    LatentProjections,
    Norm,
    Projected,
)
from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.layer_spec import AttentionSpec
from sapwood.models.linear import Linear, Part
from sapwood.models.quantized.cache import CacheScales
from sapwood.models.weights import Weights

_LATENT_EPS = 1e-6  # of the norms inside latent attention, whatever the config's


class _Scaling:
    """Has the cache hold keys and values divided by their scales, with no help from the kernels.

    A query is multiplied by its keys' scale, which leaves the scores as they were, and the result
    by its values'. Rope commutes with that. A head's norm does not, so its weight is scaled.
    """

    def __init__(
        self, scales: CacheScales, config: ModelConfig, spec: AttentionSpec, weights: Weights
    ) -> None:
        heads, own = spec.rank_heads(config.num_ranks), weights.shard.cut(spec.heads.num_kv)
        by_head = torch.tensor(scales)[:, own.start : own.stop, None].repeat(1, 1, heads.size)
        for_keys, for_values = 1 / by_head
        for_queries, for_results = by_head.repeat_interleave(heads.num_query // heads.num_kv, 1)
        device, has_norms = weights.device, config.spec.head_norms
        assert not spec.keys_are_values or (has_norms and spec.value_norm)
        self.results = for_results.flatten().to(device)
        self._norms = [each.to(device) for each in (for_queries, for_keys, for_values)]
        if has_norms:
            for_queries, for_keys = torch.ones_like(for_queries), torch.ones_like(for_keys)
        if spec.value_norm:
            for_values = torch.ones_like(for_values)
        if spec.gated:
            for_queries = torch.cat([for_queries, torch.ones_like(for_queries)], dim=1)
        parts = [for_queries, for_keys, for_values][: 1 + spec.qkv_layout.num_kv_parts]
        self.qkv = torch.cat([part.flatten() for part in parts]).to(device)

    def norms(self, norms: HeadNorms) -> HeadNorms:
        """Anew in each step, since their weights may have been updated."""
        query, key, value = (
            norm and norm._replace(weight=norm.weight * factors)
            for norm, factors in zip(norms, self._norms, strict=True)
        )
        return query, key, value


class _JointNorms:
    """Norms a token's queries as one vector, and its keys as another.

    The ranks pool those whole, as a sum with zeros, which is exact. So the backend's norm gives
    each what it would give one rank alone, in any batch.
    """

    def __init__(self, config: ModelConfig, name: str, heads: Heads, weights: Weights) -> None:
        shard, size, counts = weights.shard, heads.size, heads[:2]
        self._ops = weights.ops
        self._collectives = shard.collectives
        self._widths = [count * size for count in counts]
        self._norms = [
            weights.norm(f"{name}.{of}_norm", width, config.norm_eps)
            for of, width in zip("qk", self._widths, strict=True)
        ]
        self._columns = [shard.cut(count, size) for count in counts]
        # Of the ranks that share a KV head, only the first adds it.
        self._adds = [shard.rank * count % shard.size == 0 for count in counts]

    def apply(self, qkv: Tensor) -> Tensor:
        """In place."""
        queries, keys = map(len, self._columns)
        parts = [qkv[:, :queries], qkv[:, queries : queries + keys]]
        for part, whole, norm, own in zip(
            parts, self._wholes(parts), self._norms, self._columns, strict=True
        ):
            part.copy_(self._ops.norm(whole, norm)[:, own.start : own.stop])
        return qkv

    def _wholes(self, parts: list[Tensor]) -> list[Tensor]:
        if self._collectives is None:
            return [part.contiguous() for part in parts]
        sizes = [len(parts[0]) * width for width in self._widths]
        both = parts[0].new_zeros(sum(sizes))
        wholes = [x.view(len(parts[0]), -1) for x in both.split(sizes)]
        for part, whole, own, adds in zip(parts, wholes, self._columns, self._adds, strict=True):
            if adds:
                whole[:, own.start : own.stop] = part
        self._collectives.sum(both)
        return wholes


class Attention:
    def __init__(
        self,
        config: ModelConfig,
        own: AttentionSpec,
        index: int,
        norm: Norm | None,
        weights: Weights,
    ) -> None:
        heads, spec, name = own.heads, config.spec, f"model.layers.{index}.self_attn"
        self.ops = weights.ops
        self.index = index
        self.norm: Norm | None = norm
        self.rope = config.ropes.index(own.rope) if own.rope else None
        self.scores = own.scale, spec.attention_cap
        self.layout = layout = own.qkv_layout

        def of_heads(projection: str, count: int, size: int) -> Part:
            shape = count * size, own.input_size or config.hidden_size
            return Part(f"{name}.{projection}.weight", shape, weights.shard.cut(count, size))

        parts = [of_heads("q_proj", heads.num_query, (1 + own.gated) * heads.size)]
        parts += [
            of_heads(f"{x}_proj", heads.num_kv, heads.size) for x in "kv"[: layout.num_kv_parts]
        ]
        self.qkv = weights.linear("projection", *parts, has_bias=spec.qkv_bias)
        self.head_norms = _head_norms(config, own, name, weights)
        self.sinks = None
        if own.sinks:
            sinks = Part(f"{name}.sinks", (heads.num_query,), weights.shard.cut(heads.num_query))
            self.sinks = weights.stack_parts([sinks], torch.float32)
        if spec.joint_norms:
            self.qkv.join = _JointNorms(config, name, heads, weights).apply
        scales = config.cache_scales.get(index if own.source is None else own.source)
        self.scaling = _Scaling(scales, config, own, weights) if scales else None
        width = heads.num_query * heads.size
        self.output = weights.output(
            f"{name}.o_proj.weight", config.hidden_size, width, spec.output_bias
        )

    def store(
        self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """The first half of `mix`. Returns the queries, and any gates."""
        if (queries := self._store_at_once(x, rotations, batch)) is not None:
            return queries, None
        qkv, rotation, slots, norms, layout = self._project(x, rotations, batch)
        cache = batch.paged[self.index].cache
        queries = self.ops.rope_and_store(qkv, rotation, cache, slots, *norms, layout)
        if not layout.has_gates:
            return queries, None
        _, num_heads, size = queries.shape
        return queries, qkv.unflatten(1, (-1, size))[:, 1 : 2 * num_heads : 2]

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        scaling, (cache, _, attend) = self.scaling, batch.paged[self.index]
        if isinstance(attend, FusedAttend):
            projected = self._project(x, rotations, batch)
            mixed = attend.store_and_attend(projected, cache, *self.scores, sinks=self.sinks)
        else:
            queries, gates = self.store(x, rotations, batch)
            mixed = attend(queries, cache, *self.scores, sinks=self.sinks, gates=gates)
        return mixed.mul_(scaling.results) if scaling else mixed

    def _store_at_once(
        self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch
    ) -> Tensor | None:
        """The queries, if nothing lies between the product and rope, and the backend gains."""
        qkv, rotation = self.qkv, None if self.rope is None else rotations[self.rope]
        is_adapted = batch.adapter_slots is not None and qkv.adapters is not None
        if rotation is None or is_adapted or qkv.join or self.scaling or self.layout != PLAIN_QKV:
            return None
        cache, slots, _ = batch.paged[self.index]
        return self.ops.project_and_store(
            x, qkv.matrix, qkv.bias, self.norm, rotation, cache, slots, self.head_norms
        )

    def _project(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Projected:
        scaling = self.scaling
        rotation = None if self.rope is None else rotations[self.rope]
        # First, since a kernel may read these before the one just ahead of it has ended.
        norms = scaling.norms(self.head_norms) if scaling else self.head_norms
        qkv = self.qkv.apply(x, batch.adapter_slots, self.norm)
        if scaling:
            qkv.mul_(scaling.qkv)
        return Projected(qkv, rotation, batch.paged[self.index].kv_slots, norms, self.layout)


class LatentAttention:
    """Attends to the latents themselves, so that nothing else need be cached.

    A head's key is K c and its value V c, for a latent c. So K moves onto the query, as
    (Kᵀ q) · c, and V onto the result, which is a weighted sum of latents.
    """

    def __init__(
        self, config: ModelConfig, own: AttentionSpec, index: int, norm: Norm, weights: Weights
    ) -> None:
        assert own.latent is not None
        hidden, num_heads = config.hidden_size, own.heads.num_query
        rank, query_rank, plain, rotary, value_size, interleaved = own.latent
        name, own_heads = f"model.layers.{index}.self_attn", weights.shard.cut(num_heads)
        self.ops = weights.ops
        self.index = index
        self.norm: Norm | None = norm
        # The latent is both key and value, so the cache holds all divided by the keys' scale.
        scales = config.cache_scales.get(index)
        self.cache_scale = scales.keys[0] if scales else 1.0
        self.scale = own.scale * self.cache_scale

        def rotated(heads: range, size: int) -> Sequence[int]:
            """Moves the pairs at each head's end apart. A product with a key stays the same."""
            if not interleaved:
                return range(heads.start * size, heads.stop * size)
            start = size - rotary
            order = [*range(start), *range(start, size, 2), *range(start + 1, size, 2)]
            return [head * size + row for head in heads for row in order]

        def by_head(rows: range, *, transposed: bool) -> Linear:
            size = plain + value_size
            held = [head * size + row for head in own_heads for row in rows]
            part = Part(f"{name}.kv_b_proj.weight", (num_heads * size, rank), held)
            return weights.linear("heads", part, num_stacked=len(own_heads), transposed=transposed)

        queries = Part(
            f"{name}.q_b_proj.weight" if query_rank else f"{name}.q_proj.weight",
            (num_heads * (plain + rotary), query_rank or hidden),
            rotated(own_heads, plain + rotary),
        )
        first = Part.whole(f"{name}.q_a_proj.weight", query_rank, hidden) if query_rank else queries
        rows = rotated(range(1), rank + rotary)
        latents = Part(f"{name}.kv_a_proj_with_mqa.weight", (rank + rotary, hidden), rows)
        self.split = len(first.rows)
        self.inputs = weights.linear("projection", first, latents)
        self.query_norm = self.query_up = None
        if query_rank:
            self.query_norm = weights.norm(f"{name}.q_a_layernorm", query_rank, _LATENT_EPS)
            self.query_up = weights.linear("projection", queries)
        self.latent_norm = weights.norm(f"{name}.kv_a_layernorm", rank, _LATENT_EPS)
        self.key_shape = rank, plain
        self.keys = by_head(range(plain), transposed=True)
        self.values = by_head(range(plain, plain + value_size), transposed=False)
        width, has_bias = num_heads * value_size, config.spec.output_bias
        self.output = weights.output(f"{name}.o_proj.weight", hidden, width, has_bias)

    def store(
        self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The first half of `mix`. Returns the queries, and their plain part as it was before."""
        (rotation,), (cache, slots, _) = rotations, batch.paged[self.index]
        assert rotation is not None
        adapters, latent_norm, (rank, plain) = batch.adapter_slots, self.latent_norm, self.key_shape
        if is_scaled := self.cache_scale != 1:
            latent_norm = latent_norm._replace(weight=latent_norm.weight.float() / self.cache_scale)
        both = self.inputs.apply(x, adapters, self.norm)
        queries, latents = both[:, : self.split], both[:, self.split :]
        if is_scaled:
            latents[:, rank:].div_(self.cache_scale)
        if (query_up := self.query_up) is not None:
            queries = query_up.apply(queries.contiguous(), adapters, self.query_norm)
        absorbed = self.ops.absorb_and_store(
            queries, latents, rotation, cache, slots, latent_norm, self.keys.matrix
        )
        unabsorbed = queries.unflatten(1, (absorbed.shape[1], -1))[..., :plain]
        self.keys.add_updates(unabsorbed, adapters, absorbed[..., :rank])
        return absorbed, unabsorbed

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        cache, _, attend = batch.paged[self.index]
        absorbed, unabsorbed = self.store(x, rotations, batch)
        to_latents = partial(self.ops.linear_by_head, weights=self.keys.matrix)
        projections = LatentProjections(
            unabsorbed,
            to_latents if batch.adapter_slots is None else None,
            partial(self._to_values, batch.adapter_slots),
        )
        return attend(absorbed, cache, self.scale, projections=projections)

    def _to_values(self, adapter_slots: Tensor | None, mixed: Tensor) -> Tensor:
        if self.cache_scale != 1:
            mixed.mul_(self.cache_scale)
        values = self.ops.linear_by_head(mixed, self.values.matrix)
        return self.values.add_updates(mixed, adapter_slots, values)


def _head_norms(config: ModelConfig, spec: AttentionSpec, name: str, weights: Weights) -> HeadNorms:
    num_query, num_kv, size, _ = spec.heads
    query = key = value = None
    if config.spec.head_norms:
        query = _head_norm(config, f"{name}.q_norm", num_query, size, weights)
    if config.spec.head_norms and spec.source is None:
        key = _head_norm(config, f"{name}.k_norm", num_kv, size, weights)
    if spec.value_norm and spec.source is None:
        value = Norm(torch.ones(size, dtype=weights.dtype, device=weights.device), config.norm_eps)
    return query, key, value


def _head_norm(config: ModelConfig, name: str, num_heads: int, size: int, weights: Weights) -> Norm:
    """Heads share an RMS norm. A layer norm is each head's own, and has no bias."""
    kind = config.spec.norm
    if kind != "layer":
        return weights.norm(name, size, config.norm_eps, kind)
    rows = {f"{name}.norms.{head}.weight": size for head in weights.shard.cut(num_heads)}
    return Norm(weights.stack(rows).view(-1, size), config.norm_eps, centered=True)
