"""DeepSeek-V3's way to choose experts, for the families that borrow nothing else of it."""

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Family
from sapwood.models.rope import Positive


class BalancedExperts(Family, kw_only=True):
    num_experts_per_tok: Count = 8
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True
    n_group: Count = 1
    topk_group: Count = 1

    def routing(self) -> Routing:
        return Routing(
            self.num_experts_per_tok,
            sigmoid=True,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            num_groups=self.n_group,
            num_chosen_groups=self.topk_group,
            num_group_scores=2,
        )
