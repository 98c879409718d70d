"""What a backend provides. `reference` defines the right results; the others are tested on it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.blocks import Blocks
from sapwood.protocol.plan import Plan

# What a backend's `pack` returns, and only that backend can read.
Matrix: TypeAlias = Any

# "relu2" is max(a, 0)². "clamped_silu" is gpt-oss's, for gated products only: with a <= 7 and
# |b| <= 7, it gives a x sigmoid(1.702 a) x (b + 1).
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu2", "clamped_silu"]


class Quantized(NamedTuple):
    """A matrix, or a stack of them, that stands for (values - zeros) x scales.

    Every row has a scale for each group of its columns. A scale that a tensor or a block shares is
    repeated for each of its rows, so matrices are fused, stacked and sharded by their rows alone.
    """

    # [outputs, inputs]: int8, float8_e4m3fn, or uint8 for 4 bits (0 to 15, one to a byte).
    values: Tensor
    scales: Tensor  # [outputs, groups], of any float dtype; 16 bits make small groups faster
    dtype: torch.dtype  # the model's
    group_size: int = 0  # in columns, of which the last group may have fewer; 0 for whole rows
    zeros: Tensor | None = None  # like `scales`, of any dtype; not with `rounds_inputs`
    # Whether inputs are rounded to the type of `values` too, with a scale for each token and group
    # that fits its largest magnitude. For 8 bits only. A backend may skip it to go faster.
    rounds_inputs: bool = False
    # Integers [inputs]: the input that each column multiplies, where columns were sorted to bring
    # each group together. Not for a stack, nor with `rounds_inputs`.
    order: Tensor | None = None
    # Only with 4-bit floats (E2M1), whose bits `values` then holds: float32 [outputs, 1], which
    # multiplies too. Groups have 16 or 32 columns, scales are bfloat16 with at most 4 significant
    # bits, and there are none of the three above. Not for `linear_by_head` or `absorb_and_store`.
    row_scales: Tensor | None = None

    @property
    def is_fp4(self) -> bool:
        return self.row_scales is not None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def group_width(self) -> int:
        return self.group_size or self.shape[-1]

    def member(self, index: int) -> "Quantized":
        """Of a stack, in which every tensor has one more dimension in front."""
        return by_rows(lambda x: x[index], self)

    def row_tensors(self) -> dict[str, Tensor]:
        """By field, those that have a row for each of the matrix's."""
        fields = self._asdict().items()
        return {name: x for name, x in fields if isinstance(x, Tensor) and name != "order"}


def by_rows(change: Callable[..., Tensor], *weights: Quantized) -> Quantized:
    """Calls `change` for each of their `row_tensors`, with that of every one."""
    own = [each.row_tensors() for each in weights]
    changed: dict[str, Any] = {name: change(*(x[name] for x in own)) for name in own[0]}
    return weights[0]._replace(**changed)


class LoraSlots(NamedTuple):
    """The slots for one matrix's low-rank updates, contiguous and in the model's dtype.

    Slot s adds up[s, a part's rows] @ down[s, that part] to each part of a fused matrix. Zeros fill
    a smaller rank, and a part that an adapter leaves alone. A rank that 16 divides is the fastest.
    Copying into a slot keeps graphs valid. Every value must be finite.

    For a stack of m matrices, member i of slot s lies at s x m + i.
    """

    down: Tensor  # [slots x members, parts, rank, inputs]
    up: Tensor  # [slots x members, a matrix's rows, rank], with the adapter's scale multiplied in
    ranks: Tensor  # int32 [slots]: each slot holds only zeros from this rank on, which may be 0
    part_rows: tuple[int, ...]

    @property
    def num_members(self) -> int:
        return len(self.down) // len(self.ranks)


class Norm(NamedTuple):
    """An RMS norm over the last dimension or, if `centered`, a layer norm."""

    weight: Tensor  # in the model's dtype, or float32 where that would round it (Gemma's 1 + w)
    eps: float
    bias: Tensor | None = None
    centered: bool = False


