"""How a model is cut between the ranks of a tensor-parallel group.

Each rank has some of the attention heads, some of each MLP's width and some of the head's rows.
Rank 0 alone has the embeddings and a vision tower. Everything else is whole on every rank.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Collectives(Protocol):
    """Every rank calls the same ones in the same order, with contiguous tensors of one shape."""

    replayable: bool  # whether a CUDA graph can capture them

    def sum(self, x: Tensor) -> Tensor:
        """In place."""

    def max(self, x: Tensor) -> Tensor:
        """In place."""

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites the others' with rank 0's."""

    def gather(self, x: Tensor) -> list[Tensor]:
        """Each rank's, for rank 0. The others get none."""

    def settle(self) -> None:
        """Waits for earlier ones to be done with, so that a capture can begin."""


class Shard(NamedTuple):
    """One rank's place in its group. The default is a model that runs alone."""

    rank: int = 0
    size: int = 1
    collectives: Collectives | None = None

    def cut(self, count: int, unit: int = 1) -> range:
        """This rank's among `count` runs of `unit` numbers. Too few runs are shared by ranks."""
        first = self.rank * count // self.size
        return range(first * unit, (first + max(1, count // self.size)) * unit)

    def cut_vocabulary(self, vocab: int) -> range:
        """Equally many for each rank, so the last ranks' may overlap those before them."""
        width = min(vocab, -(-vocab // (8 * self.size)) * 8)  # cuBLAS is slow on ragged widths
        start = min(self.rank * width, vocab - width)
        return range(start, start + width)

    def join_vocabulary(self, vocab: int, logits: Tensor) -> Tensor:
        """[rows, this rank's tokens] -> [rows, vocab] on rank 0."""
        assert self.collectives is not None
        pieces, end = [], 0
        for rank, piece in enumerate(self.collectives.gather(logits)):
            tokens = self._replace(rank=rank).cut_vocabulary(vocab)
            pieces.append(piece[:, end - tokens.start :])
            end = tokens.stop
        return torch.cat(pieces, dim=1) if pieces else logits
