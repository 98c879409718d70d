"""A layer's weights, as a backend is given them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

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
