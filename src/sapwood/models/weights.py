"""Makes a model's tensors. Every matrix passes through `Weights.pack` on its way to the backend."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.interface import Matrix, Norm, Ops
from sapwood.models.design import NormKind


class Linear(NamedTuple):
    weight: Matrix
    bias: Tensor | None


class Weights:
    """Makes tensors one at a time, so that only one is ever held both plain and packed.

    `fill` writes a tensor, given its name in a checkpoint. Each part of a fused matrix is a view
    of its rows, so every value is written once, in place.
    """

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        fill: Callable[[str, Tensor], object],
    ) -> None:
        self.ops = ops
        self._device = device
        self._dtype = dtype
        self._fill = fill

    def stack(
        self, rows_by_name: dict[str, int], *columns: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        rows = list(rows_by_name.values())
        whole = torch.empty(sum(rows), *columns, device=self._device, dtype=dtype or self._dtype)
        for name, part in zip(rows_by_name, whole.split(rows), strict=True):
            self._fill(name, part)
        return whole

    def pack(self, weight: Tensor, *, gated: bool = False, exact: bool = False) -> Matrix:
        return self.ops.pack(weight.contiguous(), gated=gated, exact=exact)

    def matrix(
        self, rows_by_name: dict[str, int], inputs: int, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        return self.pack(self.stack(rows_by_name, inputs), gated=gated, exact=exact)

    def linear(
        self, prefix: str, inputs: int, has_bias: bool, *, gated: bool = False, **outputs: int
    ) -> Linear:
        """The projections named by the other keywords, fused in that order."""
        weights = {f"{prefix}.{name}.weight": rows for name, rows in outputs.items()}
        biases = {f"{prefix}.{name}.bias": rows for name, rows in outputs.items()}
        matrix = self.matrix(weights, inputs, gated=gated)
        return Linear(matrix, self.stack(biases) if has_bias else None)

    def norm(self, name: str, width: int, eps: float, kind: NormKind = "rms") -> Norm:
        rows = {f"{name}.weight": width}
        if kind == "layer":
            return Norm(self.stack(rows), eps, self.stack({f"{name}.bias": width}), centered=True)
        if kind == "rms":
            return Norm(self.stack(rows), eps)
        weight = self.stack(rows, dtype=torch.float32)  # 16 bits would round most of w off 1 + w
        # Arithmetic on the meta device would import PyTorch's compiler, which takes seconds.
        return Norm(weight if weight.is_meta else weight.add_(1), eps)
