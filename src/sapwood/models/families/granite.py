"""Granite: Llama with four scalings. Later ones add experts, and Granite 4 Mamba-2 layers."""

import math
import re
from typing import ClassVar, Literal

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Implemented, Stored, rename, split_rows
from sapwood.models.families.hybrid import Taps, check_multiple, with_mixers
from sapwood.models.families.llama import Llama
from sapwood.models.layer_spec import LayerSpec, SsdSpec
from sapwood.models.rope import NoRope, Positive, Rope
from sapwood.models.spec import ArchitectureSpec, Mixture
from sapwood.protocol.errors import StartupError

_STACKED = re.compile(r"(?P<mlp>.*\.block_sparse_moe)\.(?P<of>input|output)_linear\.(?P<end>\w+)")
_PROJECTIONS = {"input": "gate_up_proj", "output": "down_proj"}
_Kind = Literal["mamba", "linear_attention", "attention", "full_attention"]


class Granite(Llama, kw_only=True):
    model_type: str = "granite"
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def spec(self) -> ArchitectureSpec:
        spec = super().spec()
        return spec._replace(
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    def score_scales(self) -> list[float]:
        return [self.attention_multiplier] * self.num_hidden_layers


class GraniteMoe(Granite, kw_only=True):
    renames: ClassVar[dict[str, str]] = {
        r"\.block_sparse_moe\.router\.(layer\.)?": ".mlp.gate.",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.output_linear\.": ".down_proj.",
    }

    model_type: str = "granitemoe"
    num_local_experts: Amount = 8  # without any, the shared MLP is the only one
    num_experts_per_tok: Amount = 2
    shared_intermediate_size: Amount = 0

    def unstack(self, stored: Stored) -> Stored:
        matrices: Stored = {}
        for name, x in stored.items():
            if (match := _STACKED.fullmatch(name)) and x.ndim == 3:
                ending = f"{_PROJECTIONS[match['of']]}.{match['end']}"
                matrices |= {f"{match['mlp']}.experts.{i}.{ending}": y for i, y in enumerate(x)}
            else:
                matrices[name] = x
        return matrices

    def arrange(self, stored: Stored) -> Stored:
        width, shared = self.intermediate_size, self.shared_intermediate_size
        stored = split_rows(self.unstack(stored), "gate_up_proj", gate_proj=width, up_proj=width)
        stored = split_rows(stored, "input_linear", gate_proj=shared, up_proj=shared)
        own = ".mlp.shared_experts." if self.num_local_experts else ".mlp."
        return super().arrange(rename(stored, {r"\.shared_mlp\.": own}))

    def mlp_width(self) -> int:
        return self.shared_intermediate_size

    def mixture(self) -> Mixture | None:
        if not self.num_local_experts:
            return None
        if not self.num_experts_per_tok:
            raise StartupError("the model has experts, so its num_experts_per_tok cannot be 0")
        return Mixture(
            frozenset(range(self.num_hidden_layers)),
            self.num_local_experts,
            self.intermediate_size,
            Routing(self.num_experts_per_tok, renormalize=True),
            shared_width=self.shared_intermediate_size,
        )


class GraniteMoeHybrid(GraniteMoe, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"layers_block_type": "layer_types"}
    implemented: ClassVar[Implemented] = {
        "hidden_act": ("silu", "swish"),  # it follows the convolution too
        "normalization_function": ("rmsnorm",),
    }

    model_type: str = "granitemoehybrid"
    shared_intermediate_size: Amount = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    layer_types: list[_Kind] | None = None
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_head: Count | Literal["auto"] = "auto"
    mamba_d_conv: Taps = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] | None = None

    def layers(self) -> list[LayerSpec]:
        check_multiple(self, "mamba_n_heads", "mamba_n_groups")
        width, size = self.mamba_expand * self.hidden_size, self.mamba_d_head
        ssd = SsdSpec(
            self.mamba_n_heads,
            width // self.mamba_n_heads if size == "auto" else size,
            self.mamba_n_groups,
            self.mamba_d_state,
            self.mamba_d_conv,
            self.mamba_proj_bias,
            self.mamba_conv_bias,
            self.time_step_limit or (0.0, math.inf),
        )
        kinds = self.layer_types or ["mamba"] * self.num_hidden_layers
        return with_mixers(super().layers(), kinds, mamba=ssd, linear_attention=ssd)

    def ropes(self) -> tuple[Rope, Rope | None]:
        if self.position_embedding_type == "rope":
            return super().ropes()
        return NoRope(head_size=0, max_position_embeddings=self.max_position_embeddings), None
