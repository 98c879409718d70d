"""The part of a layer in which each token is alone: one MLP, or a mixture of them."""

import torch
from torch import Tensor

from sapwood.kernels.interface import ExpertAdapters, Experts, Norm
from sapwood.models.config import ModelConfig
from sapwood.models.linear import Part
from sapwood.models.spec import Mixture
from sapwood.models.weights import Weights


class Mlp:
    def __init__(
        self, config: ModelConfig, name: str, width: int, norm: Norm, weights: Weights
    ) -> None:
        hidden, spec, own = config.hidden_size, config.spec, weights.shard.cut(width)
        projections = ["gate_proj", "up_proj"] if spec.gated else ["up_proj"]
        self.norm = norm
        self.up = weights.linear(
            "projection",
            *(Part(f"{name}.{each}.weight", (width, hidden), own) for each in projections),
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
        self, config: ModelConfig, mixture: Mixture, name: str, norm: Norm, weights: Weights
    ) -> None:
        hidden, count, width = config.hidden_size, mixture.num_experts, mixture.width
        self.ops = weights.ops
        self.norm = norm
        self.collectives = weights.shard.collectives
        self.shared = self.shared_gate = None
        if mixture.shared_width:
            self.shared = Mlp(config, f"{name}.shared_experts", mixture.shared_width, norm, weights)
            self.shared.down.join = None  # one sum over the ranks serves it and the experts
        if mixture.shared_gate:
            gate = Part.whole(f"{name}.shared_expert_gate.weight", 1, hidden)
            self.shared_gate = weights.linear("exact", gate)

        routing = mixture.routing
        if mixture.biased:
            bias = {f"{name}.gate.e_score_correction_bias": count}
            routing = routing._replace(bias=weights.stack(bias, dtype=torch.float32))
        own, experts = weights.shard.cut(width), [f"{name}.experts.{i}" for i in range(count)]
        ups = (f"{each}.{half}_proj.weight" for each in experts for half in ("gate", "up"))
        gate_up = [Part(each, (width, hidden), own) for each in ups]
        down = [Part(f"{x}.down_proj.weight", (hidden, width), range(hidden), own) for x in experts]
        self.router = weights.linear("exact", Part.whole(f"{name}.gate.weight", count, hidden))
        self.gate_up = weights.linear("experts", *gate_up, gated=True, num_stacked=count)
        self.down = weights.linear("experts", *down, num_stacked=count)
        matrices = self.router.matrix, self.gate_up.matrix, self.down.matrix
        self.experts = Experts(*matrices, routing, config.spec.activation)

    def apply(
        self, x: Tensor, residual: Tensor | None, slots: Tensor | None, adapter_slots: Tensor | None
    ) -> Tensor:
        """`slots` tell padding from tokens. `residual` may be `x`, so the experts read it last."""
        shared, collectives = self.shared, self.collectives
        if shared is not None:
            inner = shared.up.apply(x, adapter_slots, self.norm)
            if self.shared_gate is not None:
                inner.mul_(_sigmoid(self.shared_gate.apply(x, adapter_slots, self.norm)))
        fused = residual if collectives is None else None
        adapters = None if adapter_slots is None else self._adapters(adapter_slots)
        y = self.ops.experts(
            x, self.experts, norm=self.norm, residual=fused, slots=slots, adapters=adapters
        )
        if shared is not None:
            y = shared.down.apply(inner, adapter_slots, None, y)
        if collectives is None:
            return y
        return collectives.sum(y) if residual is None else residual.add_(collectives.sum(y))

    def _adapters(self, adapter_slots: Tensor) -> ExpertAdapters:
        gate_up, down = self.gate_up.adapters, self.down.adapters
        stacks = (gate_up, down) if gate_up and down else None
        return ExpertAdapters(adapter_slots, self.router.adapters, stacks)


def _sigmoid(x: Tensor) -> Tensor:
    """On a CPU, PyTorch's own rounds a tensor's last few numbers differently from the rest."""
    return x.sigmoid_() if x.is_cuda else x.neg_().exp_().add_(1).reciprocal_()
