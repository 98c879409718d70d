"""Nemotron-H, Nano 2 and Nemotron 3: a layer is one of Mamba-2, attention, an MLP or experts."""

import math
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from sapwood.models.config_files import Count, convert
from sapwood.models.families.balanced import BalancedExperts
from sapwood.models.families.base import Epsilon, Implemented, Stored, rename
from sapwood.models.families.hybrid import Taps, check_multiple, with_mixers
from sapwood.models.layer_spec import LayerSpec, SsdSpec
from sapwood.models.rope import NoRope, Rope
from sapwood.models.spec import ArchitectureSpec, Mixture

_Pattern = Annotated[str, Meta(pattern=r"^[-M*E]+\Z")]
_Kind = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
_LETTERS: dict[str, _Kind] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class NemotronH(BalancedExperts, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "layer_types": "layers_block_type",
        "layer_norm_epsilon": "rms_norm_eps",
        "mlp_hidden_act": "hidden_act",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
    }
    aliases_win: ClassVar[bool] = True
    implemented: ClassVar[Implemented] = {
        "mamba_hidden_act": ("silu", "swish"),
        "sliding_window": (None,),
        "block_configs": (None,),  # of a model whose layers differ in width
        "n_shared_experts": (1,),
    }
    renames: ClassVar[dict[str, str]] = {
        r"^backbone\.": "model.",
        r"\bembeddings?\.": "embed_tokens.",
        r"\bnorm_f\.": "norm.",
        r"\.mixer\.(?=[qkvo]_proj)": ".self_attn.",
        r"\.mixer\.(?=up_proj|down_proj|gate|(shared_)?experts|fc[12]_latent)": ".mlp.",
        r"\.mixer\.": ".mamba.",
    }
    unused: ClassVar[tuple[str, ...]] = ("mtp.",)  # layers that draft tokens

    model_type: str = "nemotron_h"
    vocab_size: Count = 131072
    intermediate_size: Count = 21504
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    hidden_act: str = "relu2"
    rms_norm_eps: Epsilon = 1e-5
    max_position_embeddings: Count = 4096
    layers_block_type: list[_Kind] | None = None
    hybrid_override_pattern: _Pattern = "ME*-"
    attention_bias: bool = False
    mlp_bias: bool = False
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: Taps = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: tuple[float, float] | None = None
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers leaves the number of layers out."""
        fields = super().respell(raw)
        return {"num_hidden_layers": len(convert(fields, cls).kinds())} | fields

    def kinds(self) -> list[_Kind]:
        return self.layers_block_type or [_LETTERS[each] for each in self.hybrid_override_pattern]

    def arrange(self, stored: Stored) -> Stored:
        """A layer's one norm is named for the half that follows it."""
        mlps = "|".join(str(i) for i, kind in enumerate(self.kinds()) if kind in ("mlp", "moe"))
        norms = {
            rf"(layers\.({mlps}))\.norm\.": r"\1.post_attention_layernorm.",
            r"(layers\.\d+)\.norm\.": r"\1.input_layernorm.",
        }
        return rename(super().arrange(stored), norms)

    def spec(self) -> ArchitectureSpec:
        spec, bias = super().spec(), self.attention_bias
        return spec._replace(qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias, gated=False)

    def layers(self) -> list[LayerSpec]:
        check_multiple(self, "mamba_num_heads", "n_groups")
        ssd = SsdSpec(
            self.mamba_num_heads,
            self.mamba_head_dim,
            self.n_groups,
            self.ssm_state_size,
            self.conv_kernel,
            self.use_bias,
            self.use_conv_bias,
            self.time_step_limit or (0.0, math.inf),
        )
        mixers = {"mamba": ssd, "linear_attention": ssd, "mlp": None, "moe": None}
        layers = with_mixers(super().layers(), self.kinds(), **mixers)
        return [LayerSpec(layer.mixer) if layer.mixer else layer for layer in layers]

    def mixture(self) -> Mixture | None:
        if not (layers := frozenset(i for i, kind in enumerate(self.kinds()) if kind == "moe")):
            return None
        return Mixture(
            layers,
            self.n_routed_experts,
            self.moe_intermediate_size,
            self.routing(),
            biased=True,
            shared_width=self.moe_shared_expert_intermediate_size,
            latent_width=self.moe_latent_size or 0,
        )

    def ropes(self) -> tuple[Rope, Rope | None]:
        return NoRope(head_size=0, max_position_embeddings=self.max_position_embeddings), None
