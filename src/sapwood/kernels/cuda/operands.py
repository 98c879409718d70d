"""What a product is given, beside its inputs and its matrix."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from sapwood.kernels.interface import Activation


class Ending(NamedTuple):
    """What follows a product."""

    bias: Tensor | None = None  # for a stack of experts, a row for each
    gated: bool = False
    activation: Activation | Literal["gelu_fitted"] | None = None
    residual: Tensor | None = None
    dtype: torch.dtype | None = None  # of the result, where that is not the inputs'

    def result(self, x: Tensor, num_rows: int, num_weight_rows: int) -> Tensor:
        if self.residual is not None:
            return self.residual
        return x.new_empty(num_rows, num_weight_rows // (1 + self.gated), dtype=self.dtype)


class Lists(NamedTuple):
    """Each expert's pairs."""

    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, tokens]
    num_pairs: int

    @property
    def usual_length(self) -> float:
        """The same for all steps between two powers of two, which so share their kernels."""
        num_experts, num_tokens = self.pairs.shape
        return int(next_power_of_2(num_tokens)) * (self.num_pairs // num_tokens) / num_experts

    def max_blocks(self, block_rows: int) -> int:
        """In all the lists. Each one's last may be nearly empty."""
        return min(self.num_pairs, self.num_pairs // block_rows + len(self.counts))
