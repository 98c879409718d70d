"""What each layer is: a mixer, in which tokens see each other, and then an MLP."""

import math
from typing import NamedTuple, TypeAlias

from sapwood.kernels.interface import Heads, QkvLayout
from sapwood.models.rope import Rope
from sapwood.models.spec import Latent, Mixture
from sapwood.protocol.plan import MAX_PENDING_TOKENS


class AttentionSpec(NamedTuple):
    heads: Heads
    scale: float  # of the products of queries and keys
    window: int | None = None  # the positions that a token sees, its own included. None is all.
    rope: Rope | None = None
    latent: Latent | None = None
    source: int | None = None  # an earlier layer, whose keys and values it reads instead of its own
    gated: bool = False  # whether each query comes with as many gates, for that head's result
    sinks: bool = False  # whether each head has a learned score that takes weight from the keys
    value_norm: bool = False  # an RMS norm without weights
    keys_are_values: bool = False  # as they are projected. Both must then be normed.
    bidirectional_spans: bool = False  # whether it obeys `Plan.last_seen`
    input_size: int | None = None  # of what it projects, if that is not the hidden size

    @property
    def qkv_layout(self) -> QkvLayout:
        return QkvLayout(self.gated, self.source is None, not self.keys_are_values)

    def rank_heads(self, num_ranks: int) -> Heads:
        num_query, num_kv = (max(1, count // num_ranks) for count in self.heads[:2])
        return self.heads._replace(num_query=num_query, num_kv=num_kv)

    def divides(self, num_ranks: int) -> bool:
        num_query, num_kv = self.heads[:2]
        return num_query % num_ranks == 0 and (num_kv % num_ranks == 0 or num_ranks % num_kv == 0)

    def num_parameters(self, hidden: int) -> int:
        num_query, num_kv, size, _ = self.heads
        if self.latent is None:
            num_heads = (1 + self.gated) * num_query + self.qkv_layout.num_kv_parts * num_kv
            return ((self.input_size or hidden) * num_heads + hidden * num_query) * size
        rank, query_rank, plain, rotary, value, _ = self.latent
        queries = num_query * (plain + rotary)
        total = query_rank * (hidden + queries) if query_rank else hidden * queries
        total += hidden * (rank + rotary)
        return total + num_query * (rank * (plain + value) + value * hidden)

    def num_uncut_rows(self, num_ranks: int) -> int:
        """A bound on the rows, each as long as the hidden size, that several ranks hold."""
        if self.latent:
            return self.heads.size + (self.latent.query_rank or 0)
        return self.qkv_layout.num_kv_parts * self.heads.size * (self.heads.num_kv < num_ranks)


class StateShape(NamedTuple):
    """Of a `LayerState`."""

    history: tuple[int, int]  # the inputs before a token that its convolution takes
    num_matrices: int = 0
    matrix: tuple[int, int] = (0, 0)

    @property
    def history_ring(self) -> tuple[int, int]:
        return self.history[0] + MAX_PENDING_TOKENS, self.history[1]

    @property
    def terms(self) -> tuple[int, int]:
        return MAX_PENDING_TOKENS, sum(self.matrix) + 8

    def num_bytes(self, history_itemsize: int) -> int:
        """That any token must read."""
        matrices = self.num_matrices * math.prod(self.matrix)
        return math.prod(self.history) * history_itemsize + 4 * matrices


class ShortConvSpec(NamedTuple):
    channels: int
    taps: int
    biased: bool = False

    def state_shape(self, num_ranks: int) -> StateShape:
        return StateShape((self.taps - 1, self.channels // num_ranks))

    def divides(self, num_ranks: int) -> bool:
        return self.channels % num_ranks == 0

    def num_parameters(self, hidden: int) -> int:
        return 4 * hidden * self.channels

    def num_uncut_rows(self, num_ranks: int) -> int:
        return 0


class DeltaSpec(NamedTuple):
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    taps: int
    interleaved: bool = False  # whether a checkpoint keeps all the inputs of a key head together

    @property
    def channels(self) -> int:
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size

    def state_shape(self, num_ranks: int) -> StateShape:
        history = self.taps - 1, self.channels // num_ranks
        matrix = self.key_size, self.value_size
        return StateShape(history, self.num_value_heads // num_ranks, matrix)

    def divides(self, num_ranks: int) -> bool:
        return self.num_key_heads % num_ranks == 0

    def num_parameters(self, hidden: int) -> int:
        return hidden * (self.channels + 2 * self.num_value_heads * (self.value_size + 1))

    def num_uncut_rows(self, num_ranks: int) -> int:
        return 0


class SsdSpec(NamedTuple):
    num_heads: int
    head_size: int
    num_groups: int
    state_size: int
    taps: int
    biased: bool = False  # whether the projections are
    convolution_biased: bool = True
    step_limits: tuple[float, float] = (0.0, math.inf)

    def state_shape(self, num_ranks: int) -> StateShape:
        num_heads, num_groups = self.num_heads // num_ranks, max(1, self.num_groups // num_ranks)
        channels = num_heads * self.head_size + 2 * num_groups * self.state_size
        return StateShape((self.taps - 1, channels), num_heads, (self.state_size, self.head_size))

    def divides(self, num_ranks: int) -> bool:
        groups_divide = self.num_groups % num_ranks == 0 or num_ranks % self.num_groups == 0
        return self.num_heads % num_ranks == 0 and groups_divide

    def num_parameters(self, hidden: int) -> int:
        shared = 2 * self.num_groups * self.state_size
        return hidden * (self.num_heads * (3 * self.head_size + 1) + shared)

    def num_uncut_rows(self, num_ranks: int) -> int:
        return 2 * self.state_size * (self.num_groups < num_ranks)


RecurrentSpec: TypeAlias = ShortConvSpec | DeltaSpec | SsdSpec


class LayerSpec(NamedTuple):
    """A layer may lack either half. One with post-norms may have both an MLP and a mixture."""

    mixer: AttentionSpec | RecurrentSpec | None
    mlp_width: int = 0  # of a dense MLP
    mixture: Mixture | None = None
