"""Qwen3-Next: Qwen3.5 with experts, whose delta rule stores its inputs by key head."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Implemented
from sapwood.models.families.qwen3_5 import Qwen35, Qwen35Moe
from sapwood.models.layer_spec import DeltaSpec
from sapwood.models.rope import Rope
from sapwood.models.spec import Mixture


class Qwen3Next(Qwen35Moe, kw_only=True):
    implemented: ClassVar[Implemented] = Qwen35.implemented

    model_type: str = "qwen3_next"
    vocab_size: Count = 151936
    intermediate_size: Count = 5632
    num_hidden_layers: Count = 48
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1  # the last of each so many layers has experts
    mlp_only_layers: list[int] | None = None

    def delta(self) -> DeltaSpec:
        return super().delta()._replace(interleaved=True)

    def mixture(self) -> Mixture:
        mixture, step = super().mixture(), self.decoder_sparse_step
        layers = frozenset(range(step - 1, self.num_hidden_layers, step))
        routing = mixture.routing._replace(renormalize=self.norm_topk_prob)
        return mixture._replace(layers=layers - set(self.mlp_only_layers or []), routing=routing)

    def ropes(self) -> tuple[Rope, Rope | None]:
        return self.read_rope(self.rope_scaling, self.rope_theta), None
