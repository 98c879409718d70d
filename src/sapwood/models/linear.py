"""A model's tensors, each of which knows where in a checkpoint it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from sapwood.kernels.interface import Activation, LoraSlots, Matrix, Norm, Ops

Kind = Literal[
    "projection",  # of attention or an MLP
    "experts",  # a stack of a matrix for each expert
    "heads",  # a stack of a matrix for each head: either half of latent attention's kv_b_proj
    "embedding",  # whose matrix a tied model on one rank also uses as its head
    "head",
    "positions",  # a learned table of them
    "exact",  # routers and the like
]
EXACT: tuple[Kind, ...] = ("positions", "exact")  # never quantised


def is_router(module: str) -> bool:
    return not {"gate", "router"}.isdisjoint(module.split("."))


class Part(NamedTuple):
    """The piece of one of a checkpoint's tensors that this rank holds."""

    name: str  # after the family's renaming, such as "model.layers.0.self_attn.q_proj.weight"
    shape: tuple[int, ...]  # of the whole tensor
    rows: Sequence[int]  # in the order held: a `range`, except in latent attention
    columns: range | None = None  # None: all

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Part":
        return cls(name, shape, range(shape[0]))

    @property
    def held_shape(self) -> tuple[int, ...]:
        return len(self.rows), *(self.shape[1:] if self.columns is None else [len(self.columns)])

    def take(self, whole: Tensor) -> Tensor:
        return self.take_rows(self.take_columns(whole))

    def take_rows(self, x: Tensor) -> Tensor:
        rows = self.rows
        return x[rows.start : rows.stop] if isinstance(rows, range) else x[list(rows)]

    def take_columns(self, x: Tensor) -> Tensor:
        return x if self.columns is None else x[:, self.columns.start : self.columns.stop]


@dataclass(eq=False, slots=True)
class Stack:
    """A plain tensor: the rows of its parts, one after another, plus `offset`."""

    parts: list[Part]
    tensor: Tensor
    offset: float = 0.0


class Update(NamedTuple):
    """An adapter's, which adds up @ down to a module's whole matrix."""

    down: Tensor  # [rank, inputs]; for a table [rank, entries]
    up: Tensor  # [outputs, rank], with the scale multiplied in


@dataclass(eq=False, slots=True)
class Linear:
    """A packed matrix: the rows of its parts, one after another. `Weights.linear` makes it."""

    ops: Ops
    kind: Kind
    parts: list[Part]
    gated: bool = False
    activation: Activation | None = None
    num_stacked: int | None = None  # those rows are cut into so many matrices,
    transposed: bool = False  # and each of these is transposed
    # What follows the product and needs every rank's share of it, such as their sum.
    join: Callable[[Tensor], Tensor] | None = None
    module: str | None = None  # its name to adapters, where its matrix may be another module's
    matrix: Matrix = None
    bias: Tensor | None = None  # where the ranks' products are summed, only rank 0 adds it
    adapters: LoraSlots | None = None
    # A table's `down` is looked up here, [slots, entries, rank], and is the identity in `adapters`.
    entry_downs: Tensor | None = None

    @property
    def modules(self) -> list[str]:
        """The name by which an adapter knows each part."""
        if self.module:
            return [self.module]
        return [part.name.removesuffix(".weight") for part in self.parts]

    @property
    def is_table(self) -> bool:
        """Whether it is stored as [entries, outputs], and its input is an index."""
        return self.kind in ("embedding", "positions")

    def shaped(self, rows: Tensor) -> Tensor:
        """[all parts' rows, inputs] -> a view in the shape that is packed."""
        if self.num_stacked is None:
            return rows
        stack = rows.view(self.num_stacked, -1, rows.shape[1])
        return stack.mT if self.transposed else stack

    def apply(
        self,
        x: Tensor,
        adapter_slots: Tensor | None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """As `Ops.linear`."""
        # Inside a sum over ranks, the residual would be rounded once for each of them.
        fused = residual if self.join is None else None
        if adapter_slots is not None and self.adapters is not None:
            y = self.ops.lora(
                x,
                self.matrix,
                self.bias,
                self.adapters,
                adapter_slots,
                norm=norm,
                gated=self.gated,
                activation=self.activation,
                residual=fused,
            )
        else:
            y = self.ops.linear(
                x,
                self.matrix,
                self.bias,
                norm=norm,
                gated=self.gated,
                activation=self.activation,
                residual=fused,
            )
        if self.join is None:
            return y
        return self.join(y) if residual is None else residual.add_(self.join(y))

    def embed(self, ids: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        x = self.ops.embed(self.matrix, ids)
        if adapter_slots is not None and self.entry_downs is not None:
            # Slot -1 reads the last one, to no effect.
            self.add_updates(self.entry_downs[adapter_slots, ids].to(x.dtype), adapter_slots, x)
        return x

    def add_updates(self, x: Tensor, adapter_slots: Tensor | None, y: Tensor) -> Tensor:
        """In place, to a product of `x` that another operation made. Both may be strided."""
        if adapter_slots is None or self.adapters is None:
            return y
        update = self.ops.low_rank(x.flatten(1).contiguous(), self.adapters, adapter_slots)
        return y.add_(update.view(y.shape))
