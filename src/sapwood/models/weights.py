"""Makes a model's tensors, and keeps the list of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sapwood.kernels.interface import Activation, Norm, Ops
from sapwood.models.linear import EXACT, Kind, Linear, Part, Stack
from sapwood.models.resident import prefer_huge_pages
from sapwood.models.shard import Shard
from sapwood.models.spec import NormKind

# Writes `part.take(the whole tensor)` into a tensor of `part.held_shape`.
Fill = Callable[[Part, Tensor], object]
# What `Ops.pack` gets for a `Linear`, given a function that reads its plain matrix.
Quantize = Callable[[Linear, Callable[[], Tensor]], Any]


def tensors_of(holder: Linear | Stack) -> list[Tensor]:
    """All its numbers, as they lie. Every backend's matrix is a tensor, or a tuple with some."""
    held = holder.tensor if isinstance(holder, Stack) else holder.matrix
    return [held] if isinstance(held, Tensor) else [x for x in held if isinstance(x, Tensor)]


def activation_dtype(ops: Ops, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A backend may keep activations wider than weights."""
    row = ops.pack(torch.zeros(1, 64, dtype=dtype, device=device), exact=True)
    return ops.embed(row, torch.zeros(1, dtype=torch.int32, device=device)).dtype


class Weights:
    """Makes tensors one at a time, so that only one is ever held both plain and packed.

    Each part of a fused matrix is a view of its rows, so every value is written once, in place.
    """

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        fill: Fill,
        quantize: Quantize | None = None,
        shard: Shard | None = None,
    ) -> None:
        self.ops = ops
        self.device = device
        self.dtype = dtype
        self.shard = shard or Shard()
        self.linears: list[Linear] = []
        self.stacks: list[Stack] = []  # norms, biases, a classifier and a tower
        # By a tensor's name. A rank holds none, one or two pieces of it.
        self.holders: dict[str, list[tuple[Linear | Stack, Part]]] = {}
        self.aliases: dict[str, str] = {}  # a tied tensor's other names -> that in `holders`
        self.are_updated = self.are_released = False  # released ones must not be read
        self._fill = fill
        self._quantize = quantize

    def read(self, parts: list[Part], fill: Fill, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor with the rows of those parts."""
        rows = [len(part.rows) for part in parts]
        shape = sum(rows), *parts[0].held_shape[1:]
        whole = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        prefer_huge_pages(whole)
        for part, piece in zip(parts, whole.split(rows), strict=True):
            fill(part, piece)
        return whole

    def plain(self, linear: Linear, fill: Fill) -> Tensor:
        """A new matrix for it, unquantised and unpacked."""
        return linear.shaped(self.read(linear.parts, fill)).contiguous()

    def stack(
        self, rows_by_name: dict[str, int], *columns: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Those tensors, whole, one after another."""
        parts = [Part.whole(name, rows, *columns) for name, rows in rows_by_name.items()]
        return self.stack_parts(parts, dtype)

    def stack_parts(
        self, parts: list[Part], dtype: torch.dtype | None = None, offset: float = 0.0
    ) -> Tensor:
        stack = Stack(parts, self.read(parts, self._fill, dtype), offset)
        # Arithmetic on the meta device would import PyTorch's compiler, which takes seconds.
        if offset and not stack.tensor.is_meta:
            stack.tensor.add_(offset)
        self.add(stack)
        return stack.tensor

    def add(self, holder: Linear | Stack) -> None:
        if isinstance(holder, Stack):
            self.stacks.append(holder)
        else:
            self.linears.append(holder)
        for part in holder.parts:
            self.holders.setdefault(part.name, []).append((holder, part))

    def norm(self, name: str, width: int, eps: float, kind: NormKind = "rms") -> Norm:
        rows = {f"{name}.weight": width}
        if kind == "layer":
            return Norm(self.stack(rows), eps, self.stack({f"{name}.bias": width}), centered=True)
        if kind in ("rms", "layer_unbiased"):
            return Norm(self.stack(rows), eps, centered=kind != "rms")
        # 16 bits would round most of w off 1 + w.
        return Norm(self.stack_parts([Part.whole(f"{name}.weight", width)], torch.float32, 1), eps)

    def linear(
        self,
        kind: Kind,
        *parts: Part,
        has_bias: bool = False,
        gated: bool = False,
        activation: Activation | None = None,
        num_stacked: int | None = None,
        transposed: bool = False,
    ) -> Linear:
        """Those matrices, fused in that order."""
        linear = Linear(self.ops, kind, list(parts), gated, activation, num_stacked, transposed)
        read = partial(self.plain, linear, self._fill)
        weight = read() if self._quantize is None else self._quantize(linear, read)
        linear.matrix = self.ops.pack(weight, gated=gated, exact=kind in EXACT)
        if has_bias:
            linear.bias = self.stack_parts(
                [Part(f"{x.name.removesuffix('weight')}bias", x.shape[:1], x.rows) for x in parts]
            )
        self.add(linear)
        return linear

    def output(self, name: str, outputs: int, inputs: int, has_bias: bool) -> Linear:
        """A projection whose inputs are cut between the ranks, so that their products add up."""
        rank, _, collectives = self.shard
        part = Part(name, (outputs, inputs), range(outputs), self.shard.cut(inputs))
        linear = self.linear("projection", part, has_bias=has_bias)
        linear.join = collectives.sum if collectives else None
        linear.bias = None if rank else linear.bias
        return linear

    def activation_dtype(self) -> torch.dtype:
        return activation_dtype(self.ops, self.device, self.dtype)

    def finish(self) -> None:
        """Lets go of the checkpoint."""
        del self._fill, self._quantize
