"""The decoder that every family shares.

It is made of plain objects rather than `nn.Module`s, whose calls and attribute look-ups cost more
host time than a small model's kernels take to run.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.interface import Batch, LayerCache, Matrix, Norm, Ops
from sapwood.models.config import ModelConfig
from sapwood.models.rope import Rotate

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Linear(NamedTuple):
    weight: Matrix
    bias: Tensor | None


class Weights:
    """Makes a model's tensors one at a time, so that only one is ever held both plain and packed.

    `fill` writes a tensor, given its name in a checkpoint. Each part of a fused matrix is a view
    of its rows, so every value is written once, in place.
    """

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        fill: Callable[[str, Tensor], object],
    ) -> None:
        self.ops = ops
        self._device = device
        self._dtype = dtype
        self._fill = fill

    def stack(self, rows_by_name: dict[str, int], *columns: int) -> Tensor:
        rows = list(rows_by_name.values())
        whole = torch.empty(sum(rows), *columns, device=self._device, dtype=self._dtype)
        for name, part in zip(rows_by_name, whole.split(rows), strict=True):
            self._fill(name, part)
        return whole

    def matrix(self, rows_by_name: dict[str, int], inputs: int, *, gated: bool = False) -> Matrix:
        return self.ops.pack(self.stack(rows_by_name, inputs), gated=gated)

    def linear(
        self, prefix: str, inputs: int, has_bias: bool, *, gated: bool = False, **outputs: int
    ) -> Linear:
        """The projections named by the other keywords, fused in that order."""
        weights = {f"{prefix}.{name}.weight": rows for name, rows in outputs.items()}
        biases = {f"{prefix}.{name}.bias": rows for name, rows in outputs.items()}
        matrix = self.matrix(weights, inputs, gated=gated)
        return Linear(matrix, self.stack(biases) if has_bias else None)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.stack({f"{name}.weight": width}), eps)


class Layer:
    def __init__(self, config: ModelConfig, index: int, weights: Weights) -> None:
        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.norm_eps
        heads, extras = config.heads, config.extras
        query_width, kv_width = heads.num_query * heads.size, heads.num_kv * heads.size
        name = f"model.layers.{index}"
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"

        self.ops = weights.ops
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
        self.gate_up = weights.linear(
            mlp, hidden, extras.mlp_bias, gated=True, gate_proj=inner, up_proj=inner
        )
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
    """A causal language model. `loader` builds one from a checkpoint."""

    def __init__(self, config: ModelConfig, weights: Weights, rotate: Rotate) -> None:
        vocab, hidden = config.vocab_size, config.hidden_size
        self.config = config
        self.ops = weights.ops
        self.rotate = rotate
        self.embedding = weights.matrix({EMBEDDING: vocab}, hidden)
        self.layers = [Layer(config, index, weights) for index in range(config.num_layers)]
        self.norm = weights.norm("model.norm", hidden, config.norm_eps)
        tied = config.tied_embeddings
        self.head = self.embedding if tied else weights.matrix({HEAD: vocab}, hidden)

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's keys and values. Returns [outputs, hidden], before the final norm."""
        x = self.ops.embed(self.embedding, batch.token_ids)
        if batch.features is not None:
            indices, features = batch.features
            x.index_copy_(0, indices, features.to(x.dtype))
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
