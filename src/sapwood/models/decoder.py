"""The decoder that every family shares.

It is made of plain objects rather than `nn.Module`s, whose calls and attribute look-ups cost more
host time than a small model's kernels take to run.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.draft_head import DraftHead
from sapwood.models.layer import build_layer, residual_norm
from sapwood.models.layer_inputs import LayerEmbeddings
from sapwood.models.linear import Linear, Part
from sapwood.models.places import PlaceEmbeddings
from sapwood.models.pooling import Pool, PromptRows
from sapwood.models.quantized.config import HEAD_MODULE
from sapwood.models.rope import Rotate
from sapwood.models.shard import Collectives
from sapwood.models.weights import Weights

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Decoder:
    """A language model. `loader` builds one from a checkpoint."""

    replayable = True  # whether a CUDA graph can capture `forward`
    collectives: Collectives | None = None  # if it is one rank's shard
    draft_head: DraftHead | None = None

    def __init__(self, config: ModelConfig, weights: Weights, rotates: list[Rotate]) -> None:
        """`rotates` are those of `config.ropes`."""
        vocab, hidden, is_first = config.vocab_size, config.hidden_size, weights.shard.rank == 0
        self.config = config
        self.weights = weights
        self.ops = weights.ops
        self.rotates = rotates
        self.collectives = weights.shard.collectives
        self.replayable = self.collectives is None or self.collectives.replayable
        # Gemma was trained with it rounded so: in bfloat16, 73.32 is 73.5.
        self._embedding_scale = torch.tensor(config.spec.embedding_scale).to(weights.dtype).item()
        self.embedding = self.layer_embeddings = None
        if is_first:
            self.embedding = weights.linear("embedding", Part.whole(EMBEDDING, vocab, hidden))
            self.places = PlaceEmbeddings(config, weights)
            if config.spec.layer_inputs:
                self.layer_embeddings = LayerEmbeddings(config, weights)
        else:
            self._activation_dtype = weights.activation_dtype()
        self.layers = [build_layer(config, index, weights) for index in range(config.num_layers)]
        readers = {i for i, each in config.attention_layers.items() if each.source is not None}
        self._last_storing = max(set(range(config.num_layers)) - readers)
        has_norm = not config.spec.norms_after
        self.norm = residual_norm(config, "model.norm", weights) if has_norm else None
        self.head = _head(config, self.embedding, weights) if config.task == "generate" else None
        self._pool = Pool(config, weights)
        self.tower = config.vision.build_tower(weights) if config.vision and is_first else None

    @property
    def linears(self) -> list[Linear]:
        """The weights' own, and a tied head or a classifier's."""
        every = dict.fromkeys([*self.weights.linears, self.head, *self._pool.linears])
        return [each for each in every if each]

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's KV and states. Returns [outputs, hidden], before the final norm."""
        return self._run(batch, ())[0]

    def forward_tapped(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The same, and the draft head's features of every token."""
        assert self.draft_head is not None
        hidden, tapped = self._run(batch, self.draft_head.spec.taps)
        assert tapped is not None
        return hidden, self.draft_head.features(tapped)

    def _run(self, batch: Batch, taps: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """Also keeps every token's residual after so many layers: [tokens, taps, hidden]."""
        x = self._embed(batch)
        copies = taps not in ((), (len(self.layers),))  # of what later layers would overwrite
        tapped = x.new_empty(len(x), len(taps), x.shape[1]) if copies else None
        if self.collectives is not None:
            self.collectives.broadcast(x)
        if self.config.spec.layer_inputs:
            batch = replace(batch, layer_inputs=self._layer_inputs(x, batch))
        rotations = [rotate(batch.positions, batch.prompt_lens) for rotate in self.rotates]
        wanted, num_layers = batch.output_indices, len(self.layers)
        # Attending with only some tokens costs a few launches, which a few others are not worth.
        are_few = wanted is not None and 2 * len(wanted) <= len(x)
        last_whole = self._last_storing if are_few else num_layers - 1
        last_whole = max((last_whole, *taps))
        if are_few:
            batch = batch.selective_from(last_whole)
        num_deep = self.config.num_deep_features if batch.features else 0
        for index, layer in enumerate(self.layers):
            if index in taps:
                _tap(x, index, taps, tapped)
            mixed = layer.mix(x, rotations, batch)
            if index == last_whole and wanted is not None:
                if not len(wanted):
                    return x[:0], tapped
                # First, since a kernel may read these before the one just ahead of it has ended.
                batch = batch.of_outputs(readers := range(index + 1, num_layers))
                if readers:
                    rotations = [r if r is None else r.index_select(0, wanted) for r in rotations]
                x, mixed = x.index_select(0, wanted), mixed.index_select(0, wanted)
            x = layer.update(x, mixed, batch)
            if index < num_deep:
                self._add_deep_features(x, batch, index)
        if num_layers in taps:
            if copies:
                _tap(x, num_layers, taps, tapped)
            else:
                tapped = x[:, None]
            x = x if wanted is None else x.index_select(0, wanted)
        return x, tapped

    def final_states(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] from `forward` -> the same after the final norm."""
        return hidden if self.norm is None else self.ops.norm(hidden, self.norm)

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        """[rows, hidden] from `forward` -> [rows, vocab], for a model that generates."""
        assert self.head is not None
        logits, spec = self.head.apply(hidden, adapter_slots, self.norm), self.config.spec
        if spec.logit_scale != 1:
            logits.mul_(spec.logit_scale)
        return logits if spec.logit_cap is None else self.ops.soft_cap(logits, spec.logit_cap)

    def pool(
        self,
        hidden: Tensor,
        adapter_slots: Tensor | None = None,
        prompts: PromptRows | None = None,
    ) -> Tensor:
        """Rows from `forward` -> float32 embeddings, or labels' scores.

        `prompts` has the rows of each. Without it, each row is a prompt's last.
        """
        return self._pool(self.final_states(hidden), adapter_slots, prompts)

    def _embed(self, batch: Batch) -> Tensor:
        if self.embedding is None:  # rank 0 will fill it
            shape = len(batch.kv_slots), self.config.hidden_size
            return torch.empty(shape, dtype=self._activation_dtype, device=batch.kv_slots.device)
        x, spec = self.embedding.embed(batch.token_ids, batch.adapter_slots), self.config.spec
        if self._embedding_scale != 1:
            x.mul_(self._embedding_scale)
        if batch.features is not None:
            indices, features = batch.features
            x.index_copy_(0, indices, features[:, : x.shape[1]].to(x.dtype))
        x = self.places.add_to(x, batch)
        return x if spec.residual_scale == 1 else x.div_(spec.residual_scale)

    def _layer_inputs(self, x: Tensor, batch: Batch) -> Tensor:
        if self.layer_embeddings is not None:
            inputs = self.layer_embeddings.apply(x, batch)
        else:  # rank 0 will fill it
            inputs = x.new_empty(len(x), len(self.layers) * self.config.spec.layer_inputs)
        return inputs if self.collectives is None else self.collectives.broadcast(inputs)

    def _add_deep_features(self, x: Tensor, batch: Batch, layer: int) -> None:
        """In place, to that layer's output. Only rank 0 has them."""
        if self.tower is not None:
            assert batch.features is not None
            indices, features = batch.features
            x.index_add_(0, indices, features.split(x.shape[1], dim=1)[1 + layer].to(x.dtype))
        if self.collectives is not None:
            self.collectives.broadcast(x)


def _tap(x: Tensor, depth: int, taps: tuple[int, ...], tapped: Tensor | None) -> None:
    assert tapped is not None
    first = taps.index(depth)
    tapped[:, first : first + taps.count(depth)] = x[:, None]


def _head(config: ModelConfig, embedding: Linear | None, weights: Weights) -> Linear:
    shard, vocab = weights.shard, config.vocab_size
    if config.tied_embeddings:
        weights.aliases[HEAD] = EMBEDDING
    if config.tied_embeddings and embedding is not None and shard.collectives is None:
        return replace(embedding, kind="head", module=HEAD_MODULE)  # with adapters of its own
    name = EMBEDDING if config.tied_embeddings else HEAD
    part = Part(name, (vocab, config.hidden_size), shard.cut_vocabulary(vocab))
    head = weights.linear("head", part)
    head.module = HEAD_MODULE
    head.join = partial(shard.join_vocabulary, vocab) if shard.collectives else None
    return head
