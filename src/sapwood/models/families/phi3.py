"""Phi-3: Llama with its projections stored fused, an optional window, and optional partial rope."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Epsilon, Family, Stored, split_rows
from sapwood.models.rope import Rope


class Phi3(Family, kw_only=True):
    rotates_part: ClassVar[bool] = True

    model_type: str = "phi3"
    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Epsilon = 1e-5
    eos_token_id: int | list[int] | None = 32000
    sliding_window: Count | None = None

    def arrange(self, stored: Stored) -> Stored:
        heads, inner = self.heads(), self.intermediate_size
        queries, keys = heads.num_query * heads.size, heads.num_kv * heads.size
        stored = split_rows(stored, "qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
        return split_rows(stored, "gate_up_proj", gate_proj=inner, up_proj=inner)

    def ropes(self) -> tuple[Rope, Rope | None]:
        scaling = self.rope_scaling
        if scaling.get("rope_type") in ("su", "yarn"):  # earlier releases' names for it
            scaling = scaling | {"rope_type": "longrope"}
        return self.read_rope(scaling, self.rope_theta), None

    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers
