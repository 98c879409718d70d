"""The same definitions, with bits that do not depend on a token's neighbours.

PyTorch chooses how to add, and which numbers get its scalar exp, by a tensor's shape and address.
So each token is computed alone, from copies of its rows.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import ExpertAdapters, SamplerState
from sapwood.kernels.reference import sampling
from sapwood.kernels.reference.ops import ReferenceOps

# The arguments of each operation that have a row for each token, by place and by name.
_TOKEN_ARGUMENTS: dict[str, tuple[int | str, ...]] = {
    "norm": (0, 2, "residual"),
    "post_norm": (0, 1),
    "add_branches": (0, 2, 3),
    "soft_cap": (0,),
    "linear": (0, "residual"),
    "lora": (0, 4, "residual"),
    "low_rank": (0, 2),
    "linear_by_head": (0,),
    "experts": (0, "residual", "slots", "adapters", "router_x"),
    "rope_and_store": (0, 1, 3),
    "absorb_and_store": (0, 1, 2, 4),
}


class InvariantOps(ReferenceOps):
    def __init__(self) -> None:
        for name, keys in _TOKEN_ARGUMENTS.items():
            setattr(self, name, _by_token(getattr(ReferenceOps(), name), keys))


def _by_token(operation: Callable[..., Any], keys: tuple[int | str, ...]) -> Callable[..., Any]:
    @wraps(operation)
    def run(*args: Any, **options: Any) -> Any:
        def own(key: int | str, value: Any, token: int) -> Any:
            if key not in keys or value is None:
                return value
            if isinstance(value, ExpertAdapters):
                return value._replace(slots=own(key, value.slots, token))
            return value[token : token + 1].clone()

        results = [
            operation(
                *(own(place, value, token) for place, value in enumerate(args)),
                **{name: own(name, value, token) for name, value in options.items()},
            )
            for token in range(max(1, len(args[0])))
        ]
        if isinstance(results[0], Tensor):
            return torch.cat(results)
        return tuple(map(torch.cat, zip(*results, strict=True)))

    return run


def sample(
    logits: Tensor, draws: np.ndarray, state: SamplerState, keep_scores: bool
) -> tuple[Tensor, Tensor | None]:
    token_ids, scores = zip(
        *(
            sampling.sample(row.clone(), draws[index : index + 1], state, keep_scores)
            for index, row in enumerate(logits.split(1))
        ),
        strict=True,
    )
    return torch.cat(token_ids), torch.cat(scores) if keep_scores else None


def log_softmax(logits: Tensor) -> Tensor:
    """In float32. A GPU's order of sums follows the dtype, and where each row starts."""
    vocab_size = logits.shape[1]
    aligned = F.pad(logits.float(), (0, -vocab_size % 16), value=-torch.inf)
    return aligned.log_softmax(-1)[:, :vocab_size]


def top_indices(values: Tensor, count: int) -> Tensor:
    """Of each float32 row's highest. Ties go to the first, where `topk`'s follow the count."""
    if not count:
        return values.new_empty(len(values), 0, dtype=torch.int64)
    bits = values.view(torch.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long().bitwise_left_shift_(32)
    return keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(count).indices
