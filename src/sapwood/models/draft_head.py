"""A draft head's arithmetic.

A row pairs a token with the *features* of the position before it, and gives a state that stands
for the token's own features. So a state predicts the next token, and feeds the next draft.

A row's keys are stored at its token's position. The tokens up to there determine them, which lets
them share the model's pages and prefix cache. Heads are trained one position lower, but rope sees
only distances.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.interface import Norm
from sapwood.models.attention import Attention, LatentAttention
from sapwood.models.batch import Batch
from sapwood.models.draft_head_spec import DraftHeadSpec
from sapwood.models.layer import PreNormLayer
from sapwood.models.linear import Linear, Part
from sapwood.models.rope import Rotate
from sapwood.models.weights import Weights, tensors_of

OWN_EMBEDDING, OWN_PROJECTION = "embed_tokens.weight", "draft_lm_head.weight"


class Borrowed(NamedTuple):
    """From the model."""

    embedding: Linear | None  # only rank 0 has one
    projection: Linear | None
    final_norm: Norm
    residual_scale: float


class DraftHead(ABC):
    """Every rank calls the same methods. Only rank 0 has token ids, and gets logits."""

    _fusion: Linear | None = None  # of the taps
    _norm: Norm  # the last
    _norms_states: bool  # whether that comes before a state is handed on

    def __init__(
        self, spec: DraftHeadSpec, weights: Weights, rotate: Rotate | None, borrowed: Borrowed
    ) -> None:
        config, shard = spec.config, weights.shard
        self.spec = spec
        self.weights = weights
        self.ops = weights.ops
        self.width = hidden = config.hidden_size  # of features and states
        self.layers_at = range(spec.index, spec.index + 1)  # in `Batch.paged`
        self.token_ids: Tensor | None = None  # int32 [logits], if they are not the whole vocabulary
        self._rotate = rotate
        self._borrowed = borrowed
        self._layer = PreNormLayer(config, spec.index, weights)
        assert isinstance(self._layer.mixer, Attention | LatentAttention)
        self._attention = self._layer.mixer
        self._embedding, self.projection = borrowed.embedding, borrowed.projection
        if spec.has_embedding and shard.rank == 0:
            table = Part.whole(OWN_EMBEDDING, config.vocab_size, hidden)
            self._embedding = weights.linear("embedding", table)
        if spec.has_projection:
            count = spec.num_logits
            part = Part(OWN_PROJECTION, (count, hidden), shard.cut_vocabulary(count))
            self.projection = weights.linear("head", part)
            self.projection.join = partial(shard.join_vocabulary, count) if shard.size > 1 else None

    @property
    def num_bytes(self) -> int:
        """Of the weights that one draft reads, on this rank."""
        mixture, total = self.spec.config.mixture, 0.0
        chosen = mixture.routing.num_chosen / mixture.num_experts if mixture else 0.0
        for linear in {*self.weights.linears, self.projection} - {self._embedding, self._fusion}:
            if linear is not None:
                share = chosen if linear.kind == "experts" else 1.0
                total += share * sum(x.nbytes for x in tensors_of(linear))
        return int(total)

    @abstractmethod
    def features(self, tapped: Tensor) -> Tensor:
        """[tokens, taps, the model's hidden] -> [tokens, width]."""

    def store(self, features: Tensor, batch: Batch) -> None:
        """Only writes the rows' keys and values, for which nothing need attend."""
        batch, rotations = self._own(batch)
        _, inputs = self._inputs(features, self._embed(features, batch))
        self._attention.store(inputs, rotations, batch)

    def forward(self, features: Tensor, batch: Batch) -> Tensor:
        """Stores too. Returns the states, [tokens, width]. It may overwrite `features`."""
        batch, rotations = self._own(batch)
        residual, inputs = self._inputs(features, self._embed(features, batch))
        x = self._layer.update(residual, self._layer.mix(inputs, rotations, batch), batch)
        return self.ops.norm(x, self._norm) if self._norms_states else x

    def logits(self, states: Tensor) -> Tensor:
        """[rows, `spec.num_logits`]"""
        assert self.projection is not None
        return self.projection.apply(states, None, None if self._norms_states else self._norm)

    @abstractmethod
    def _inputs(self, features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's residual, and what its attention reads."""

    def _own(self, batch: Batch) -> tuple[Batch, list[Tensor | None]]:
        """The rotations come first, since a kernel may read them before the one ahead has ended."""
        positions, rope = batch.positions, self.spec.attention.rope
        assert self._rotate is not None
        if positions.ndim > 1 and not (rope and rope.mrope_section):
            positions = positions[0]
        return replace(batch, adapter_slots=None), [self._rotate(positions, batch.prompt_lens)]

    def _embed(self, features: Tensor, batch: Batch) -> Tensor:
        """A norm follows, so no family's scale of embeddings matters."""
        table, collectives = self._embedding, self.weights.shard.collectives
        x = torch.empty_like(features) if table is None else table.embed(batch.token_ids)
        return x if collectives is None else collectives.broadcast(x)

    def _read_norm(self, name: str, width: int | None = None) -> Norm:
        config = self.spec.config
        return self.weights.norm(name, width or self.width, config.norm_eps, config.spec.norm)


class MtpHead(DraftHead):
    """DeepSeek-V3's module for multi-token prediction, which GLM and Qwen share."""

    _norms_states = True

    def __init__(
        self, spec: DraftHeadSpec, weights: Weights, rotate: Rotate | None, borrowed: Borrowed
    ) -> None:
        super().__init__(spec, weights, rotate, borrowed)
        name = f"model.layers.{spec.index}"
        self._token_norm = self._read_norm(f"{name}.enorm")
        self._feature_norm = self._read_norm(f"{name}.hnorm")
        self._norm = self._read_norm(f"{name}.shared_head.norm")
        both = Part.whole(f"{name}.eh_proj.weight", self.width, 2 * self.width)
        self._merge = weights.linear("projection", both)

    def features(self, tapped: Tensor) -> Tensor:
        return self.ops.norm(tapped.flatten(1), self._borrowed.final_norm)

    def _inputs(self, features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        norm = self.ops.norm
        both = [norm(embedded, self._token_norm), norm(features, self._feature_norm)]
        x = self._merge.apply(torch.cat(both, dim=1), None)
        return x, x


class Eagle3Head(DraftHead):
    """Its features fuse several layers' outputs, and its attention reads the token beside them."""

    def __init__(
        self, spec: DraftHeadSpec, weights: Weights, rotate: Rotate | None, borrowed: Borrowed
    ) -> None:
        super().__init__(spec, weights, rotate, borrowed)
        options, count, width = spec.eagle3, len(spec.taps), spec.tap_width
        assert self._attention.norm is not None
        # The layer's first norm is that of the token's half alone.
        self._token_norm, self._attention.norm = self._attention.norm, None
        self._feature_norm = self._read_norm(f"model.layers.{spec.index}.hidden_norm")
        self._norm, self._norms_states = self._read_norm("norm"), options.norms_output
        self._joint_norm = None
        if options.fuses_taps:
            fusion = Part.whole("fc.weight", self.width, count * width)
            self._fusion = weights.linear("projection", fusion, has_bias=options.fusion_bias)
        if options.tap_norm == "joint":
            self._joint_norm = self._read_norm("input_norm", count * width)
        normed = range(count if options.tap_norm == "each" else 0)
        self._tap_norms = [self._read_norm(f"fc_norm.{tap}", width) for tap in normed]

    def features(self, tapped: Tensor) -> Tensor:
        if self._fusion is None:
            return self.ops.norm(tapped.flatten(1), self._borrowed.final_norm)
        if (scale := self._borrowed.residual_scale) != 1:
            tapped = tapped * scale
        if self._tap_norms:
            taps = tapped.transpose(0, 1).contiguous()
            tapped = torch.stack([*map(self.ops.norm, taps, self._tap_norms)], dim=1)
        return self._fusion.apply(tapped.flatten(1), None, self._joint_norm)

    def _inputs(self, features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.ops.norm(features, self._feature_norm)
        both = torch.cat([self.ops.norm(embedded, self._token_norm), normed], dim=1)
        return normed if self.spec.eagle3.norms_residual else features, both
