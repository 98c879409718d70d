"""GLM-4.5 to 4.7: DeepSeek-V3's experts, and plain attention with rope on half of each head."""

from typing import ClassVar

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Epsilon, Family, Stored, without_drafts
from sapwood.models.rope import Positive
from sapwood.models.spec import ArchitectureSpec, Mixture


class Glm4Moe(Family, kw_only=True):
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
    num_experts_per_tok: Count = 8
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True
    n_group: Count = 1
    topk_group: Count = 1
    num_nextn_predict_layers: Amount = 1

    def arrange(self, stored: Stored) -> Stored:
        return without_drafts(stored, self.num_hidden_layers, self.num_nextn_predict_layers)

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(qkv_bias=self.attention_bias, head_norms=self.use_qk_norm)

    def mixture(self) -> Mixture:
        layers = frozenset(range(self.first_k_dense_replace, self.num_hidden_layers))
        routing = Routing(
            self.num_experts_per_tok,
            sigmoid=True,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            num_groups=self.n_group,
            num_chosen_groups=self.topk_group,
            num_group_scores=2,
        )
        count, width = self.n_routed_experts, self.moe_intermediate_size
        shared_width = width * self.n_shared_experts
        return Mixture(layers, count, width, routing, biased=True, shared_width=shared_width)
