"""Qwen2-MoE: Qwen2 with routed experts, beside a shared one that has a gate of its own."""

from typing import ClassVar

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount
from sapwood.models.families.qwen2 import Qwen2
from sapwood.models.spec import ArchitectureSpec, Mixture


class Qwen2Moe(Qwen2, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}
    renames: ClassVar[dict[str, str]] = {r"\.shared_expert\.": ".shared_experts."}

    model_type: str = "qwen2_moe"
    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    sliding_window: Amount | None = 4096  # transformers writes 0 for none
    qkv_bias: bool = True
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    norm_topk_prob: bool = False
    moe_intermediate_size: Count = 1408
    shared_expert_intermediate_size: Count = 5632
    decoder_sparse_step: Count = 1  # the last of each so many layers has experts
    mlp_only_layers: list[int] | None = None

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(qkv_bias=self.qkv_bias)

    def mixture(self) -> Mixture:
        shared_width = self.shared_expert_intermediate_size
        return self.routed()._replace(shared_width=shared_width, shared_gate=True)

    def routed(self) -> Mixture:
        step = self.decoder_sparse_step
        layers = frozenset(range(step - 1, self.num_hidden_layers, step))
        routing = Routing(self.num_experts_per_tok, renormalize=self.norm_topk_prob)
        layers -= set(self.mlp_only_layers or [])
        return Mixture(layers, self.num_experts, self.moe_intermediate_size, routing)

    def window(self) -> int | None:
        return self.sliding_window or None if self.use_sliding_window else None

    def windows(self) -> list[int | None]:
        if self.layer_types is not None:
            return self.windows_by_type(self.layer_types, self.window())
        windowed = range(0, self.max_window_layers, 2)
        return [self.window() if i in windowed else None for i in range(self.num_hidden_layers)]
