"""Gemma 4: Gemma 3 with plain norms, on values too, and wider heads in the layers that see all.

The large ones use those layers' keys as their values, and one has experts beside each MLP. In the
small ones a token gives each layer an input of its own, and the last layers read earlier keys.
"""

import re
from typing import Any, ClassVar

from msgspec import Struct, structs

from sapwood.kernels.interface import Heads, Routing
from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Family, Implemented, Stored
from sapwood.models.families.gemma3 import Gemma3
from sapwood.models.layer_spec import AttentionSpec, LayerSpec
from sapwood.models.spec import ArchitectureSpec, Mixture
from sapwood.protocol.errors import StartupError

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
# Checkpoints keep these for the layers that read another's keys and values, though none is used.
_OWN_KV = re.compile(r"(model\.)?layers\.(?P<layer>\d+)\.self_attn\.[kv]_(proj|norm)\..*")


class _HeadOverrides(Struct, forbid_unknown_fields=True, frozen=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Gemma3, kw_only=True):
    implemented: ClassVar[Implemented] = Gemma3.implemented | {
        "use_bidirectional_attention": (None,),
        "is_causal": (True,),
    }
    renames: ClassVar[dict[str, str]] = Gemma3.renames | {
        r"\.router\.proj\.": ".gate.",
        r"\.router\.per_expert_scale$": ".gate.per_expert_scale",
        r"\.router\.scale$": ".router_norm.weight",
        r"\.moe\.experts\.": ".experts.",
    }

    model_type: str = "gemma4_text"
    vocab_size: Count = 262144
    num_hidden_layers: Count = 30
    sliding_window: Count | None = 512
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    # transformers now writes `per_layer_config` in place of those two.
    per_layer_heads: dict[int, _HeadOverrides] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Amount = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Amount | None = 256
    vocab_size_per_layer_input: Amount | None = 262144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        fields = super().respell(raw)
        if fields.get("use_bidirectional_attention", False) in ("vision", None):
            fields["bidirectional_spans"] = bool(fields.pop("use_bidirectional_attention"))
        if isinstance(by_layer := fields.get("per_layer_config", False), dict | None):
            del fields["per_layer_config"]
            padded = (by_layer or {}).items()
            fields["per_layer_heads"] = {key.lstrip("0") or "0": each for key, each in padded}
        return fields | {
            "rope_scaling": fields.get("rope_scaling") or {"full_attention": _FULL_ROPE}
        }

    def arrange(self, stored: Stored) -> Stored:
        def is_idle(name: str) -> bool:
            match = _OWN_KV.fullmatch(name)
            return bool(match and self._num_storing <= int(match["layer"]) < self.num_hidden_layers)

        return {name: x for name, x in super().arrange(stored).items() if not is_idle(name)}

    def spec(self) -> ArchitectureSpec:
        width = self.hidden_size_per_layer_input or 0
        if width and self.vocab_size_per_layer_input != self.vocab_size:
            raise StartupError("the model's vocab_size_per_layer_input must equal its vocab_size")
        return (
            super()
            .spec()
            ._replace(
                norm="rms",
                layer_scalars=True,
                layer_inputs=width,
                activation=Family.spec(self).activation,
            )
        )

    def layers(self) -> list[LayerSpec]:
        (full_rope, local_rope), windows, mixture = self.ropes(), self.windows(), self.mixture()
        full = AttentionSpec(
            self.full_heads(),
            1.0,
            rope=full_rope,
            value_norm=True,
            keys_are_values=self.attention_k_eq_v,
        )
        local = AttentionSpec(
            self.heads(),
            1.0,
            self.sliding_window,
            local_rope,
            value_norm=True,
            bidirectional_spans=self.bidirectional_spans,
        )
        last_storing = {window: index for index, window in enumerate(windows[: self._num_storing])}
        if len(last_storing) < len(set(windows)):
            raise StartupError(
                f"the model's num_kv_shared_layers ({self.num_kv_shared_layers}) leaves one of its "
                "layer_types without a layer whose keys could be shared"
            )
        layers = []
        for index, window in enumerate(windows):
            attention, width = local if window else full, self.intermediate_size
            if index >= self._num_storing:
                attention = attention._replace(source=last_storing[window])
                width *= 1 + self.use_double_wide_mlp
            layers.append(LayerSpec(attention, width, mixture))
        return layers

    def mixture(self) -> Mixture | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise StartupError(
                "the model's enable_moe_block needs num_experts, top_k_experts and "
                "moe_intermediate_size"
            )
        routing = Routing(self.top_k_experts, renormalize=True, logit_scale=self.hidden_size**-0.5)
        every = frozenset(range(self.num_hidden_layers))
        return Mixture(
            every, self.num_experts, self.moe_intermediate_size, routing, has_scales=True
        )

    def windows(self) -> list[int | None]:
        """The last layer sees all, whatever the config says."""
        return [*super().windows()[:-1], None]

    def full_heads(self) -> Heads:
        num_kv = self.num_global_key_value_heads if self.attention_k_eq_v else None
        own = _HeadOverrides(self.global_head_dim, num_kv)
        if self.per_layer_heads is not None:
            full = [index for index, window in enumerate(self.windows()) if window is None]
            own = self.per_layer_heads.get(full[0], _HeadOverrides())
            if self.per_layer_heads and self.per_layer_heads != dict.fromkeys(full, own):
                raise StartupError(
                    "the model's per_layer_config is supported only where it says the same of "
                    "every full_attention layer, and nothing of the others"
                )
        changes = {key: x for key, x in structs.asdict(own).items() if x}
        return structs.replace(self, **changes).heads()

    def count_parameters(self) -> tuple[int, int]:
        always, routed = super().count_parameters()
        inputs = self.num_hidden_layers * self.spec().layer_inputs
        return always + 3 * inputs * self.hidden_size, routed

    @property
    def _num_storing(self) -> int:
        return max(0, self.num_hidden_layers - self.num_kv_shared_layers)


class Gemma4Unified(Gemma4, kw_only=True):
    """The same language model, of a checkpoint that sees without a tower."""

    implemented: ClassVar[Implemented] = Gemma4.implemented | {
        "enable_moe_block": (None, False),
        "hidden_size_per_layer_input": (None, 0),
    }

    model_type: str = "gemma4_unified_text"
    max_position_embeddings: Count = 262144
    sliding_window: Count | None = 1024
    bidirectional_spans: bool = True
    hidden_size_per_layer_input: Amount | None = 0
