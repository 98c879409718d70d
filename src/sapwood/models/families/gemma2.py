"""Gemma 2: Gemma with norms after each half too, two soft caps, and a window on even layers."""

from typing import Any, ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import LayerType
from sapwood.models.families.gemma import Gemma
from sapwood.models.rope import Positive
from sapwood.models.spec import ArchitectureSpec


class Gemma2(Gemma, kw_only=True):
    trained_dtype: ClassVar[str | None] = "bfloat16"

    model_type: str = "gemma2"
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 2  # the last of each so many layers has no window
    layer_types: list[LayerType] | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        fields = super().respell(raw)
        return fields | {"hidden_act": fields.get("hidden_activation") or "gelu_pytorch_tanh"}

    def spec(self) -> ArchitectureSpec:
        spec = super().spec()
        return spec._replace(
            post_norms=True,
            attention_cap=self.attn_logit_softcapping,
            logit_cap=self.final_logit_softcapping,
        )

    def score_scales(self) -> list[float]:
        return [self.query_pre_attn_scalar**-0.5] * self.num_hidden_layers

    def windows(self) -> list[int | None]:
        if self.layer_types is not None:
            return self.windows_by_type(self.layer_types, self.sliding_window)
        numbers = range(1, self.num_hidden_layers + 1)
        return [self.sliding_window if n % self.sliding_window_pattern else None for n in numbers]
