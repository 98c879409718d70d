"""What a backend provides for recurrent layers, which keep one state instead of every token.

Each operation is all that lies between a mixer's input and output projections, so that a backend
may fuse any of it. An input is [tokens, width], and may be some columns of a wider tensor.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from sapwood.kernels.interface import Norm
from sapwood.protocol.plan import Plan


class StatePieces(NamedTuple):
    """Some of one layer's state: equal pieces, of which none straddles two pages.

    With (column, place) = divmod(first + i, pool.shape[1]), piece i of a state lies at
    pool[`StateTables.pages`[state, column], place]. A backend may order a piece as it likes.
    """

    pool: Tensor  # [pages, pieces in a page, *a piece's shape], contiguous but for the first stride
    first: int


class LayerState(NamedTuple):
    """All is kept by position, so where a chunk starts says which pending tokens still hold."""

    # One piece, [taps - 1 + MAX_PENDING_TOKENS, channels], in the activations' dtype: a ring of the
    # convolution's latest inputs. A position's row is its remainder.
    history: StatePieces
    # A float32 piece for each head: [key size, value size], or [state size, head size] in Mamba-2.
    matrices: StatePieces | None = None
    # A float32 piece for each head, [MAX_PENDING_TOKENS, key size + value size + 8]: room for the
    # position at which its matrix stands, and for the terms by which each later token changes it,
    #     S = decay * S + outer(key, value)
    # A backend may leave final tokens pending too, and so write a matrix less often.
    terms: StatePieces | None = None


class Convolution(NamedTuple):
    """Causal, over tokens, and of each channel alone."""

    weight: Tensor  # [channels, 1, taps] in the model's dtype. The last tap is the token's own.
    bias: Tensor | None = None  # [channels]


class DeltaRule(NamedTuple):
    """A gated delta rule. Each key head serves a run of value heads."""

    convolution: Convolution  # of queries, keys and values
    num_key_heads: int
    log_rates: Tensor  # float32 [value heads]: A_log
    step_bias: Tensor  # float32 [value heads]: dt_bias
    norm: Norm  # RMS, of each head's result, with a weight of [value size]


class Ssd(NamedTuple):
    """Mamba-2's state space. Each group's B and C serve a run of heads."""

    convolution: Convolution  # of x, B and C
    num_groups: int
    log_rates: Tensor  # float32 [heads]: A_log
    step_bias: Tensor  # float32 [heads]: dt_bias
    skip: Tensor  # float32 [heads]: D
    step_limits: tuple[float, float]
    # RMS, of each group's share of the result, with a weight of [heads x head size].
    norm: Norm | None = None


class Recur(Protocol):
    """The recurrent layers of one step. Padding's results may be anything, and it has no state."""

    def short_conv(self, inputs: Tensor, convolution: Convolution, state: LayerState) -> Tensor:
        """`inputs` is | b | c | x |, and the result is c * convolution(b * x)."""

    def gated_delta(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, state: LayerState
    ) -> Tensor:
        """`inputs` is | q | k | v | z |, and `gates` is | b | a |, with a number for each head.

        q, k and v pass through silu(convolution), and q and k are scaled to a length of 1. Then

            S *= exp(-exp(log_rate) * softplus(a + step_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            result = norm(q @ S / sqrt(key size)) * silu(z)
        """

    def ssd(self, inputs: Tensor, rule: Ssd, state: LayerState) -> Tensor:
        """`inputs` is | z | x | B | C | dt |. x, B and C pass through silu(convolution). Then

        step = clamp(softplus(dt + step_bias), *step_limits)
        S = S * exp(-exp(log_rate) * step) + outer(B, step * x)
        result = norm((C @ S + skip * x) * silu(z))
        """


class RecurrentBackend(Protocol):
    replayable: bool  # whether it can be captured in a graph

    def prepare(
        self, plan: Plan, num_tokens: int, starts: Tensor, *, replayed: bool = False
    ) -> Recur:
        """As `AttentionBackend.prepare`, for a plan that has `states`.

        `starts` is int32 [chunks or more], and stands for the plan's, since only the device may
        know how much of a draft held. It is read as the layers run.
        """
