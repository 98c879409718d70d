"""StableLM: layer norms, and rope on a part of each head. The MLP may run beside attention."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Epsilon, Family
from sapwood.models.spec import ArchitectureSpec


class StableLm(Family, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"layer_norm_eps": "rms_norm_eps"}
    renames: ClassVar[dict[str, str]] = {r"\.([qk])_layernorm\.": r".\1_norm."}
    rotates_part: ClassVar[bool] = True

    model_type: str = "stablelm"
    vocab_size: Count = 50304
    hidden_size: Count = 2560
    intermediate_size: Count = 6912
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 4096
    rms_norm_eps: Epsilon = 1e-5
    eos_token_id: int | list[int] | None = 0
    partial_rotary_factor: float | None = 0.25
    use_qkv_bias: bool = False
    qk_layernorm: bool = False
    use_parallel_residual: bool = False

    def spec(self) -> ArchitectureSpec:
        spec = super().spec()
        return spec._replace(
            norm="layer",
            qkv_bias=self.use_qkv_bias,
            head_norms=self.qk_layernorm,
            parallel=self.use_parallel_residual,
        )
