"""A layer's operations on a card: our products for few rows, cuBLAS for many."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sapwood.kernels.cuda import mixture, pointwise, products, shapes
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.interface import Activation, Experts, LayerCache, Norm

_NO_NORM = None, 0.0, None, False


class _Ending(NamedTuple):
    """What follows a product."""

    bias: Tensor | None = None
    gated: bool = False
    activation: Activation | None = None
    residual: Tensor | None = None


class TritonOps:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def pack(self, weight: Tensor, *, gated: bool = False, exact: bool = False) -> Tensor:
        return weight

    def embed(self, weight: Tensor, token_ids: Tensor) -> Tensor:
        return weight.index_select(0, token_ids)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        num_tokens, width = x.shape
        out = torch.empty_like(x) if residual is None else residual
        block = next_power_of_2(width)
        self._launch(
            pointwise.norm_kernel,
            (num_tokens,),
            *(x, norm.weight, norm.bias, residual, out, norm.eps, norm.centered, width, block),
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
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        (num_rows, in_width), num_weight_rows = x.shape, weight.shape[0]
        ending = _Ending(bias, gated, activation or ("silu" if gated else None), residual)
        x, norm = self._norm_unless_fused(x, norm)
        if vector := shapes.vector_shape(num_rows, in_width, norm is not None, gated):
            return self._vector_product(vector, x, weight, norm, ending, x.dtype)
        shape = shapes.matrix_shape(self._launch.card, num_rows, num_weight_rows, in_width, gated)
        if shape is not None and x.itemsize == 2:
            return self._matrix_product(shape, x, weight, ending)
        if residual is not None and bias is None and ending.activation is None:
            return residual.addmm_(x, weight.T)
        y = F.linear(x, weight, bias)
        if ending.activation is not None:
            y = self._activate(y, gated, ending.activation)
        return y if residual is None else residual.add_(y)

    def linear_by_head(self, x: Tensor, weights: Tensor) -> Tensor:
        out = x.new_empty(len(x), *weights.shape[:2])
        _multiply_heads(x.unflatten(1, (len(weights), -1)), weights, out)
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
        x, norm = self._norm_unless_fused(x, norm)
        if vector := shapes.vector_shape(len(x), x.shape[1], norm is not None, gated=False):
            logits = self._vector_product(vector, x, experts.router, norm, _Ending(), torch.float32)
            return mixture.mix_by_pair(self._launch, x, logits, experts, norm, residual)
        return mixture.mix_by_expert(self._launch, x, experts, residual, slots)

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        _, num_kv, page_size, size = cache.keys.shape
        num_tokens, num_heads = qkv.shape[0], qkv.shape[1] // size
        queries = qkv.new_empty(num_tokens, num_heads - 2 * num_kv, size)
        query_weight, query_eps, _, centered = query_norm or _NO_NORM
        key_weight, key_eps, _, _ = key_norm or _NO_NORM
        by_head = query_weight is not None and query_weight.ndim == 2
        rotary_size, block_heads = 0 if rotation is None else rotation.shape[1], 16
        self._launch(
            pointwise.rope_and_store_kernel,
            (num_tokens * -(-num_heads // block_heads),),
            *(qkv, rotation, slots, query_weight, key_weight, queries, *cache, query_eps, key_eps),
            *(centered, by_head, num_heads - 2 * num_kv, num_kv, size, rotary_size, page_size),
            *(block_heads, next_power_of_2(size // 2)),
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
        key_weights: Tensor,
    ) -> Tensor:
        (num_heads, latent_size, plain_size), rotary_size = key_weights.shape, rotation.shape[1]
        out = queries.new_empty(len(queries), num_heads, latent_size + rotary_size)
        plain = queries.unflatten(1, (num_heads, -1))[..., :plain_size]
        _multiply_heads(plain, key_weights, out[..., :latent_size])
        self._launch(
            pointwise.store_latent_kernel,
            (len(queries),),
            *(queries, latents, rotation, slots, norm.weight, out, *cache, norm.eps),
            *(
                queries.stride(0),
                latents.stride(0),
                num_heads,
                plain_size,
                latent_size,
                rotary_size,
            ),
            *map(next_power_of_2, (num_heads, latent_size, rotary_size // 2)),
        )
        return out

    def _norm_unless_fused(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """A vector product can apply an RMS norm itself."""
        if norm is None:
            return x, None
        is_fused = len(x) <= shapes.MAX_VECTOR_ROWS and not norm.centered and norm.bias is None
        return (x, norm) if is_fused else (self.norm(x, norm), None)

    def _vector_product(
        self,
        shape: shapes.VectorShape,
        x: Tensor,
        weight: Tensor,
        norm: Norm | None,
        ending: _Ending,
        dtype: torch.dtype,
    ) -> Tensor:
        bias, gated, activation, residual = ending
        num_weight_rows, in_width = weight.shape
        out_width = num_weight_rows // (1 + gated)
        out = x.new_empty(len(x), out_width, dtype=dtype) if residual is None else residual
        norm_weight, eps, _, _ = norm or _NO_NORM
        self._launch(
            products.vector_product_kernel,
            (-(-num_weight_rows // shape.block_out),),
            *(x, weight, bias, norm_weight, residual, out, eps, out_width),
            *(len(x), in_width, gated, activation, shape.block_out, shape.block_in),
            num_warps=shape.num_warps,
        )
        return out

    def _matrix_product(
        self, shape: shapes.MatrixShape, x: Tensor, weight: Tensor, ending: _Ending
    ) -> Tensor:
        bias, gated, activation, residual = ending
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
            *(weight, bias, residual, out, num_rows, out_width, in_width, gated, activation),
            *(shape.block_rows, shape.block_out, shape.block_in, shape.prefetch),
            *(shape.band, shape.persistent),
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
        )
        return out

    def _activate(self, x: Tensor, gated: bool, activation: Activation) -> Tensor:
        num_tokens, width = x.shape[0], x.shape[1] // (1 + gated)
        out = x.new_empty(num_tokens, width)
        block = 1024
        self._launch(
            pointwise.activation_kernel,
            (num_tokens * -(-width // block),),
            *(x, out, gated, activation, width, block),
        )
        return out


def _multiply_heads(x: Tensor, weights: Tensor, out: Tensor) -> None:
    """Both are [tokens, heads, size]. cuBLAS follows their strides, so nothing is copied."""
    torch.bmm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
