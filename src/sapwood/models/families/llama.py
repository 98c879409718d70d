"""Llama: the shared decoder as it is, with biases if the config asks for them."""

from sapwood.models.families.base import Family
from sapwood.models.spec import ArchitectureSpec


class Llama(Family, kw_only=True):
    model_type: str = "llama"
    attention_bias: bool = False
    mlp_bias: bool = False

    def spec(self) -> ArchitectureSpec:
        bias = self.attention_bias
        return super().spec()._replace(qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias)
