"""The part of a layer in which each token is alone: one MLP, or a mixture of them."""

from functools import partial

import torch
from torch import Tensor

from sapwood.kernels.interface import ExpertAdapters, Experts, Norm, Routing, SharedExpert
from sapwood.models.config import ModelConfig
from sapwood.models.linear import Linear, Part
from sapwood.models.spec import Mixture
from sapwood.models.weights import Weights


class Mlp:
    def __init__(
        self, config: ModelConfig, name: str, width: int, norm: Norm | None, weights: Weights
    ) -> None:
        hidden, spec, own = config.hidden_size, config.spec, weights.shard.cut(width)
        self.norm = norm
        self.up = weights.linear(
            "projection",
            *(Part(f"{name}.{each}.weight", (width, hidden), own) for each in _ups(spec.gated)),
            has_bias=spec.mlp_bias,
            gated=spec.gated,
            activation=spec.activation,
        )
        self.down = weights.output(f"{name}.down_proj.weight", hidden, width, spec.mlp_bias)

    def apply(
        self, x: Tensor, residual: Tensor | None, slots: Tensor | None, adapter_slots: Tensor | None
    ) -> Tensor:
        inner = self.up.apply(x, adapter_slots, self.norm)
        return self.down.apply(inner, adapter_slots, None, residual)


class MixtureMlp:
    """Every rank has its share of every expert's width, so all do equal work on any routing."""

    def __init__(
        self, config: ModelConfig, mixture: Mixture, name: str, norm: Norm | None, weights: Weights
    ) -> None:
        hidden, spec, count = config.hidden_size, config.spec, mixture.num_experts
        self.ops = weights.ops
        self.norm = norm
        self.collectives = weights.shard.collectives
        gates = [Part.whole(f"{name}.gate.weight", count, hidden)]
        if mixture.shared_gate:
            gates.append(Part.whole(f"{name}.shared_expert_gate.weight", 1, hidden))
        self.router = weights.linear("exact", *gates)
        self.latent = None
        if mixture.latent_width:
            self.latent = _latent_projections(config, name, mixture.latent_width, weights)
        self.up, self.down = _stacks(config, mixture, name, weights)
        self.shared = shared = None
        if mixture.shared_width:
            self.shared = Mlp(config, f"{name}.shared_experts", mixture.shared_width, None, weights)
            self.shared.down.join = None  # one sum over the ranks serves it and the experts
            if not (self.latent or spec.mlp_bias):
                up, down = self.shared.up.matrix, self.shared.down.matrix
                shared = SharedExpert(up, down, mixture.shared_gate)
        matrices = self.router.matrix, self.up.matrix, self.down.matrix
        routing = _routing(mixture, name, weights)
        up_bias, down_bias = (
            None if each.bias is None else each.bias.view(count, -1)
            for each in (self.up, self.down)
        )
        self.experts = Experts(
            *matrices, routing, spec.activation, spec.gated, up_bias, down_bias, shared
        )

    def apply(
        self,
        x: Tensor,
        residual: Tensor | None,
        slots: Tensor | None,
        adapter_slots: Tensor | None,
        router_x: Tensor | None = None,
    ) -> Tensor:
        """`slots` tell padding from tokens. `residual` may be `x`. The rest is as `Ops.experts`."""
        collectives, norm = self.collectives, self.norm
        adapters = None if adapter_slots is None else self._adapters(adapter_slots)
        mix = partial(self.ops.experts, slots=slots, adapters=adapters)
        y = residual if collectives is None else None
        if self.latent or (self.shared and not self.experts.shared):
            x, norm = x if norm is None else self.ops.norm(x, norm), None
        if self.latent:
            narrow, widen = self.latent
            mixed = mix(narrow.apply(x, adapter_slots), self.experts, router_x=x)
            y = widen.apply(mixed, adapter_slots, None, y)
        else:
            y = mix(x, self.experts, norm=norm, residual=y, router_x=router_x)
        if self.shared and not self.experts.shared:
            y = self.shared.apply(x, y, slots, adapter_slots)
        if collectives is None:
            return y
        return collectives.sum(y) if residual is None else residual.add_(collectives.sum(y))

    def _adapters(self, adapter_slots: Tensor) -> ExpertAdapters:
        up, down, shared = self.up.adapters, self.down.adapters, self.shared
        return ExpertAdapters(
            *(adapter_slots, self.router.adapters, (up, down) if up and down else None),
            (shared.up.adapters, shared.down.adapters) if shared else (None, None),
        )


def _ups(gated: bool) -> list[str]:
    return ["gate_proj", "up_proj"] if gated else ["up_proj"]


def _stacks(
    config: ModelConfig, mixture: Mixture, name: str, weights: Weights
) -> tuple[Linear, Linear]:
    count, width, gated = mixture.num_experts, mixture.width, config.spec.gated
    outer, own = mixture.latent_width or config.hidden_size, weights.shard.cut(width)
    experts = [f"{name}.experts.{index}" for index in range(count)]
    ups = (Part(f"{x}.{up}.weight", (width, outer), own) for x in experts for up in _ups(gated))
    downs = (Part(f"{x}.down_proj.weight", (outer, width), range(outer), own) for x in experts)
    stack = partial(weights.linear, "experts", has_bias=mixture.has_biases, num_stacked=count)
    up, down = stack(*ups, gated=gated), stack(*downs)
    down.bias = None if weights.shard.rank else down.bias
    return up, down


def _latent_projections(
    config: ModelConfig, name: str, width: int, weights: Weights
) -> tuple[Linear, Linear]:
    """Every rank has both whole, and widens its own part of the sum."""
    hidden, has_bias = config.hidden_size, config.spec.mlp_bias
    narrow, widen = (
        weights.linear("projection", part, has_bias=has_bias)
        for part in (
            Part.whole(f"{name}.fc1_latent_proj.weight", width, hidden),
            Part.whole(f"{name}.fc2_latent_proj.weight", hidden, width),
        )
    )
    widen.bias = None if weights.shard.rank else widen.bias
    return narrow, widen


def _routing(mixture: Mixture, name: str, weights: Weights) -> Routing:
    def learned(is_there: bool, suffix: str) -> Tensor | None:
        rows = {f"{name}.gate.{suffix}": mixture.num_experts}
        return weights.stack(rows, dtype=torch.float32) if is_there else None

    return mixture.routing._replace(
        bias=learned(mixture.biased, "e_score_correction_bias"),
        logit_bias=learned(mixture.has_biases, "bias"),
        expert_scales=learned(mixture.has_scales, "per_expert_scale"),
    )
