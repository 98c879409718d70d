"""A layer's operations. Weights and KV keep the model's dtype; activations are float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.cpu import _native
from sapwood.kernels.cpu._native import Format, Kernels, Matrix
from sapwood.kernels.cpu.arena import Arena
from sapwood.kernels.cpu.arguments import address, cache_of, norm_of, routing_of, strided, values_of
from sapwood.kernels.interface import Activation, Experts, LayerCache, Norm

_FLOAT_FORMATS = {
    torch.float32: Format.float32,
    torch.float16: Format.float16,
    torch.bfloat16: Format.bfloat16,
}
_QUANTIZED_FORMATS = {
    "w8a8_int8": Format.int8_dynamic,
    "int8dq": Format.int8_dynamic,
    "int8wo": Format.int8_weights,
}
_ACTIVATIONS = {each.name: each for each in _native.Activation}


class Packed(NamedTuple):
    matrix: Matrix
    storage: Tensor  # which `matrix` points into
    outputs: int  # after gating
    inputs: int
    gated: bool
    num_stacked: int


class CpuOps:
    def __init__(self, kernels: Kernels, scheme: str | None = None) -> None:
        """`scheme` is how to quantise the matrices, if at all."""
        self._kernels = kernels
        self._scheme = scheme
        self._arena = Arena()
        self._last_packed: Matrix | None = None

    def pack(self, weight: Tensor, *, gated: bool = False, exact: bool = False) -> Packed:
        members = weight if weight.ndim == 3 else weight[None]
        count, rows, inputs = members.shape
        outputs = rows // 2 if gated else rows
        if exact:  # its inputs are not rounded either
            format = Format.float32
        else:
            format = (
                _QUANTIZED_FORMATS[self._scheme] if self._scheme else _FLOAT_FORMATS[weight.dtype]
            )
        matrix = Matrix(format, outputs, inputs, gated, count)
        storage = self._arena.take(self._kernels.stack_bytes(matrix))
        sources = [values_of(member, rows, inputs) for member in members]
        self._kernels.pack(matrix, storage.data_ptr(), sources, self._last_packed)
        self._last_packed = matrix
        return Packed(matrix, storage, outputs, inputs, gated, count)

    def embed(self, weight: Packed, token_ids: Tensor) -> Tensor:
        count = len(token_ids)
        out = torch.empty(count, weight.inputs, dtype=torch.float32)
        ids = address(token_ids, (count,), torch.int32)
        self._kernels.embed(weight.matrix, ids, count, out.data_ptr())
        return out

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

    def linear(
        self,
        x: Tensor,
        weight: Packed,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        matrix, _, outputs, inputs, packed_gated, _ = weight
        if gated != packed_gated:
            raise ValueError(f"gated: this matrix was packed with gated={packed_gated}")
        rows = x.shape[0]
        out = x.new_empty((rows, outputs)) if residual is None else residual
        self._kernels.linear(
            matrix,
            address(x, (rows, inputs)),
            rows,
            norm_of(norm, inputs),
            values_of(bias, 2 * outputs if gated else outputs),
            _ACTIVATIONS[activation or ("silu" if gated else "none")],
            out.data_ptr() if residual is None else address(out, (rows, outputs)),
            residual is not None,
        )
        return out

    def linear_by_head(self, x: Tensor, weights: Packed) -> Tensor:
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
    ) -> Tensor:
        router, gate_up, down, routing, activation = experts
        rows, width, count = len(x), down.outputs, down.num_stacked
        if gate_up[2:] != (down.inputs, width, True, count) or down.gated:
            raise ValueError("experts: gate_up must be gated, and the mirror of down")
        x = x if norm is None else self.norm(x, norm)
        logits = self.linear(x, router)
        inner, results = (x.new_empty(rows * routing.num_chosen, n) for n in (down.inputs, width))
        out = torch.zeros_like(x) if residual is None else residual
        self._kernels.experts(
            gate_up.matrix,
            down.matrix,
            routing_of(routing, count),
            _ACTIVATIONS[activation],
            address(x, (rows, width)),
            address(logits, (rows, count)),
            rows,
            inner.data_ptr(),
            results.data_ptr(),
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
    ) -> Tensor:
        (num_tokens, width), (_, num_kv, _, size) = qkv.shape, cache.keys.shape
        num_query = width // size - 2 * num_kv
        rotary_size = 0 if rotation is None else min(size, rotation.shape[1])
        by_head = query_norm is not None and query_norm.weight.ndim == 2
        queries = qkv.new_empty((num_tokens, num_query, size))
        self._kernels.rope_and_store(
            cache_of(cache, num_query),
            address(qkv, (num_tokens, width)),
            0 if rotation is None else address(rotation, (num_tokens, rotary_size)),
            address(slots, (num_tokens,), torch.int32),
            num_tokens,
            rotary_size,
            norm_of(query_norm, num_query, size) if by_head else norm_of(query_norm, size),
            norm_of(key_norm, num_kv, size) if by_head else norm_of(key_norm, size),
            by_head,
            queries.data_ptr(),
        )
        return queries

    def absorb_and_store(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: Norm,
        key_weights: Packed,
    ) -> Tensor:
        _, _, latent_size, plain_size, _, num_heads = key_weights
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

    def _multiply_heads(self, x: Tensor, weights: Packed, out: Tensor) -> None:
        """Both are [tokens, heads, size]."""
        matrix, _, outputs, inputs, _, count = weights
        rows = len(x)
        self._kernels.linear_by_head(
            matrix, strided(x, rows, count, inputs), rows, strided(out, rows, count, outputs)
        )
