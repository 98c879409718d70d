"""Qwen3-VL's language models: Qwen3 and Qwen3-MoE, whose rope's pairs take three axes in turn."""

import re
from typing import Any

from sapwood.models.config_files import Count
from sapwood.models.families.base import Stored, split_rows
from sapwood.models.families.qwen3 import Qwen3
from sapwood.models.families.qwen3_moe import Qwen3Moe
from sapwood.models.rope import Rope
from sapwood.models.spec import Mixture

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<of>gate_up_proj|down_proj)(?P<end>_\w+)?")


def _on_three_axes(scaling: dict[str, Any]) -> dict[str, Any]:
    """An override that stretches the context need not repeat the axes."""
    return {"mrope_section": [24, 20, 20]} | scaling | {"mrope_interleaved": True}


class Qwen3VlText(Qwen3, kw_only=True):
    model_type: str = "qwen3_vl_text"
    max_position_embeddings: Count = 128000
    rope_theta: float | None = 500_000.0

    def ropes(self) -> tuple[Rope, Rope | None]:
        return self.read_rope(_on_three_axes(self.rope_scaling), self.rope_theta), None

    def windows(self) -> list[int | None]:
        return [None] * self.num_hidden_layers


class Qwen3VlMoeText(Qwen3Moe, kw_only=True):
    model_type: str = "qwen3_vl_moe_text"
    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    tie_word_embeddings: bool = True
    max_position_embeddings: Count = 128000
    rope_theta: float | None = 500_000.0
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408

    def unstack(self, stored: Stored) -> Stored:
        """Qwen stacks experts as [inputs, outputs], scales too, and transformers the other way."""
        hidden, width = self.hidden_size, self.moe_intermediate_size
        shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
        matches = (_STACKED.fullmatch(name) for name, x in stored.items() if x.ndim == 3)
        stacks = {match.string: match for match in matches if match}
        # One answer for all, since a square matrix does not tell.
        are_transposed = any(
            not match["end"] and stored[name].shape[1:] != shapes[match["of"]]
            for name, match in stacks.items()
        )
        matrices = {
            f"{match['experts']}.{index}.{match['of']}.weight{match['end'] or ''}": x
            for name, match in stacks.items()
            for index, x in enumerate(stored[name].mT if are_transposed else stored[name])
        }
        return {name: x for name, x in stored.items() if name not in stacks} | matrices

    def arrange(self, stored: Stored) -> Stored:
        width = self.moe_intermediate_size
        return split_rows(self.unstack(stored), "gate_up_proj", gate_proj=width, up_proj=width)

    def routed(self) -> Mixture:
        mixture = super().routed()
        return mixture._replace(routing=mixture.routing._replace(renormalize=True))

    def ropes(self) -> tuple[Rope, Rope | None]:
        return self.read_rope(_on_three_axes(self.rope_scaling), self.rope_theta), None

    def window(self) -> None:
        return None
