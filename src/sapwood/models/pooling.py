"""What a model that does not generate makes of a prompt's final states."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.models.linear import Linear, Part
from sapwood.models.roles import Role
from sapwood.models.weights import Weights
from sapwood.protocol.recipe import LayerNorm, Mode, Normalize, Pooling, Stage


class Pool:
    """Makes an embedding, or applies a classifier's layers, with a ReLU between two."""

    def __init__(
        self, role: Role, pooling: Pooling, hidden: int, num_labels: int, weights: Weights
    ) -> None:
        outputs = {role.head: num_labels} if role.head else {}
        if role.has_hidden_layer:
            outputs = {f"{role.head}.0": hidden, f"{role.head}.2": num_labels}
        parts = [Part.whole(f"{name}.weight", count, hidden) for name, count in outputs.items()]
        # These hold only adapters: scores are multiplied out in float32, which no backend does.
        self.linears = [Linear(weights.ops, "exact", [part]) for part in parts]
        self._matrices = [_load(weights, part.name, *part.shape) for part in parts]
        self._biases = [
            _load(weights, f"{name}.bias", count) if role.has_hidden_layer else None
            for name, count in outputs.items()
        ]
        self._pooling = pooling
        self._stages = [_build(stage, weights) for stage in pooling.stages]

    def __call__(
        self, states: Tensor, adapter_slots: Tensor | None, prompts: list[slice] | None
    ) -> Tensor:
        """[rows, hidden] -> float32 [prompts, width or labels]. By default a row is a prompt."""
        modes = self._pooling.modes
        if prompts is None:
            x = states.float().repeat(1, len(modes))
        else:
            each = (states[rows].float() for rows in prompts)
            x = torch.stack([torch.cat([_MODES[mode](own) for mode in modes]) for own in each])
        for index, linear in enumerate(self.linears):
            x = x.relu_() if index else x
            y = F.linear(x, self._matrices[index], self._biases[index])
            x = linear.add_updates(x.to(states.dtype), adapter_slots, y)
        for stage in self._stages:
            x = stage(x)
        return x[:, : self._pooling.truncate_dim]


def _weighted_mean(states: Tensor) -> Tensor:
    places = torch.arange(1, len(states) + 1, dtype=states.dtype, device=states.device)
    return places @ states / places.sum()


# [tokens, hidden] -> [hidden]
_MODES: dict[Mode, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
}


def _build(stage: Stage, weights: Weights) -> Callable[[Tensor], Tensor]:
    if isinstance(stage, Normalize):
        return F.normalize
    if isinstance(stage, LayerNorm):
        name, width = f"{stage.folder}.norm", stage.dimension
        scale, shift = (_load(weights, f"{name}.{kind}", width) for kind in ("weight", "bias"))
        return lambda x: F.layer_norm(x, [width], scale, shift)
    name, activate = f"{stage.folder}.linear", getattr(torch.nn, stage.activation)()
    matrix = _load(weights, f"{name}.weight", stage.out_features, stage.in_features)
    bias = _load(weights, f"{name}.bias", stage.out_features) if stage.bias else None
    return lambda x: activate(F.linear(x, matrix, bias))


def _load(weights: Weights, name: str, *shape: int) -> Tensor:
    return weights.stack({name: shape[0]}, *shape[1:], dtype=torch.float32)
