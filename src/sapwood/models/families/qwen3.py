"""Qwen3: Qwen2 with a norm on each query and key in place of the biases."""

from sapwood.models.config_files import Count
from sapwood.models.families.qwen2 import Qwen2
from sapwood.models.spec import ArchitectureSpec


class Qwen3(Qwen2, kw_only=True):
    model_type: str = "qwen3"
    head_dim: Count | None = 128
    attention_bias: bool = False

    def spec(self) -> ArchitectureSpec:
        bias = self.attention_bias
        return super().spec()._replace(qkv_bias=bias, output_bias=bias, head_norms=True)
