"""A layer's operations on a card."""

import torch
from torch import Tensor
from triton import next_power_of_2

from sapwood.kernels.blocks import Blocks
from sapwood.kernels.cuda import fp4_packing, junctions, mixture, packing, pointwise
from sapwood.kernels.cuda.adapters import Rows, add_update, multiply_adapted
from sapwood.kernels.cuda.coded import packing as coded_packing
from sapwood.kernels.cuda.coded.packing import PackedBlocks
from sapwood.kernels.cuda.fp4_packing import PackedFp4
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.linear import Products, Weight
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.packing import PackedQuantized
from sapwood.kernels.cuda.shapes import products as shapes
from sapwood.kernels.cuda.shapes.experts import junction_shape
from sapwood.kernels.cuda.tall.backend import TallProducts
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
    QkvLayout,
    Quantized,
)
from sapwood.kernels.mixing import shared_output
from sapwood.kernels.reference.ops import copy_tensors
from sapwood.kernels.reference.rounding import dequantize

_NO_NORM = None, 0.0, None, False


class TritonOps:
    def __init__(self, launch: Launcher, invariant: bool = False) -> None:
        """If `invariant`, a token's results have the same bits whatever else the step holds."""
        self._launch = launch
        self._products = Products(launch, invariant)
        self._tall = TallProducts(launch, invariant)

    def pack(
        self, weight: Tensor | Quantized | Blocks, *, gated: bool = False, exact: bool = False
    ) -> Weight:
        if isinstance(weight, Tensor):
            return weight
        if isinstance(weight, Blocks):
            return coded_packing.pack(self._launch, weight)
        return (
            fp4_packing.pack(weight) if weight.is_fp4 else packing.pack(weight, self._launch.card)
        )

    def overwrite(self, matrix: Weight, weight: Tensor | Quantized | Blocks) -> None:
        if isinstance(matrix, PackedBlocks) and isinstance(weight, Blocks):
            coded_packing.overwrite(self._launch, matrix, weight)
        else:
            copy_tensors(matrix, self.pack(weight))

    def unpack(self, matrix: Weight) -> Tensor | Quantized | Blocks:
        if isinstance(matrix, PackedBlocks):
            return coded_packing.unpack(self._launch, matrix)
        if isinstance(matrix, PackedFp4):
            return fp4_packing.unpack(matrix)
        return packing.unpack(matrix) if isinstance(matrix, PackedQuantized) else matrix

    def embed(self, weight: Weight, token_ids: Tensor) -> Tensor:
        if isinstance(weight, PackedFp4):
            return dequantize(fp4_packing.unpack(weight.rows(token_ids)))
        if isinstance(weight, Tensor):
            return weight.index_select(0, token_ids)
        rows = self._products.widen(weight, token_ids)
        if weight.order is None:
            return rows
        return torch.empty_like(rows).index_copy_(1, weight.order, rows)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if self._products.invariant and x.data_ptr() % 16:
            x = x.clone()  # narrower loads would share out the sum in another way
        out = torch.empty_like(x) if residual is None else residual
        return self._norm(x, None, norm, residual, out)

    def post_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, residual, norm, None, residual)

    def add_branches(
        self, residual: Tensor, junction: Junction, first: Tensor, second: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        (num_tokens, width), (norm, eps, branch_norms, scale, next_norms) = residual.shape, junction
        normed = [torch.empty_like(residual) for _ in next_norms]
        block, unused = next_power_of_2(width), [None] * (3 - len(normed))
        usual_tokens = None if self._products.invariant else num_tokens
        run, stages = junction_shape(self._launch.card, usual_tokens, block * residual.itemsize)
        self._launch(
            junctions.add_branches_kernel,
            (-(-num_tokens // run),),
            *(residual, first, second, *(branch_norms or (None, None)), norm, scale),
            *(*next_norms, *unused, *normed, *unused, eps, num_tokens, width, block, stages),
            num_warps=min(16, max(1, block // 512)),
        )
        return residual, *normed

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        num_tokens, width = x.shape
        arguments = x, factors, factors.stride(0), width, next_power_of_2(width)
        self._launch(junctions.multiply_kernel, (num_tokens,), *arguments)
        return x

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        (num_rows, width), block = x.shape, 2048
        grid = num_rows, -(-width // block)
        self._launch(junctions.soft_cap_kernel, grid, x, float(cap), width, block)
        return x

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
        ending = Ending(bias, gated, activation or ("silu" if gated else None), residual)
        if norm is not None:
            x, norm = self._norm_unless(self._products.fuses_norm(x.shape[0], weight), x, norm)
        return self._products.multiply(x, weight, norm, ending)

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
        ending = Ending(bias, gated, activation or ("silu" if gated else None), residual)
        is_few = len(x) <= self._products.max_vector_rows
        x, norm = self._norm_unless(is_few and self._products.fuses_norm(len(x), weight), x, norm)
        return multiply_adapted(
            self._products, x, weight, norm, ending, Rows(adapters, adapter_slots)
        )

    def low_rank(self, x: Tensor, adapters: LoraSlots, adapter_slots: Tensor) -> Tensor:
        by_member = x.view(-1, adapters.down.shape[3])
        update = add_update(
            self._products, by_member, None, Ending(), Rows(adapters, adapter_slots)
        )
        return update.view(len(x), -1)

    def linear_by_head(self, x: Tensor, weights: Tensor | PackedQuantized) -> Tensor:
        out = x.new_empty(len(x), *weights.shape[:2])
        self._products.by_head(x.unflatten(1, (weights.shape[0], -1)), weights, out)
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
        products = self._products
        is_few = len(x) <= products.max_vector_rows and mixture.suits_pairs(experts, adapters)
        # 4-bit floats take normed inputs only, which a router that norms the same can leave.
        takes_normed = isinstance(experts.up, PackedFp4)
        can_leave = router_x is None and not (adapters and adapters.router)
        x, norm = self._norm_unless(is_few and (can_leave or not takes_normed), x, norm)
        read = (x, norm) if router_x is None else (router_x, None)
        shared = None
        if experts.shared and not (is_few and mixture.fuses_shared(experts)):
            shared = shared_output(self, x, experts, adapters, norm)
        if is_few:
            normed = torch.empty_like(x) if takes_normed and norm else None
            choices = mixture.choose_by_pair(products, *read, experts, adapters, normed)
            x, norm = (x, norm) if normed is None else (normed, None)
            return mixture.mix_by_pair(products, x, norm, experts, choices, shared, residual)
        choices = mixture.choose_by_expert(products, read[0], experts, slots, adapters)
        return mixture.mix_by_expert(products, x, experts, choices, shared, residual, adapters)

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
        _, num_kv, page_size, size = cache.keys.shape
        num_tokens, num_query = qkv.shape[0], layout.num_query_heads(qkv.shape[1] // size, num_kv)
        queries = qkv.new_empty(num_tokens, num_query, size)
        norms = query_norm or _NO_NORM, key_norm or _NO_NORM, value_norm or _NO_NORM
        weights, epsilons, _, centered = zip(*norms, strict=True)
        by_head = any(isinstance(weight, Tensor) and weight.ndim == 2 for weight in weights)
        rotary_size = 0 if rotation is None else rotation.shape[1]
        block_heads, num_warps = shapes.rope_shape(num_tokens, size)
        self._launch(
            pointwise.rope_and_store_kernel,
            (num_tokens * -(-(num_query + 2 * num_kv * layout.has_keys) // block_heads),),
            *(qkv, rotation, slots, *weights, queries, *cache, *epsilons),
            *(layout.has_gates, layout.num_kv_parts, any(centered), by_head),
            *(num_query, num_kv, size, rotary_size, page_size),
            *(cache.page_rows[0], block_heads, next_power_of_2(size // 2)),
            num_warps=num_warps,
        )
        return queries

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
        if not isinstance(weight, Tensor):
            return None
        if not (shape := self._tall.storing_shape(weight, rotation, cache, head_norms)):
            return None
        x = x if norm is None else self.norm(x, norm)
        return self._tall.store(x, weight, bias, rotation, cache, slots, head_norms, shape)

    def absorb_and_store(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: Norm,
        key_weights: Tensor | PackedQuantized,
    ) -> Tensor:
        (num_heads, latent_size, plain_size), rotary_size = key_weights.shape, rotation.shape[1]
        out = queries.new_empty(len(queries), num_heads, latent_size + rotary_size)
        plain = queries.unflatten(1, (num_heads, -1))[..., :plain_size]
        self._products.by_head(plain, key_weights, out[..., :latent_size])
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
            *(cache.keys.shape[2], *cache.page_rows),
            *map(next_power_of_2, (num_heads, latent_size, rotary_size // 2)),
        )
        return out

    def _norm(
        self, x: Tensor, added: Tensor | None, norm: Norm, residual: Tensor | None, out: Tensor
    ) -> Tensor:
        (num_tokens, width), (weight, eps, bias, centered) = x.shape, norm
        block = next_power_of_2(width)
        self._launch(
            pointwise.norm_kernel,
            (num_tokens,),
            *(x, added, weight, bias, residual, out, eps, centered, width, block),
            num_warps=min(16, max(1, block // 512)),
        )
        return out

    def _norm_unless(self, fuses: bool, x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """A product that `fuses` norms can apply only an RMS norm."""
        if norm is None or (fuses and not norm.centered and norm.bias is None):
            return x, norm
        return self.norm(x, norm), None
