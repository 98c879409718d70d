"""Gemma: GELU, norms that store their weight less 1, and embeddings scaled up."""

from sapwood.models.config_files import Count
from sapwood.models.families.base import Family
from sapwood.models.spec import ArchitectureSpec


class Gemma(Family, kw_only=True):
    model_type: str = "gemma"
    vocab_size: Count = 256000
    hidden_size: Count = 3072
    intermediate_size: Count = 24576
    num_hidden_layers: Count = 28
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    head_dim: Count | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    attention_bias: bool = False

    def spec(self) -> ArchitectureSpec:
        spec = super().spec()
        return spec._replace(
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            norm="rms_plus_one",
            # The first releases say "gelu", but were trained with its approximation.
            activation="gelu_tanh" if spec.activation == "gelu" else spec.activation,
            embedding_scale=self.hidden_size**0.5,
        )
