"""The part of a layer in which each token is alone: one MLP, or a mixture of them."""

import torch
from torch import Tensor

from sapwood.kernels.interface import Experts, Matrix, Norm
from sapwood.models.config import ModelConfig
from sapwood.models.design import Mixture
from sapwood.models.weights import Weights


class Mlp:
    def __init__(
        self, config: ModelConfig, name: str, width: int, norm: Norm, weights: Weights
    ) -> None:
        hidden, design = config.hidden_size, config.design
        rows = {"gate_proj": width, "up_proj": width} if design.gated else {"up_proj": width}
        self.ops = weights.ops
        self.norm = norm
        self.gated = design.gated
        self.activation = design.activation
        self.up = weights.linear(name, hidden, design.mlp_bias, gated=design.gated, **rows)
        self.down = weights.linear(name, width, design.mlp_bias, down_proj=hidden)

    def expand(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, width]"""
        return self.ops.linear(
            x, *self.up, norm=self.norm, gated=self.gated, activation=self.activation
        )

    def apply(self, x: Tensor, residual: Tensor | None, slots: Tensor | None) -> Tensor:
        return self.ops.linear(self.expand(x), *self.down, residual=residual)


class MixtureMlp:
    def __init__(
        self, config: ModelConfig, mixture: Mixture, name: str, norm: Norm, weights: Weights
    ) -> None:
        hidden, count, width = config.hidden_size, mixture.num_experts, mixture.width
        self.ops = weights.ops
        self.norm = norm
        self.shared = self.shared_gate = None
        if mixture.shared_width:
            self.shared = Mlp(config, f"{name}.shared_experts", mixture.shared_width, norm, weights)
        if mixture.shared_gate:
            gate = {f"{name}.shared_expert_gate.weight": 1}
            self.shared_gate = weights.matrix(gate, hidden, exact=True)

        def of_each_expert(parts: list[str], rows: int, inputs: int) -> Matrix:
            names = (f"{name}.experts.{i}.{part}.weight" for i in range(count) for part in parts)
            stack = weights.stack(dict.fromkeys(names, rows), inputs)
            return weights.pack(stack.view(count, -1, inputs), gated=len(parts) == 2)

        routing = mixture.routing
        if mixture.biased:
            bias = {f"{name}.gate.e_score_correction_bias": count}
            routing = routing._replace(bias=weights.stack(bias, dtype=torch.float32))
        self.experts = Experts(
            weights.matrix({f"{name}.gate.weight": count}, hidden, exact=True),
            of_each_expert(["gate_proj", "up_proj"], width, hidden),
            of_each_expert(["down_proj"], hidden, width),
            routing,
            config.design.activation,
        )

    def apply(self, x: Tensor, residual: Tensor | None, slots: Tensor | None) -> Tensor:
        """`slots` tell padding from tokens. `residual` may be `x`, so the experts read it last."""
        if self.shared is None:
            return self.ops.experts(x, self.experts, norm=self.norm, residual=residual, slots=slots)
        inner = self.shared.expand(x)
        if self.shared_gate is not None:
            inner.mul_(self.ops.linear(x, self.shared_gate, norm=self.norm).sigmoid_())
        x = self.ops.experts(x, self.experts, norm=self.norm, residual=residual, slots=slots)
        return self.ops.linear(inner, *self.shared.down, residual=x)
