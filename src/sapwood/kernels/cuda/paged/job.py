"""One layer's attention, as each of its kernels takes it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sapwood.kernels.interface import LayerCache

LOG2_E = tl.constexpr(1.4426950408889634)
# Stands for a maximum of no scores: unlike -inf, it can be subtracted from -inf.
NO_SCORE = tl.constexpr(-1e30)
# A part's log weight fills 16 bytes, so that a thread loads it just as it loads its values.
# Otherwise Triton lays the two out differently, and passes every weight through shared memory.
WEIGHT_COPIES = tl.constexpr(4)
# From this size of values on, parts and the layout are *kept* in L2. Heads of 64 lost by it.
MIN_KEPT_SIZE = tl.constexpr(128)


class Parts(NamedTuple):
    """Far more keys pass through L2 before the merge than it holds. So kept parts are rounded
    as results are, and stored to be evicted last. The merge's loads let them go.
    """

    mixed: Tensor  # [parts, heads, value size]
    log_weights: Tensor  # float32

    @staticmethod
    def new(like: Tensor, num_parts: int, num_heads: int, size: int) -> "Parts":
        dtype = like.dtype if size >= MIN_KEPT_SIZE.value else torch.float32
        mixed = like.new_empty(num_parts or 1, num_heads, size, dtype=dtype)
        shape = len(mixed), num_heads, WEIGHT_COPIES.value
        return Parts(mixed, like.new_empty(shape, dtype=torch.float32))


@dataclass(frozen=True)
class JobGeometry:
    """What a kernel is compiled for.

    Its fields become `constexpr`, since Triton takes no plain number inside a tuple.
    """

    num_kv: int  # the groups of query heads. A tile runs once for each.
    group: int
    key_size: int
    value_size: int
    row_heads: int  # from one token's queries, or results, to the next one's
    latent: bool  # whether a key begins with its value. The cache then has one head.
    table_width: int
    windowed: bool
    gates_token_stride: int
    gates_head_stride: int
    keeps: bool

    def __post_init__(self) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


class AttendJob(NamedTuple):
    """`queries` and `out` may be some heads of wider tensors.

    Sinks and gates are applied by whoever writes a result: a WHOLE tile, or else the merge.
    """

    layout: Tensor
    queries: Tensor
    cache: LayerCache
    out: Tensor
    parts: Parts
    scale: float
    soft_cap: float | None = None
    column: int = 0
    sinks: Tensor | None = None
    gates: Tensor | None = None
    table_width: int = 1
    windowed: bool = False

    @property
    def arguments(self) -> tuple[object, ...]:
        """Those that follow the cache. The cap is that of scores before they are scaled."""
        cap = None if self.soft_cap is None else self.soft_cap / self.scale
        column = self.column if self.table_width > 1 else None
        return self.out, *self.parts, self.scale * LOG2_E.value, cap, column, self.sinks, self.gates

    @property
    def gate_strides(self) -> tuple[int, int]:
        """Of tokens and of heads."""
        return (0, 0) if self.gates is None else (self.gates.stride(0), self.gates.stride(1))

    def geometry(self, num_kv: int) -> dict[str, Any]:
        """The fields of `JobGeometry`."""
        _, num_heads, key_size = self.queries.shape
        return {
            "num_kv": num_kv,
            "group": num_heads // num_kv,
            "key_size": key_size,
            "value_size": self.out.shape[2],
            "row_heads": self.queries.stride(0) // key_size,
            "latent": self.cache.keys.shape[3] < key_size,
            "table_width": self.table_width,
            "keeps": self.out.shape[2] >= MIN_KEPT_SIZE.value,
            "windowed": self.windowed,
            "gates_token_stride": self.gate_strides[0],
            "gates_head_stride": self.gate_strides[1],
        }
