"""The decoder that every family shares.

It is made of plain objects rather than `nn.Module`s, whose calls and attribute look-ups cost more
host time than a small model's kernels take to run.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.interface import Batch, LayerCache, Norm, Ops
from sapwood.models.config import ModelConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class Weights:
    """Allocates a model's tensors, unfilled, and keeps them by their names in a checkpoint.

    Each part of a fused matrix is a view of its rows, so loading writes every value once, in place.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.by_name: dict[str, Tensor] = {}
        self._device = device
        self._dtype = dtype

    def stack(self, rows_by_name: dict[str, int], *columns: int) -> Tensor:
        rows = list(rows_by_name.values())
        whole = torch.empty(sum(rows), *columns, device=self._device, dtype=self._dtype)
        self.by_name.update(zip(rows_by_name, whole.split(rows), strict=True))
        return whole

    def linear(self, prefix: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        """The projections named by the keywords, fused in that order."""
        weights = {f"{prefix}.{name}.weight": rows for name, rows in outputs.items()}
        biases = {f"{prefix}.{name}.bias": rows for name, rows in outputs.items()}
        return Linear(self.stack(weights, inputs), self.stack(biases) if has_bias else None)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.stack({f"{name}.weight": width}), eps)


class Layer:
    def __init__(self, config: ModelConfig, index: int, ops: Ops, weights: Weights) -> None:
        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.norm_eps
        heads, extras = config.heads, config.extras
        query_width, kv_width = heads.num_query * heads.size, heads.num_kv * heads.size
        name = f"model.layers.{index}"
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"

        self.ops = ops
        self.scale: float = heads.size**-0.5
        self.window = config.windows[index]
        self.attention_norm = weights.norm(f"{name}.input_layernorm", hidden, eps)
        self.qkv = weights.linear(
            attention, hidden, extras.qkv_bias, q_proj=query_width, k_proj=kv_width, v_proj=kv_width
        )
        self.query_norm = self.key_norm = None
        if extras.head_norms:
            self.query_norm = weights.norm(f"{attention}.q_norm", heads.size, eps)
            self.key_norm = weights.norm(f"{attention}.k_norm", heads.size, eps)
        self.output = weights.linear(attention, query_width, extras.output_bias, o_proj=hidden)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", hidden, eps)
        self.gate_up = weights.linear(mlp, hidden, extras.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = weights.linear(mlp, inner, extras.mlp_bias, down_proj=hidden)

    def attend(self, x: Tensor, rotation: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """The half in which tokens see each other: [tokens, hidden] -> [tokens, query width]."""
        qkv = self.ops.linear(x, *self.qkv, norm=self.attention_norm)
        queries = self.ops.rope_and_store(
            qkv, rotation, cache, batch.slots, self.query_norm, self.key_norm
        )
        return batch.attend(queries, cache, self.scale, self.window)

    def update(self, x: Tensor, attended: Tensor) -> Tensor:
        """The half in which each token is alone. It may overwrite `x`."""
        x = self.ops.linear(attended, *self.output, residual=x)
        inner = self.ops.linear(x, *self.gate_up, norm=self.mlp_norm, gated=True)
        return self.ops.linear(inner, *self.down, residual=x)


class Decoder:
    """A causal language model. Its weights hold nothing until `loader` fills them."""

    def __init__(
        self, config: ModelConfig, ops: Ops, device: torch.device, dtype: torch.dtype
    ) -> None:
        weights = Weights(device, dtype)
        vocab, hidden = config.vocab_size, config.hidden_size
        self.config = config
        self.ops = ops
        self.rotate = config.rope.prepare(config.context_length, device)
        self.embedding = weights.stack({EMBEDDING: vocab}, hidden)
        self.layers = [Layer(config, index, ops, weights) for index in range(config.num_layers)]
        self.norm = weights.norm("model.norm", hidden, config.norm_eps)
        tied = config.tied_embeddings
        self.head = self.embedding if tied else weights.stack({HEAD: vocab}, hidden)
        self.weights = weights.by_name

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's keys and values. Returns [outputs, hidden], before the final norm."""
        x = self.embedding.index_select(0, batch.token_ids)
        rotation = self.rotate(batch.positions, batch.prompt_lens)
        last, wanted = self.layers[-1], batch.output_indices
        for layer, cache in zip(self.layers, batch.caches, strict=True):
            attended = layer.attend(x, rotation, cache, batch)
            if layer is last and wanted is not None:
                x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
                if not len(wanted):
                    break
            x = layer.update(x, attended)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] from `forward` -> [rows, vocab]"""
        return self.ops.linear(hidden, self.head, norm=self.norm)
