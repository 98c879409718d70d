"""An encoder's attention. A step's prompts lie end to end, and each sees only itself.

So all its keys and values are in the step's own `qkv`, and nothing is cached.
"""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from sapwood.kernels.interface import Heads, Norm
from sapwood.protocol.plan import Ints, offsets_of, ranges

_FAR = 1 << 30  # beyond any position, and a sum of the two fits 32 bits


class PackedLayer(NamedTuple):
    """The norms are RMS norms, and come both or neither. All heads share each one's weight."""

    heads: Heads
    scale: float
    window: int | None = None  # counts the token itself, and reaches as far to either side
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    @property
    def reach(self) -> int:
        """The furthest that a key may be from its query."""
        return min(self.window or _FAR, _FAR) - 1


class AttendPacked(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        layer: PackedLayer,
        rotation: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        """[tokens, heads x head size], which it may overwrite -> [tokens, query heads x head size].

        `rotation` is as in `Ops.rope_and_store`. `biases` are added to the scaled scores: float32
        [query heads, 2 n - 1], for a key from n - 1 places before its query to as many after. No
        prompt is longer than n. The results of padding may be anything.
        """


class PackedBackend(Protocol):
    replayable: bool

    def prepare(self, counts: Ints, num_tokens: int, *, replayed: bool = False) -> AttendPacked:
        """As `AttentionBackend.prepare`, for prompts of those lengths."""


def cut_prompts(counts: Ints, max_queries: int) -> Ints:
    """[pieces, 3]: a prompt's first token, its length, and the position of the piece's first query.

    The longest prompts come first, so that the work ends evenly.
    """
    order = np.argsort(-counts, kind="stable")
    lengths = counts[order]
    num_pieces = -(-lengths // max_queries)
    prompts = np.stack([offsets_of(counts)[order], lengths], axis=1).repeat(num_pieces, axis=0)
    firsts = ranges(np.zeros_like(lengths), num_pieces) * max_queries
    return np.column_stack([prompts, firsts]).astype(np.int32)
