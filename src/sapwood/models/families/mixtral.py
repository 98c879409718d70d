"""Mixtral: Mistral with routed experts in every layer."""

from typing import ClassVar

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Epsilon
from sapwood.models.families.mistral import Mistral
from sapwood.models.spec import Mixture


class Mixtral(Mistral, kw_only=True):
    renames: ClassVar[dict[str, str]] = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }

    model_type: str = "mixtral"
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 1_000_000.0
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def mixture(self) -> Mixture:
        layers = frozenset(range(self.num_hidden_layers))
        routing = Routing(self.num_experts_per_tok, renormalize=True)
        return Mixture(layers, self.num_local_experts, self.intermediate_size, routing)
