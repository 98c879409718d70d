"""GLM-4.5 to 4.7: DeepSeek-V3's experts, and plain attention with rope on half of each head."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.balanced import BalancedExperts
from sapwood.models.families.base import Amount, Epsilon, Stored, without_drafts
from sapwood.models.spec import ArchitectureSpec, Mixture


class Glm4Moe(BalancedExperts, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    rotates_part: ClassVar[bool] = True

    model_type: str = "glm4_moe"
    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: Count = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Epsilon = 1e-5
    eos_token_id: int | list[int] | None = None
    max_position_embeddings: Count = 131072
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Amount = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_shared_experts: Amount = 1
    num_nextn_predict_layers: Amount = 1

    def num_mtp_layers(self) -> int:
        return self.num_nextn_predict_layers

    def arrange(self, stored: Stored) -> Stored:
        return without_drafts(stored, self.num_hidden_layers, self.num_nextn_predict_layers)

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(qkv_bias=self.attention_bias, head_norms=self.use_qk_norm)

    def mixture(self) -> Mixture:
        layers = frozenset(range(self.first_k_dense_replace, self.num_hidden_layers))
        count, width = self.n_routed_experts, self.moe_intermediate_size
        shared_width = width * self.n_shared_experts
        return Mixture(layers, count, width, self.routing(), biased=True, shared_width=shared_width)
