"""A layer's operations. Activations are float32, whatever the weights and the KV are."""

import torch
from torch import Tensor

from sapwood.kernels.cpu import _native
from sapwood.kernels.cpu.arguments import (
    adapters_of,
    address,
    cache_of,
    norm_of,
    routing_of,
    strided,
    values_of,
)
from sapwood.kernels.cpu.matrices import Matrices, PackedMatrix
from sapwood.kernels.interface import (
    PLAIN_QKV,
    Activation,
    ExpertAdapters,
    Experts,
    Junction,
    LayerCache,
    LoraSlots,
    Norm,
    QkvLayout,
)
from sapwood.kernels.mixing import shared_output

_ACTIVATIONS = {each.name: each for each in _native.Activation}


class CpuOps(Matrices):
    def embed(self, weight: PackedMatrix, token_ids: Tensor) -> Tensor:
        count = len(token_ids)
        out = torch.empty(count, weight.inputs, dtype=torch.float32)
        ids = address(token_ids, (count,), torch.int32)
        self._kernels.embed(weight.matrix, ids, count, out.data_ptr())
        return out if weight.order is None else out.index_select(1, weight.order.argsort())

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        rows, width = shape = x.shape
        out = torch.empty_like(x) if residual is None else residual
        self._kernels.norm(
            address(x, shape),
            rows,
            width,
            norm_of(norm, width),
            address(out, shape),
            out is residual,
        )
        return out

    def post_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        rows, width = shape = x.shape
        self._kernels.post_norm(
            address(x, shape), rows, width, norm_of(norm, width), address(residual, shape)
        )
        return residual

    def add_branches(
        self, residual: Tensor, junction: Junction, first: Tensor, second: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        shape, width = residual.shape, residual.shape[1]
        norm, eps, branch_norms, scale, next_norms = junction
        if len(branch_norms) != (0 if second is None else 2):
            raise ValueError("add_branches: two branches need a norm each, and one needs none")
        normed = [torch.empty_like(residual) for _ in next_norms]
        self._kernels.add_branches(
            address(residual, shape),
            address(first, shape),
            0 if second is None else address(second, shape),
            len(residual),
            width,
            [values_of(each, width) for each in (norm, *branch_norms, *next_norms)],
            eps,
            0 if scale is None else address(scale, (1,)),
            [each.data_ptr() for each in normed],
        )
        return residual, *normed

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        return x.mul_(factors)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        self._kernels.soft_cap(address(x, x.shape), x.numel(), cap)
        return x

    def linear(
        self,
        x: Tensor,
        weight: PackedMatrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        update: Tensor | None = None,
    ) -> Tensor:
        """An `update` is added to the product as the bias is, but has a row for each token."""
        matrix, _, outputs, inputs, packed_gated, _, order, _ = weight
        if gated != packed_gated:
            raise ValueError(f"gated: this matrix was packed with gated={packed_gated}")
        if order is not None:
            x, norm = (x if norm is None else self.norm(x, norm)).index_select(1, order), None
        rows, width = x.shape[0], 2 * outputs if gated else outputs
        out = x.new_empty((rows, outputs)) if residual is None else residual
        self._kernels.linear(
            matrix,
            address(x, (rows, inputs)),
            rows,
            norm_of(norm, inputs),
            values_of(bias, width),
            0 if update is None else address(update, (rows, width)),
            _ACTIVATIONS[activation or ("silu" if gated else "none")],
            out.data_ptr() if residual is None else address(out, (rows, outputs)),
            residual is not None,
        )
        return out

    def lora(
        self,
        x: Tensor,
        weight: PackedMatrix,
        bias: Tensor | None,
        adapters: LoraSlots,
        adapter_slots: Tensor,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        update = self.low_rank(x if norm is None else self.norm(x, norm), adapters, adapter_slots)
        # The product norms `x` again, so that a token without an adapter gets `linear`'s very bits.
        return self.linear(
            x,
            weight,
            bias,
            norm=norm,
            gated=gated,
            activation=activation,
            residual=residual,
            update=update,
        )

    def low_rank(self, x: Tensor, adapters: LoraSlots, adapter_slots: Tensor) -> Tensor:
        rows, count = len(x), adapters.num_members
        outputs, inputs = adapters.up.shape[1], adapters.down.shape[3]
        out = x.new_empty((rows, count * outputs))
        self._kernels.low_rank_update(
            adapters_of(adapters, adapter_slots, rows, count, outputs, inputs),
            address(x, (rows, count * inputs)),
            rows,
            out.data_ptr(),
        )
        return out

    def linear_by_head(self, x: Tensor, weights: PackedMatrix) -> Tensor:
        out = x.new_empty((len(x), weights.num_stacked, weights.outputs))
        self._multiply_heads(x.unflatten(1, (weights.num_stacked, -1)), weights, out)
        return out.flatten(1)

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
        up, down, routing = experts.up, experts.down, experts.routing
        rows, width, count = len(x), down.outputs, down.num_stacked
        if up[2:6] != (down.inputs, width, experts.gated, count) or down.gated:
            raise ValueError("experts: up must be gated as stated, and the mirror of down")
        x = x if norm is None else self.norm(x, norm)
        read = x if router_x is None else router_x
        logits, num_pairs = self.linear(read, experts.router), rows * routing.num_chosen
        if adapters and adapters.router:
            logits += self.low_rank(read, adapters.router, adapters.slots)
        shapes = ((1 + up.gated) * down.inputs, width), (width, down.inputs)
        stacks, updates = [], None
        if adapters and adapters.stacks:
            for stack, shape in zip(adapters.stacks, shapes, strict=True):
                stacks.append(adapters_of(stack, adapters.slots, rows, count, *shape))
            updates = x.new_empty(num_pairs, max(shapes)[0])
        inner, results = (x.new_empty(num_pairs, n) for n in (down.inputs, width))
        shared = shared_output(self, x, experts, adapters) if experts.shared else None
        is_weighed = experts.shared is not None and experts.shared.is_weighed
        out = torch.zeros_like(x) if residual is None else residual
        self._kernels.experts(
            up.matrix,
            down.matrix,
            values_of(experts.up_bias, count, shapes[0][0]),
            values_of(experts.down_bias, count, width),
            routing_of(routing, count),
            _ACTIVATIONS[experts.activation],
            address(x, (rows, width)),
            address(logits, (rows, count + is_weighed)),
            rows,
            inner.data_ptr(),
            results.data_ptr(),
            0 if shared is None else address(shared, (rows, width)),
            is_weighed,
            stacks,
            0 if updates is None else updates.data_ptr(),
            address(out, (rows, width)),
        )
        return out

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
        (num_tokens, width), (_, num_kv, _, size) = qkv.shape, cache.keys.shape
        num_query = layout.num_query_heads(width // size, num_kv)
        rotary_size = 0 if rotation is None else min(size, rotation.shape[1])
        any_norm = query_norm or key_norm or value_norm
        by_head = any_norm is not None and any_norm.weight.ndim == 2
        kv_shape = (num_kv, size) if by_head else (size,)
        queries = qkv.new_empty((num_tokens, num_query, size))
        self._kernels.rope_and_store(
            cache_of(cache, num_query),
            address(qkv, (num_tokens, width)),
            0 if rotation is None else address(rotation, (num_tokens, rotary_size)),
            address(slots, (num_tokens,), torch.int32),
            num_tokens,
            rotary_size,
            norm_of(query_norm, num_query, size) if by_head else norm_of(query_norm, size),
            norm_of(key_norm, *kv_shape),
            norm_of(value_norm, *kv_shape),
            by_head,
            *layout,
            queries.data_ptr(),
        )
        return queries

    def project_and_store(self, *args: object, **options: object) -> Tensor | None:
        return None

    def absorb_and_store(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: Norm,
        key_weights: PackedMatrix,
    ) -> Tensor:
        _, _, latent_size, plain_size, _, num_heads, _, _ = key_weights
        num_tokens, rotary_size = len(queries), cache.keys.shape[-1]
        queries_at, queries_stride = strided(
            queries, num_tokens, num_heads * (plain_size + rotary_size)
        )
        latents_at, latents_stride = strided(latents, num_tokens, latent_size + rotary_size)
        out = queries.new_empty((num_tokens, num_heads, latent_size + rotary_size))
        plain = queries.unflatten(1, (num_heads, -1))[..., :plain_size]
        self._multiply_heads(plain, key_weights, out[..., :latent_size])
        self._kernels.store_latent(
            cache_of(cache, num_heads, latent_size),
            queries_at,
            latents_at,
            address(rotation, (num_tokens, rotary_size)),
            address(slots, (num_tokens,), torch.int32),
            queries_stride,
            latents_stride,
            num_tokens,
            plain_size,
            norm_of(norm, latent_size),
            out.data_ptr(),
        )
        return out

    def _multiply_heads(self, x: Tensor, weights: PackedMatrix, out: Tensor) -> None:
        """Both are [tokens, heads, size]."""
        matrix, _, outputs, inputs, _, count, _, _ = weights
        rows = len(x)
        self._kernels.linear_by_head(
            matrix, strided(x, rows, count, inputs), rows, strided(out, rows, count, outputs)
        )
