"""A layer's operations. Weights and KV keep the model's dtype; activations are float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.cpu._native import Format, Kernels, Matrix
from sapwood.kernels.cpu.arena import Arena
from sapwood.kernels.cpu.arguments import address, cache_of, norm_of, values_of
from sapwood.kernels.interface import LayerCache, Norm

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


class Packed(NamedTuple):
    matrix: Matrix
    storage: Tensor  # which `matrix` points into
    outputs: int  # after gating
    inputs: int
    gated: bool


class CpuOps:
    def __init__(self, kernels: Kernels, scheme: str | None = None) -> None:
        """`scheme` is how to quantise the matrices, if at all."""
        self._kernels = kernels
        self._scheme = scheme
        self._arena = Arena()
        self._last_packed: Matrix | None = None

    def pack(self, weight: Tensor, *, gated: bool = False, exact: bool = False) -> Packed:
        rows, inputs = weight.shape
        outputs = rows // 2 if gated else rows
        format = _QUANTIZED_FORMATS[self._scheme] if self._scheme else _FLOAT_FORMATS[weight.dtype]
        matrix = Matrix(format, outputs, inputs, gated)
        storage = self._arena.take(self._kernels.matrix_bytes(matrix))
        source = values_of(weight, rows, inputs)
        self._kernels.pack(matrix, storage.data_ptr(), source, self._last_packed)
        self._last_packed = matrix
        return Packed(matrix, storage, outputs, inputs, gated)

    def embed(self, weight: Packed, token_ids: Tensor) -> Tensor:
        count = len(token_ids)
        out = torch.empty(count, weight.inputs, dtype=torch.float32)
        ids = address(token_ids, (count,), torch.int32)
        self._kernels.embed(weight.matrix, ids, count, out.data_ptr())
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        rows, width = x.shape
        out = torch.empty_like(x)
        self._kernels.norm(address(x, x.shape), rows, width, norm_of(norm, width), out.data_ptr())
        return out

    def linear(
        self,
        x: Tensor,
        weight: Packed,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        assert activation in (None, "silu")
        matrix, _, outputs, inputs, packed_gated = weight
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
            out.data_ptr() if residual is None else address(out, (rows, outputs)),
            residual is not None,
        )
        return out

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        (num_tokens, width), (_, num_kv, _, size) = qkv.shape, cache.keys.shape
        num_query = width // size - 2 * num_kv
        queries = qkv.new_empty((num_tokens, num_query, size))
        self._kernels.rope_and_store(
            cache_of(cache, num_query),
            address(qkv, (num_tokens, width)),
            address(rotation, (num_tokens, size)),
            address(slots, (num_tokens,), torch.int32),
            num_tokens,
            norm_of(query_norm, size),
            norm_of(key_norm, size),
            queries.data_ptr(),
        )
        return queries