class Junction(NamedTuple):
    """The RMS norms around a place where a layer adds to the residual, by their weights."""

    norm: Tensor  # of what is added
    eps: float  # of all
    branch_norms: tuple[Tensor, ...] = ()  # if that is the sum of two branches, of each
    scale: Tensor | None = None  # float32 [1], of the new residual
    next_norms: tuple[Tensor, ...] = ()  # at most three, of those who read the new residual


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


class Routing(NamedTuple):
    """How a token's router logits choose its experts, and weigh them."""

    num_chosen: int
    sigmoid: bool = False  # whether scores are that of each logit, rather than the softmax of all
    renormalize: bool = False  # the chosen scores, to a sum of 1
    scale: float = 1.0  # of the weights, after that
    bias: Tensor | None = None  # float32 [experts], added to the scores for choosing only
    # Experts are chosen only from the best of these equal runs. A run is worth the sum of its
    # `num_group_scores` (1 or 2) highest scores.
    num_groups: int = 1
    num_chosen_groups: int = 1
    num_group_scores: int = 1
    logit_scale: float = 1.0  # before all else
    logit_bias: Tensor | None = None  # float32 [experts], added after that
    expert_scales: Tensor | None = None  # float32 [experts], of the weights, last of all


class SharedExpert(NamedTuple):
    """One that every token passes through. It has the others' activation, and no biases."""

    up: Matrix  # [2 x inner if gated, hidden]
    down: Matrix  # [hidden, inner]
    is_weighed: bool = False  # by the sigmoid of one more row of the router, its last


class Experts(NamedTuple):
    """A mixture of MLPs."""

    router: Matrix  # [experts, hidden], packed `exact`
    up: Matrix  # [experts, 2 x inner if gated, hidden]
    down: Matrix  # [experts, hidden, inner]
    routing: Routing
    activation: Activation = "silu"
    gated: bool = True  # as `up` was packed
    up_bias: Tensor | None = None  # each is [experts, that matrix's rows]
    down_bias: Tensor | None = None
    shared: SharedExpert | None = None


class ExpertAdapters(NamedTuple):
    """For a mixture, in a step that has adapters. A matrix without slots has None."""

    slots: Tensor  # each token's, as `Ops.lora` takes them
    router: LoraSlots | None
    stacks: tuple[LoraSlots, LoraSlots] | None  # of `up` and `down`
    shared: tuple[LoraSlots | None, LoraSlots | None] = None, None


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


