"""What a token's embedding gains from where it stands: its position, and its text in a pair."""

import torch
from torch import Tensor

from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.linear import Part
from sapwood.models.weights import Weights


class PlaceEmbeddings:
    """The learned tables that the model has, if any, and an encoder's norm of the sum."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        spec, hidden = config.spec, config.hidden_size
        self._ops = weights.ops
        self._padding = spec.padding_position
        self._num_types = spec.token_types
        self._positions, self._types = (
            weights.linear("positions", Part.whole(f"model.{name}.weight", rows, hidden))
            if rows
            else None
            for name, rows in [
                ("embed_positions", spec.learned_positions),
                ("embed_token_types", spec.token_types),
            ]
        )
        self._norm = None
        if spec.embedding_norm:
            self._norm = weights.norm("model.embed_norm", hidden, config.norm_eps, spec.norm)

    def add_to(self, x: Tensor, batch: Batch) -> Tensor:
        """It may overwrite `x`."""
        if self._types is not None:
            assert batch.token_types is not None
            types = batch.token_types.clamp(max=self._num_types - 1)
            x.add_(self._types.embed(types, batch.adapter_slots))
        if self._positions is not None:
            x.add_(self._positions.embed(self._rows(batch), batch.adapter_slots))
        return x if self._norm is None else self._ops.norm(x, self._norm)

    def _rows(self, batch: Batch) -> Tensor:
        """RoBERTa counts on from its padding's row, and a padding token does not count."""
        if (padding := self._padding) is None:
            return batch.positions
        counts = batch.token_ids != padding
        totals = counts.cumsum(0, dtype=torch.int32)
        firsts = torch.arange(len(counts), device=counts.device) - batch.positions
        return (totals - (totals - counts.int()).index_select(0, firsts)) * counts + padding
