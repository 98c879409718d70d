"""MiniCPM3: MiniCPM's scalings, with latent attention."""

from sapwood.models.config_files import Count
from sapwood.models.families.base import Epsilon
from sapwood.models.families.latent import LatentFamily
from sapwood.models.families.minicpm import with_scalings
from sapwood.models.rope import Positive
from sapwood.models.spec import ArchitectureSpec


class MiniCpm3(LatentFamily, kw_only=True):
    model_type: str = "minicpm3"
    vocab_size: Count = 73448
    hidden_size: Count = 2560
    intermediate_size: Count = 6400
    num_hidden_layers: Count = 62
    num_attention_heads: Count = 40
    max_position_embeddings: Count = 32768
    rms_norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    kv_lora_rank: Count = 256
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 64
    qk_rope_head_dim: Count = 32
    v_head_dim: Count | None = None
    rope_interleave: bool | None = False
    scale_emb: Positive = 12.0
    scale_depth: Positive | None = 1.4
    dim_model_base: Positive | None = 256.0

    def spec(self) -> ArchitectureSpec:
        scalings = self.scale_emb, self.scale_depth, self.dim_model_base
        return with_scalings(super().spec(), self, *scalings)
