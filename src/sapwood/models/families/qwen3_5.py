"""Qwen3.5, 3.6 and 3.8: a gated delta rule in most layers, and gated attention in the others."""

from typing import TYPE_CHECKING, ClassVar, Literal

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Family, Implemented, Stored
from sapwood.models.families.hybrid import Taps, check_multiple, with_mixers
from sapwood.models.layer_spec import AttentionSpec, DeltaSpec, LayerSpec
from sapwood.models.rope import Rope
from sapwood.models.spec import ArchitectureSpec, Mixture

if TYPE_CHECKING:
    from torch import Tensor


class Qwen35(Family, kw_only=True):
    nests: ClassVar[bool] = True
    implemented: ClassVar[Implemented] = {
        "hidden_act": ("silu", "swish"),  # it follows the convolution too
        "output_gate_type": ("swish", "silu", None),  # of the delta rule
        "attn_output_gate": (True,),
    }
    renames: ClassVar[dict[str, str]] = {
        r"^(model\.)?(language_model\.)+": "model.",
        r"\.shared_expert\.": ".shared_experts.",
    }
    # A draft head, which is read apart, and the tower of one that is served as a text model.
    unused: ClassVar[tuple[str, ...]] = (
        "mtp.",
        "model.visual.",
        "visual.",
        "model.language_model.visual.",
    )
    rotates_part: ClassVar[bool] = True
    trained_dtype: ClassVar[str | None] = "bfloat16"

    model_type: str = "qwen3_5_text"
    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    eos_token_id: int | list[int] | None = None
    max_position_embeddings: Count = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Taps = 4
    mtp_num_hidden_layers: Amount = 1  # Qwen3-Next has one, and does not say so

    def num_mtp_layers(self) -> int:
        return self.mtp_num_hidden_layers

    def arrange(self, stored: Stored) -> Stored:
        """A GGUF file of Qwen3-Next is read as this family, so what that one fuses is cut here."""
        arranged, own = super().arrange(stored), self.delta()
        keys, values = own.num_key_heads * own.key_size, own.num_value_heads * own.value_size
        fusions = {"qkvz": [keys, keys, values, values], "ba": [own.num_value_heads] * 2}
        for name in [] if own.interleaved else list(arranged):
            start, _, fused = name.removesuffix(".weight").rpartition(".in_proj_")
            if fused in fusions and len(arranged[name]) == sum(fusions[fused]):
                x, (firsts, last) = arranged.pop(name), _undealt(fusions[fused], own.num_key_heads)
                arranged[f"{start}.in_proj_{fused[:-1]}.weight"] = x[firsts]
                arranged[f"{start}.in_proj_{fused[-1]}.weight"] = x[last]
        return arranged

    def spec(self) -> ArchitectureSpec:
        bias, spec = self.attention_bias, super().spec()
        return spec._replace(qkv_bias=bias, output_bias=bias, norm="rms_plus_one", head_norms=True)

    def layers(self) -> list[LayerSpec]:
        interval, delta = self.full_attention_interval, self.delta()
        kinds = self.layer_types or [
            "linear_attention" if (index + 1) % interval else "full_attention"
            for index in range(self.num_hidden_layers)
        ]
        layers = super().layers()
        attention = layers[0].mixer
        assert isinstance(attention, AttentionSpec)
        gated = attention._replace(gated=True)
        return with_mixers(layers, kinds, linear_attention=delta, full_attention=gated)

    def delta(self) -> DeltaSpec:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        check_multiple(self, "linear_num_value_heads", "linear_num_key_heads")
        sizes = self.linear_key_head_dim, self.linear_value_head_dim
        return DeltaSpec(*heads, *sizes, self.linear_conv_kernel_dim)

    def ropes(self) -> tuple[Rope, Rope | None]:
        scaling = {"mrope_section": [11, 11, 10]} | self.rope_scaling | {"mrope_interleaved": True}
        return self.read_rope(scaling, self.rope_theta), None


class Qwen35Moe(Qwen35, kw_only=True):
    implemented: ClassVar[Implemented] = Qwen35.implemented | {
        "norm_topk_prob": (True,),
        "mlp_only_layers": (None, []),
        "decoder_sparse_step": (1,),
    }

    model_type: str = "qwen3_5_moe_text"
    hidden_size: Count = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512

    def mixture(self) -> Mixture:
        return Mixture(
            frozenset(range(self.num_hidden_layers)),
            self.num_experts,
            self.moe_intermediate_size,
            Routing(self.num_experts_per_tok, renormalize=True),
            shared_width=self.shared_expert_intermediate_size,
            shared_gate=True,
        )


def _undealt(sizes: list[int], num_heads: int) -> tuple["Tensor", "Tensor"]:
    """The rows of all sections but the last, and of that, if each head has its share of each."""
    import torch

    by_head = torch.arange(sum(sizes)).view(num_heads, -1)
    *firsts, last = (x.flatten() for x in by_head.split([size // num_heads for size in sizes], 1))
    return torch.cat(firsts), last
