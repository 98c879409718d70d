"""GLM-4.7-Flash: a small DeepSeek-V3, whose config may list the layers that have experts."""

from typing import ClassVar, Literal

from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Epsilon
from sapwood.models.families.deepseek_v3 import DeepseekV3
from sapwood.models.rope import Positive
from sapwood.models.spec import Mixture


class Glm4MoeLite(DeepseekV3, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "n_routed_experts"}

    model_type: str = "glm4_moe_lite"
    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: Count = 47
    num_attention_heads: Count = 20
    rms_norm_eps: Epsilon = 1e-5
    max_position_embeddings: Count = 202752
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count | None = 256
    first_k_dense_replace: Amount = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    routed_scaling_factor: Positive = 1.8
    n_group: Count | None = 1
    topk_group: Count | None = 1

    def mixture(self) -> Mixture:
        if self.mlp_layer_types is None:
            return super().mixture()
        kinds = enumerate(self.mlp_layer_types[: self.num_hidden_layers])
        layers = frozenset(index for index, kind in kinds if kind == "sparse")
        return super().mixture()._replace(layers=layers)
