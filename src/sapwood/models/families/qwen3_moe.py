"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's routed experts without the shared one."""

from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount
from sapwood.models.families.qwen2_moe import Qwen2Moe
from sapwood.models.spec import ArchitectureSpec, Mixture


class Qwen3Moe(Qwen2Moe, kw_only=True):
    model_type: str = "qwen3_moe"
    intermediate_size: Count = 6144
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 4
    attention_bias: bool = False
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    shared_expert_intermediate_size: Amount = 0  # never read, but Qwen3-Coder states it

    def spec(self) -> ArchitectureSpec:
        spec, bias = super().spec(), self.attention_bias
        return spec._replace(qkv_bias=bias, output_bias=bias, head_norms=True)

    def mixture(self) -> Mixture:
        return self.routed()

    def windows(self) -> list[int | None]:
        return [self.window()] * self.num_hidden_layers
