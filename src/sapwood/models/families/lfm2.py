"""LFM2 and 2.5: a short gated convolution in most layers, and Qwen3's attention in the others."""

from typing import ClassVar, Literal

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Epsilon, Family, Implemented
from sapwood.models.families.hybrid import Taps, with_mixers
from sapwood.models.layer_spec import LayerSpec, ShortConvSpec
from sapwood.models.rope import Positive
from sapwood.models.spec import ArchitectureSpec, Mixture


class Lfm2(Family, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "norm_eps": "rms_norm_eps",
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
    }
    aliases_win: ClassVar[bool] = True
    implemented: ClassVar[Implemented] = {
        "hidden_act": ("silu",),
        "block_use_swiglu": (True,),
        "use_pos_enc": (True,),
    }
    renames: ClassVar[dict[str, str]] = {
        r"\bembedding_norm\.": "norm.",
        r"\.operator_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.([qk])_layernorm\.": r".\1_norm.",
        r"\.feed_forward\.": ".mlp.",
        r"\.expert_bias$": ".gate.e_score_correction_bias",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }

    model_type: str = "lfm2"
    vocab_size: Count = 65536
    hidden_size: Count = 2560
    intermediate_size: Count = 12288
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    max_position_embeddings: Count = 128000
    rope_theta: float | None = 1_000_000.0
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    full_attn_idxs: list[int] | None = None
    conv_bias: bool = False
    conv_L_cache: Taps = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(head_norms=True)

    def layers(self) -> list[LayerSpec]:
        every = range(self.num_hidden_layers)
        attending = every if self.full_attn_idxs is None else self.full_attn_idxs
        kinds = self.layer_types or ["full_attention" if i in attending else "conv" for i in every]
        convolution = ShortConvSpec(self.hidden_size, self.conv_L_cache, self.conv_bias)
        return with_mixers(super().layers(), kinds, conv=convolution)

    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, unit = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // unit) * unit


class Lfm2Moe(Lfm2, kw_only=True):
    model_type: str = "lfm2_moe"
    hidden_size: Count = 2048
    intermediate_size: Count = 7168
    num_dense_layers: Amount = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    use_expert_bias: bool = True
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True

    def mlp_width(self) -> int:
        return self.intermediate_size

    def mixture(self) -> Mixture:
        layers = frozenset(range(self.num_dense_layers, self.num_hidden_layers))
        routing = Routing(
            self.num_experts_per_tok,
            sigmoid=True,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        count, width = self.num_experts, self.moe_intermediate_size
        return Mixture(layers, count, width, routing, biased=self.use_expert_bias)
