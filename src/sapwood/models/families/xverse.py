"""XVERSE: Llama. With `num_experts`, every MLP is routed experts, beside any shared ones."""

from typing import ClassVar

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Family
from sapwood.models.spec import Mixture
from sapwood.protocol.errors import StartupError


class Xverse(Family, kw_only=True):
    renames: ClassVar[dict[str, str]] = {r"\.mlp\.router\.": ".mlp.gate."}

    model_type: str = "xverse"
    max_position_embeddings: Count = 8192
    num_experts: Count | None = None
    num_shared_experts: Amount | None = None
    moe_top_k: Count | None = None
    norm_topk_prob: bool = False

    def mixture(self) -> Mixture | None:
        if self.num_experts is None:
            return None
        if self.moe_top_k is None:
            raise StartupError("the model's config.json has num_experts, but no moe_top_k")
        layers, width = frozenset(range(self.num_hidden_layers)), self.intermediate_size
        routing = Routing(self.moe_top_k, renormalize=self.norm_topk_prob)
        shared_width = width * (self.num_shared_experts or 0)
        return Mixture(layers, self.num_experts, width, routing, shared_width=shared_width)