class Ops(Protocol):
    """A layer's operations, attention aside. Activations are contiguous [tokens, width]."""

    def pack(
        self, weight: Tensor | Quantized | Blocks, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """[outputs, inputs], or a stack of such, as the rest take it. It may be `weight` itself.

        An `exact` matrix is a tensor, and its inputs are never rounded. A backend without kernels
        for `Blocks` packs the plain matrix that they stand for.
        """

    def overwrite(self, matrix: Matrix, weight: Tensor | Quantized | Blocks) -> None:
        """Packs a weight of the same shape and kind in its place, so that graphs stay valid."""

    def unpack(self, matrix: Matrix) -> Tensor | Quantized | Blocks:
        """What was packed. It may share the matrix's memory."""

    def embed(self, weight: Matrix, token_ids: Tensor) -> Tensor:
        """Those rows, in the dtype that the backend gives activations."""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """`residual` is added last, here and below, and may be overwritten with the result."""

    def post_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """norm(x + residual). It may overwrite `residual`."""

    def add_branches(
        self, residual: Tensor, junction: Junction, first: Tensor, second: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """(residual + norm(the branches' sum)) x scale, and then that under each next norm."""

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        """Number by number. It may overwrite `x`. `factors` may be some columns of a wider one."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap x tanh(x / cap). It may overwrite `x`."""

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`activation(norm(x) @ weight.T + bias)`, with the neighbours that a backend may fuse.

        If `gated`, the product's halves (a, b) become activation(a) * b, by default with silu.
        """

    def lora(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        adapters: LoraSlots,
        adapter_slots: Tensor,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`linear`, with each token's matrix updated by the adapter in its slot.

        `adapter_slots` is int32 [tokens], negative for no adapter. Only the device reads it.
        """

    def low_rank(self, x: Tensor, adapters: LoraSlots, adapter_slots: Tensor) -> Tensor:
        """Only what the adapters add to a product or, for a stack, to `linear_by_head`."""

    def linear_by_head(self, x: Tensor, weights: Matrix) -> Tensor:
        """[tokens, heads x inputs] -> [tokens, heads x outputs], for [heads, outputs, inputs]."""

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        slots: Tensor | None = None,
        adapters: ExpertAdapters | None = None,
        router_x: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts, on `norm(x)`. `residual` may be `x`.

        The router reads the same or, if given, `router_x`, with no norm and of any width.
        A negative slot marks padding, whose result may be anything, and need cost nothing.
        """

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
        layout: QkvLayout = PLAIN_QKV,
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and returns the queries.

        `qkv` is [tokens, heads x head size]. `rotation` is float32 [tokens, r]: cosines, then
        sines, for pairs (i, i + r / 2) of a head's first r numbers. The norms are of one kind, with
        no bias, and all have a weight of [head size] or all of [heads, head size]. A negative slot
        marks padding, and stores nothing. The result is [tokens, query heads, head size].
        """

    def absorb_and_store(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: Norm,
        key_weights: Matrix,
    ) -> Tensor:
        """`rope_and_store` for latent attention, with a latent of c numbers and r rotary ones.

        `latents` is [tokens, c + r]: c are normed (RMS), r are rotated, and both are stored.
        `queries` is [tokens, heads x (n + r)]: n are taken into the latent's space by
        `key_weights`, [heads, c, n], and r are rotated. The result is [tokens, heads, c + r].
        Either input may be some columns of a wider tensor.
        """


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


class AttentionBackend(Protocol):
    replayable: bool  # whether it can be captured in a graph

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        """Lays out a step whose tokens are padded to `num_tokens`. Ends the previous `Attend`.

        If `replayed`, a graph that captures the result serves every later plan of that size that
        is as causal.
        """


# One draw of a token. Every field is 32 bits wide, so that an array of them uploads as int32.
DRAW = np.dtype(
    [
        ("row", np.int32),  # of the `SamplerState`
        ("position", np.int32),  # of the token to draw
        ("key_low", np.int32),  # the two halves of the noise's key
        ("key_high", np.int32),
        ("top_k", np.int32),  # 0 keeps all
        ("penalized", np.int32),  # whether the row's `seen` is in use
        ("biased", np.int32),  # whether the row's `bias` is in use
        ("temperature", np.float32),  # 0 is greedy, and then no filter is set
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("repetition_penalty", np.float32),
    ]
)

NO_TOKEN = -1  # drawn when a row's scores hold NaN, or nothing finite


class SamplerState(NamedTuple):
    """A row for each running sequence."""

    seen: Tensor  # int32 [rows, vocab]: 2 x uses in the output + 1 if the prompt has it
    bias: Tensor  # float32 [rows, vocab]
    last_token_ids: Tensor  # int32 [rows]: the latest draw, always a valid id


class Sample(Protocol):
    def __call__(
        self, logits: Tensor, draws: np.ndarray, state: SamplerState, keep_scores: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Draws a token for each row of `logits`, and records it in `state.last_token_ids`.

        Returns the int32 ids and, if `keep_scores`, the float32 logits after penalties, bias and
        temperature.
        """


SampleUploaded: TypeAlias = Callable[
    [Tensor, Tensor, SamplerState, bool], tuple[Tensor, Tensor | None]
]


def upload(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copies to the device, into the start of `out` if given, without waiting for queued work."""
    source = torch.from_numpy(array)
    if device.type == "cuda":
        source = source.pin_memory()
    if out is None:
        return source.to(device, non_blocking=True)
    return out[: len(source)].copy_(source, non_blocking=True)
