"""The half of a layer in which tokens see each other, up to its output projection."""

from torch import Tensor

from sapwood.kernels.interface import Batch, LayerCache, Norm
from sapwood.models.config import ModelConfig
from sapwood.models.design import Latent
from sapwood.models.weights import Weights

_LATENT_EPS = 1e-6  # of the norms inside latent attention, whatever the config's


class Attention:
    def __init__(self, config: ModelConfig, index: int, norm: Norm, weights: Weights) -> None:
        heads, design, name = config.heads, config.design, f"model.layers.{index}.self_attn"
        self.ops = weights.ops
        self.norm = norm
        self.scores = config.score_scales[index], config.windows[index], design.attention_cap
        self.width, kv_width = heads.num_query * heads.size, heads.num_kv * heads.size
        rows = {"q_proj": self.width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv = weights.linear(name, config.hidden_size, design.qkv_bias, gated=False, **rows)
        self.query_norm = self.key_norm = None
        if design.head_norms:
            self.query_norm = _head_norm(config, f"{name}.q_norm", heads.num_query, weights)
            self.key_norm = _head_norm(config, f"{name}.k_norm", heads.num_kv, weights)

    def attend(self, x: Tensor, rotation: Tensor | None, cache: LayerCache, batch: Batch) -> Tensor:
        """[tokens, hidden] -> [tokens, width]"""
        qkv = self.ops.linear(x, *self.qkv, norm=self.norm)
        queries = self.ops.rope_and_store(
            qkv, rotation, cache, batch.slots, self.query_norm, self.key_norm
        )
        return batch.attend(queries, cache, *self.scores)


class LatentAttention:
    """Attends to the latents themselves, so that nothing else need be cached.

    A head's key is K c and its value V c, for a latent c. So K moves onto the query, as
    (Kᵀ q) · c, and V onto the result, which is a weighted sum of latents.
    """

    def __init__(
        self, config: ModelConfig, latent: Latent, index: int, norm: Norm, weights: Weights
    ) -> None:
        hidden, num_heads = config.hidden_size, config.heads.num_query
        rank, query_rank, plain, rotary, value_size, interleaved = latent
        name, query_width = f"model.layers.{index}.self_attn", num_heads * (plain + rotary)
        self.ops = weights.ops
        self.norm = norm
        self.scale = config.score_scales[index]
        self.width = num_heads * value_size

        def reorder(rows: Tensor, num_heads: int) -> None:
            """Moves the pairs at each head's end apart. A product with a key stays the same."""
            if interleaved:
                ends = rows.unflatten(0, (num_heads, -1))[:, -rotary:]
                ends.copy_(ends.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2))

        self.split = query_rank or query_width
        first = f"{name}.q_a_proj.weight" if query_rank else f"{name}.q_proj.weight"
        rows = {first: self.split, f"{name}.kv_a_proj_with_mqa.weight": rank + rotary}
        inputs = weights.stack(rows, hidden)
        reorder(inputs[self.split :], 1)
        if not query_rank:
            reorder(inputs[: self.split], num_heads)
        self.inputs = weights.pack(inputs)
        self.query_norm = self.query_up = None
        if query_rank:
            self.query_norm = weights.norm(f"{name}.q_a_layernorm", query_rank, _LATENT_EPS)
            query_up = weights.stack({f"{name}.q_b_proj.weight": query_width}, query_rank)
            reorder(query_up, num_heads)
            self.query_up = weights.pack(query_up)
        self.latent_norm = weights.norm(f"{name}.kv_a_layernorm", rank, _LATENT_EPS)
        both = weights.stack({f"{name}.kv_b_proj.weight": num_heads * (plain + value_size)}, rank)
        keys, values = both.unflatten(0, (num_heads, -1)).split([plain, value_size], dim=1)
        self.key_weights = weights.pack(keys.transpose(1, 2))
        self.value_weights = weights.pack(values)

    def attend(self, x: Tensor, rotation: Tensor | None, cache: LayerCache, batch: Batch) -> Tensor:
        assert rotation is not None
        both = self.ops.linear(x, self.inputs, norm=self.norm)
        queries, latents = both[:, : self.split], both[:, self.split :]
        if self.query_up is not None:
            queries = self.ops.linear(queries.contiguous(), self.query_up, norm=self.query_norm)
        queries = self.ops.absorb_and_store(
            queries, latents, rotation, cache, batch.slots, self.latent_norm, self.key_weights
        )
        return self.ops.linear_by_head(batch.attend(queries, cache, self.scale), self.value_weights)


def _head_norm(config: ModelConfig, name: str, num_heads: int, weights: Weights) -> Norm:
    """Heads share an RMS norm. A layer norm is each head's own, and has no bias."""
    size, kind = config.heads.size, config.design.norm
    if kind != "layer":
        return weights.norm(name, size, config.norm_eps, kind)
    weight = weights.stack({f"{name}.norms.{head}.weight": size for head in range(num_heads)})
    return Norm(weight.view(num_heads, size), config.norm_eps, centered=True)
