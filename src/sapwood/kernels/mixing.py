"""The parts of `Ops.experts` that a backend may leave to its own plain products."""

from functools import partial
from typing import Any

from torch import Tensor

from sapwood.kernels.interface import ExpertAdapters, Experts, LoraSlots, Matrix, Norm, Ops


def shared_output(
    ops: Ops, x: Tensor, experts: Experts, adapters: ExpertAdapters | None, norm: Norm | None = None
) -> Tensor:
    """That of the shared expert, before it is weighed."""
    assert experts.shared is not None

    def product(matrix: Matrix, own: LoraSlots | None, x: Tensor, **options: Any) -> Tensor:
        if adapters is None or own is None:
            return ops.linear(x, matrix, **options)
        return ops.lora(x, matrix, None, own, adapters.slots, **options)

    matrices = zip(experts.shared[:2], adapters.shared if adapters else (None, None), strict=True)
    up, down = (partial(product, *each) for each in matrices)
    return down(up(x, norm=norm, gated=experts.gated, activation=experts.activation))
