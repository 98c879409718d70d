"""DeepSeek-V3: V2 with experts scored by a sigmoid, and chosen with a bias that balances them."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Implemented, Stored, without_drafts
from sapwood.models.families.deepseek_v2 import DeepseekV2
from sapwood.models.rope import Positive
from sapwood.models.spec import Mixture


class DeepseekV3(DeepseekV2, kw_only=True):
    implemented: ClassVar[Implemented] = DeepseekV2.implemented | {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "norm_topk_prob": (True, False, None),
    }

    model_type: str = "deepseek_v3"
    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    eos_token_id: int | list[int] | None = 1
    first_k_dense_replace: Amount = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Amount | None = 1
    num_experts_per_tok: Count = 8
    routed_scaling_factor: Positive = 2.5
    norm_topk_prob: bool | None = True
    topk_method: str = "noaux_tc"
    n_group: Count | None = 8
    topk_group: Count | None = 4
    num_nextn_predict_layers: Amount = 1

    def num_mtp_layers(self) -> int:
        return self.num_nextn_predict_layers

    def arrange(self, stored: Stored) -> Stored:
        return without_drafts(stored, self.num_hidden_layers, self.num_nextn_predict_layers)

    def mixture(self) -> Mixture:
        mixture = super().mixture()
        routing = mixture.routing._replace(
            sigmoid=True, renormalize=bool(self.norm_topk_prob), num_group_scores=2
        )
        return mixture._replace(routing=routing, biased=True)
