"""MiniMax-M2: Mixtral with sigmoid scores, a balancing bias, and norms that span the heads."""

from typing import Any, ClassVar

from sapwood.kernels.interface import Heads, Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Family, Implemented
from sapwood.models.families.mixtral import Mixtral
from sapwood.models.rope import Rope
from sapwood.models.spec import ArchitectureSpec, Mixture


class MiniMaxM2(Family, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    implemented: ClassVar[Implemented] = {
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
        "sliding_window": (None,),
    }
    renames: ClassVar[dict[str, str]] = Mixtral.renames | {r"\.mlp\.(?=e_score)": ".mlp.gate."}
    rotates_part: ClassVar[bool] = True
    trained_dtype: ClassVar[str | None] = "bfloat16"  # which its published configs leave out

    model_type: str = "minimax_m2"
    vocab_size: Count = 200064
    hidden_size: Count = 3072
    intermediate_size: Count = 1536
    num_hidden_layers: Count = 62
    num_attention_heads: Count = 48
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    eos_token_id: int | list[int] | None = 200020
    max_position_embeddings: Count = 196608
    rope_theta: float | None = 5_000_000.0
    rotary_dim: Count | None = None
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """A config that its own code saved again has Mixtral's EOS, which here is ordinary text."""
        is_stale = raw.get("eos_token_id") == 2
        return super().respell(raw | {"eos_token_id": 200020} if is_stale else raw)

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(joint_norms=True)

    def mixture(self) -> Mixture:
        layers = frozenset(range(self.num_hidden_layers))
        routing = Routing(self.num_experts_per_tok, sigmoid=True, renormalize=True)
        count, width = self.num_local_experts, self.intermediate_size
        return Mixture(layers, count, width, routing, biased=True)

    def read_rope(
        self, scaling: dict[str, Any], theta: float | None, heads: Heads | None = None
    ) -> Rope:
        if self.rotary_dim and self.partial_rotary_factor is None:
            scaling = {"partial_rotary_factor": self.rotary_dim / self.heads().size} | scaling
        return super().read_rope(scaling, theta, heads)
