"""gpt-oss: experts with biases and clamps, attention with sinks, and a window on even layers."""

import re
from typing import Any, ClassVar

from sapwood.kernels.interface import Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Epsilon, Family, Implemented, LayerType, Stored
from sapwood.models.layer_spec import AttentionSpec, LayerSpec
from sapwood.models.spec import ArchitectureSpec, Mixture

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<of>gate_up_proj|down_proj)(?P<end>_\w+)?")
# By how a stack's name ends: what an expert's share of it is called, and its dimensions.
_SHARES = {
    None: ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight_packed", 4),
    "_scales": ("weight_scale", 3),
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOss(Family, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    implemented: ClassVar[Implemented] = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}
    renames: ClassVar[dict[str, str]] = {r"\.mlp\.router\.": ".mlp.gate."}
    interleaves_gates: ClassVar[bool] = True
    trained_dtype: ClassVar[str | None] = "bfloat16"

    model_type: str = "gpt_oss"
    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    rms_norm_eps: Epsilon = 1e-5
    eos_token_id: int | list[int] | None = None
    max_position_embeddings: Count = 131072
    rope_theta: float | None = 150_000.0
    attention_bias: bool = True
    sliding_window: Count | None = 128
    layer_types: list[LayerType] | None = None
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().respell(raw) | {"rope_scaling": raw.get("rope_scaling") or _YARN}

    def unstack(self, stored: Stored) -> Stored:
        """Plain experts are stacked as [inputs, outputs], and MXFP4 as [outputs, groups, 16]."""
        cut = {}
        for name, x in stored.items():
            match = _STACKED.fullmatch(name)
            if not match or match["end"] not in _SHARES or x.ndim != _SHARES[match["end"]][1]:
                cut[name] = x
                continue
            suffix, _ = _SHARES[match["end"]]
            stack = x.mT if suffix == "weight" else x.flatten(2) if x.ndim == 4 else x
            parts = ["down_proj"] if match["of"] == "down_proj" else ["gate_proj", "up_proj"]
            for index, rows in enumerate(stack):
                for first, part in enumerate(parts):
                    cut[f"{match['experts']}.{index}.{part}.{suffix}"] = rows[first :: len(parts)]
        return cut

    def arrange(self, stored: Stored) -> Stored:
        return super().arrange(self.unstack(stored))

    def spec(self) -> ArchitectureSpec:
        bias = self.attention_bias
        return ArchitectureSpec(qkv_bias=bias, output_bias=bias, activation="clamped_silu")

    def layers(self) -> list[LayerSpec]:
        return [
            layer._replace(mixer=layer.mixer._replace(sinks=True))
            for layer in super().layers()
            if isinstance(layer.mixer, AttentionSpec)
        ]

    def mixture(self) -> Mixture:
        layers, count = frozenset(range(self.num_hidden_layers)), self.num_local_experts
        routing = Routing(self.num_experts_per_tok, renormalize=True)
        return Mixture(layers, count, self.intermediate_size, routing, has_biases=True)

    def windows(self) -> list[int | None]:
        if self.layer_types is not None:
            return self.windows_by_type(self.layer_types, self.sliding_window)
        return [None if i % 2 else self.sliding_window for i in range(self.num_hidden_layers)]
