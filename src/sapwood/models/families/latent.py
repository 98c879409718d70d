"""The keys that the families with latent attention have in common."""

from typing import ClassVar

from sapwood.kernels.interface import Heads
from sapwood.models.config_files import Count
from sapwood.models.families.base import Family, Implemented
from sapwood.models.spec import Latent


class LatentFamily(Family, kw_only=True):
    implemented: ClassVar[Implemented] = {"attention_bias": (False,), "mlp_bias": (False,)}

    kv_lora_rank: Count = 512
    q_lora_rank: Count | None = 1536
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count | None = 128
    rope_interleave: bool | None = True

    def latent(self) -> Latent:
        return Latent(
            self.kv_lora_rank,
            self.q_lora_rank,
            self.qk_nope_head_dim,
            self.qk_rope_head_dim,
            self.v_head_dim or self.hidden_size // self.num_attention_heads,
            bool(self.rope_interleave),
        )

    def heads(self) -> Heads:
        rank = self.kv_lora_rank
        return Heads(self.num_attention_heads, 1, rank + self.qk_rope_head_dim, latent=rank)

    def score_scales(self) -> list[float]:
        rope, _ = self.ropes()
        scale = rope.latent_sharpness() / (self.qk_nope_head_dim + self.qk_rope_head_dim) ** 0.5
        return [scale] * self.num_hidden_layers
