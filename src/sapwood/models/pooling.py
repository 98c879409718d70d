"""What a model that does not generate makes of a prompt's final states."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import upload
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.linear import Linear, Part
from sapwood.models.weights import Weights
from sapwood.protocol.plan import Ints, offsets_of, ranges
from sapwood.protocol.recipe import LayerNorm, Mode, Normalize, Stage
from sapwood.protocol.settings import ModelSettings

Transform = Callable[[Tensor], Tensor]


class PromptRows(NamedTuple):
    """Where the pooled tokens of some prompts lie among a step's states."""

    firsts: Ints
    counts: Ints
    starts: Ints  # the first ones' positions in their prompts


class Pool:
    """Makes an embedding, or applies a classifier's layers."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        _, head, inner, _ = config.role
        hidden, num_labels = config.hidden_size, len(config.labels)
        # By name: the outputs, and whether it has a bias.
        layers = {head: (num_labels, False)} if head else {}
        self._between: list[Transform] = []
        if inner:
            layers = {f"{head}.0": (hidden, inner.has_bias), f"{head}.2": (num_labels, True)}
            self._between.append(getattr(torch.nn, inner.activation)())
        if inner and inner.is_normed:
            has_bias = config.spec.norm == "layer"
            self._between.append(_norm(weights, f"{head}.norm", hidden, config.norm_eps, has_bias))
        parts = [Part.whole(f"{name}.weight", count, hidden) for name, (count, _) in layers.items()]
        # These hold only adapters: scores are multiplied out in float32, which no backend does.
        self.linears = [Linear(weights.ops, "exact", [part]) for part in parts]
        self._matrices = [_load(weights, part.name, *part.shape) for part in parts]
        self._biases = [
            _load(weights, f"{name}.bias", count) if has_bias else None
            for name, (count, has_bias) in layers.items()
        ]
        self._pooling = config.recipe.pooling
        self._stages = [_build(stage, weights) for stage in self._pooling.stages]

    def __call__(
        self, states: Tensor, adapter_slots: Tensor | None, prompts: PromptRows | None
    ) -> Tensor:
        """[rows, hidden] -> float32 [prompts, width or labels]. By default a row is a prompt."""
        modes = self._pooling.modes
        if prompts is None:
            x = states.float().repeat(1, len(modes))
        else:
            x = torch.cat([_pool(mode, states, prompts) for mode in modes], dim=1)
        for index, linear in enumerate(self.linears):
            for transform in self._between if index else ():
                x = transform(x)
            y = F.linear(x, self._matrices[index], self._biases[index])
            x = linear.add_updates(x.to(states.dtype), adapter_slots, y)
        for stage in self._stages:
            x = stage(x)
        return x[:, : self._pooling.truncate_dim]


def stage_tensors(config: ModelConfig, settings: ModelSettings) -> dict[str, Tensor]:
    """Those of the modules that follow an embedder's pooling."""
    tensors: dict[str, Tensor] = {}
    for stage in config.recipe.pooling.stages:
        if not isinstance(stage, Normalize):
            tensors |= Checkpoint.of(settings).module_tensors(stage.folder)
    return tensors


def _pool(mode: Mode, states: Tensor, prompts: PromptRows) -> Tensor:
    """[tokens, hidden] -> float32 [prompts, hidden], in a few launches for all the prompts."""
    (firsts, counts, starts), device = prompts, states.device
    if mode in ("cls", "lasttoken"):
        rows = firsts if mode == "cls" else firsts + counts - 1
        return states.index_select(0, upload(rows, device)).float()
    bags = (
        upload(ranges(firsts, counts), device),
        states.float(),
        upload(offsets_of(counts), device),
    )
    if mode in ("max", "mean"):
        return F.embedding_bag(*bags, mode=mode)
    lengths = counts.repeat(counts).astype(float)
    shares = lengths**-0.5
    if mode == "weightedmean":
        shares = ranges(starts + 1, counts) / (
            lengths * (starts.repeat(counts) + (lengths + 1) / 2)
        )
    weights = upload(shares.astype(np.float32), device)
    return F.embedding_bag(*bags, mode="sum", per_sample_weights=weights)


def _build(stage: Stage, weights: Weights) -> Transform:
    if isinstance(stage, Normalize):
        return F.normalize
    if isinstance(stage, LayerNorm):
        return _norm(weights, f"{stage.folder}.norm", stage.dimension)
    name, activate = f"{stage.folder}.linear", getattr(torch.nn, stage.activation)()
    matrix = _load(weights, f"{name}.weight", stage.out_features, stage.in_features)
    bias = _load(weights, f"{name}.bias", stage.out_features) if stage.bias else None
    return lambda x: activate(F.linear(x, matrix, bias))


def _norm(
    weights: Weights, name: str, width: int, eps: float = 1e-5, has_bias: bool = True
) -> Transform:
    scale = _load(weights, f"{name}.weight", width)
    shift = _load(weights, f"{name}.bias", width) if has_bias else None
    return lambda x: F.layer_norm(x, [width], scale, shift, eps)


def _load(weights: Weights, name: str, *shape: int) -> Tensor:
    return weights.stack({name: shape[0]}, *shape[1:], dtype=torch.float32)
