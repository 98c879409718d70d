"""Attention: its heads, its cache, and the backends that compute it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from sapwood.kernels.interface.weights import Norm
from sapwood.protocol.plan import Plan


class Heads(NamedTuple):
    """The shape of a model's attention, and so of its cache.

    Latent attention has one KV head. Its value is the token's latent, and its key is the latent
    followed by a rotary part, so `size` is the sum of the two.
    """

    num_query: int
    num_kv: int
    size: int  # of a query or a key
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def stored_sizes(self) -> tuple[int, int]:
        """Of one head in `LayerCache.keys` and `.values`. A latent is stored once, as the value."""
        return self.size - self.latent, self.value_size


class QkvLayout(NamedTuple):
    """What a token's row of `qkv` holds: query heads, then key heads, then value heads."""

    has_gates: bool = False  # each query head is followed by as many numbers, which are left alone
    has_keys: bool = True  # if not, it has no values either, and nothing is stored
    has_values: bool = True  # if not, the keys serve too, as they are before their norm and rope

    @property
    def num_kv_parts(self) -> int:
        return self.has_keys * (1 + self.has_values)

    def num_query_heads(self, num_heads: int, num_kv: int) -> int:
        """In a row as wide as `num_heads`."""
        return (num_heads - self.num_kv_parts * num_kv) // (1 + self.has_gates)


PLAIN_QKV = QkvLayout()
HeadNorms = tuple[Norm | None, Norm | None, Norm | None]  # of queries, keys and values


class StepLimits(NamedTuple):
    """The most that any step holds."""

    max_tokens: int
    max_chunks: int
    max_table_pages: int  # in one chunk's page table


class LayerCache(NamedTuple):
    """One layer's share of the KV pool. Each is [pages, KV heads, page size, stored size].

    They are contiguous but for the stride of pages, which the stored size divides.
    A backend may order one head's page as it likes. The dtype is the model's, or float8_e4m3fn or
    float8_e5m2, which saturate. Any scale is the model's to apply.
    """

    keys: Tensor
    values: Tensor

    @property
    def page_rows(self) -> tuple[int, int]:
        """The stride of pages, counted in keys and in values."""
        keys, values = self
        return keys.stride(0) // keys.shape[3], values.stride(0) // values.shape[3]


class LatentProjections(NamedTuple):
    """What lies around latent attention, with which a backend may expand the latents instead."""

    queries: Tensor  # [tokens, heads, n]: the numbers that `absorb_and_store` took to the latent
    # As it did: [rows, heads x n] -> [rows, heads x c]. None in a plan with adapters, where this
    # map and the next differ from token to token.
    to_latents: Callable[[Tensor], Tensor] | None
    to_values: Callable[[Tensor], Tensor]  # [rows, heads x c] -> [rows, heads x v]


class Attend(Protocol):
    """Attention for one step, shared by the layers that have one shape, window and page table.

    `Plan.keys_seen` says what each token attends to. No entry of a table is read that lies behind
    the windows of all its readers.
    """

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        scale: float,
        soft_cap: float | None = None,
        *,
        column: int = 0,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
        projections: LatentProjections | None = None,
    ) -> Tensor:
        """[tokens, heads, head size] -> [tokens, heads x value size].

        With a `soft_cap`, a scaled score s becomes soft_cap * tanh(s / soft_cap). The cache's pages
        are in that `column` of the table. `sinks`, float32 [heads], are one more score in each
        softmax, whose value is zero. The result is multiplied by the sigmoid of `gates`,
        [tokens, heads, value size], of which only the last dimension need be contiguous.

        `projections` come with no cap, sinks or gates, and in every call or in none. The result has
        then been through their `to_values`.
        """


class Projected(NamedTuple):
    """What `Ops.rope_and_store` takes, but for the cache."""

    qkv: Tensor
    rotation: Tensor | None
    slots: Tensor
    norms: HeadNorms
    layout: QkvLayout = PLAIN_QKV


class FusedAttend(NamedTuple):
    """An `Attend` of a step for which the backend has a shorter way too.

    `store_and_attend` takes `Projected` in place of the queries, and finds any gates there. The
    result of a token with a negative slot may be anything.
    """

    attend: Attend
    store_and_attend: Callable[..., Tensor]

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        return self.attend(*args, **options)


class SelectiveAttend(NamedTuple):
    """An `Attend` of a step for which the backend can leave tokens out.

    `attend_only` first takes the tokens that are wanted, as int32. Others' results may be anything.
    """

    attend: Attend
    attend_only: Callable[..., Tensor]

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        return self.attend(*args, **options)


def at_column(attend: Attend, column: int) -> Attend:
    if isinstance(attend, FusedAttend | SelectiveAttend):
        return type(attend)(*(partial(each, column=column) for each in attend))
    return partial(attend, column=column)


class AttentionBackend(Protocol):
    replayable: bool  # whether it can be captured in a graph

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        """Lays out a step whose tokens are padded to `num_tokens`. Ends the previous `Attend`.

        If `replayed`, a graph that captures the result serves every later plan of that size that
        is as causal.
        """
