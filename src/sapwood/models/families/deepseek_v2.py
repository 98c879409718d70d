"""DeepSeek-V2: latent attention; after some dense layers, routed experts beside shared ones."""

from typing import ClassVar

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Implemented
from sapwood.models.families.latent import LatentFamily
from sapwood.models.rope import Positive
from sapwood.models.spec import Mixture


class DeepseekV2(LatentFamily, kw_only=True):
    implemented: ClassVar[Implemented] = LatentFamily.implemented | {
        "moe_layer_freq": (1,),
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False, None),
    }

    model_type: str = "deepseek_v2"
    vocab_size: Count = 102400
    first_k_dense_replace: Amount = 0
    moe_intermediate_size: Count = 1407
    n_routed_experts: Count = 64
    n_shared_experts: Amount | None = 2
    num_experts_per_tok: Count
    routed_scaling_factor: Positive = 1.0
    topk_method: str = "greedy"
    n_group: Count | None = None
    topk_group: Count | None = None

    def mixture(self) -> Mixture:
        layers = frozenset(range(self.first_k_dense_replace, self.num_hidden_layers))
        routing = Routing(self.num_experts_per_tok, scale=self.routed_scaling_factor)
        if self.topk_method != "greedy":
            routing = routing._replace(
                num_groups=self.n_group or 1, num_chosen_groups=self.topk_group or 1
            )
        width = self.moe_intermediate_size
        shared_width = width * (self.n_shared_experts or 0)
        return Mixture(layers, self.n_routed_experts, width, routing, shared_width=shared_width)
