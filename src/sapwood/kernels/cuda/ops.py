"""A layer's operations on a card: our products for few rows, cuBLAS for many."""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sapwood.kernels.cuda import pointwise, products, shapes
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.interface import LayerCache, Norm


class TritonOps:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def pack(self, weight: Tensor, *, gated: bool = False, exact: bool = False) -> Tensor:
        return weight

    def embed(self, weight: Tensor, token_ids: Tensor) -> Tensor:
        return weight.index_select(0, token_ids)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        num_tokens, width = x.shape
        out = torch.empty_like(x)
        block = next_power_of_2(width)
        self._launch(
            pointwise.norm_kernel,
            (num_tokens,),
            *(x, norm.weight, out, norm.eps, width, block),
            num_warps=min(16, max(1, block // 512)),
        )
        return out

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        assert activation in (None, "silu")
        (num_rows, in_width), num_weight_rows = x.shape, weight.shape[0]
        if vector := shapes.vector_shape(num_rows, in_width, norm is not None, gated):
            return self._vector_product(vector, x, weight, bias, norm, gated, residual)
        if norm is not None:
            x = self.norm(x, norm)
        shape = shapes.matrix_shape(self._launch.card, num_rows, num_weight_rows, in_width, gated)
        if shape is not None and x.itemsize == 2:
            return self._matrix_product(shape, x, weight, bias, gated, residual)
        if residual is not None and bias is None and not gated:
            return residual.addmm_(x, weight.T)
        y = F.linear(x, weight, bias)
        if gated:
            y = self._gate(y)
        return y if residual is None else residual.add_(y)

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        _, num_kv, page_size, size = cache.keys.shape
        num_tokens, num_heads = qkv.shape[0], qkv.shape[1] // size
        queries = qkv.new_empty(num_tokens, num_heads - 2 * num_kv, size)
        query_weight, query_eps = query_norm or (None, 0.0)
        key_weight, key_eps = key_norm or (None, 0.0)
        block_heads = 16
        self._launch(
            pointwise.rope_and_store_kernel,
            (num_tokens * -(-num_heads // block_heads),),
            *(qkv, rotation, slots, query_weight, key_weight, queries, *cache, query_eps, key_eps),
            *(num_heads - 2 * num_kv, num_kv, size, page_size),
            *(block_heads, next_power_of_2(size // 2)),
        )
        return queries

    def _vector_product(
        self,
        shape: shapes.VectorShape,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
        gated: bool,
        residual: Tensor | None,
    ) -> Tensor:
        num_weight_rows, in_width = weight.shape
        out_width = num_weight_rows // (1 + gated)
        out = x.new_empty(len(x), out_width) if residual is None else residual
        norm_weight, eps = norm or (None, 0.0)
        self._launch(
            products.vector_product_kernel,
            (-(-num_weight_rows // shape.block_out),),
            *(x, weight, bias, norm_weight, residual, out, eps, out_width),
            *(len(x), in_width, gated, shape.block_out, shape.block_in),
            num_warps=shape.num_warps,
        )
        return out

    def _matrix_product(
        self,
        shape: shapes.MatrixShape,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gated: bool,
        residual: Tensor | None,
    ) -> Tensor:
        num_rows, in_width = x.shape
        halves = weight.view(1 + gated, -1, in_width)
        out_width, block_width = halves.shape[1], shape.block_out // (1 + gated)
        out = x.new_empty(num_rows, out_width) if residual is None else residual
        num_tiles = -(-num_rows // shape.block_rows) * -(-out_width // block_width)
        self._launch(
            products.matrix_product_kernel,
            (min(num_tiles, self._launch.card.num_processors) if shape.persistent else num_tiles,),
            TensorDescriptor.from_tensor(x, [shape.block_rows, shape.block_in]),
            TensorDescriptor.from_tensor(halves, [1 + gated, block_width, shape.block_in]),
            *(weight, bias, residual, out, num_rows, out_width, in_width, gated),
            *(shape.block_rows, shape.block_out, shape.block_in, shape.prefetch),
            *(shape.band, shape.persistent),
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
        )
        return out

    def _gate(self, x: Tensor) -> Tensor:
        num_tokens, width = x.shape[0], x.shape[1] // 2
        out = x.new_empty(num_tokens, width)
        block = 1024
        self._launch(
            pointwise.gate_kernel, (num_tokens * -(-width // block),), x, out, width, block
        )
        return out
