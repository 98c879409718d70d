"""Llama: the shared decoder as it is, with biases if the config asks for them."""

from sapwood.models.families.base import Extras, Family


class Llama(Family, kw_only=True):
    model_type: str = "llama"
    attention_bias: bool = False
    mlp_bias: bool = False

    def extras(self) -> Extras:
        return Extras(
            qkv_bias=self.attention_bias, output_bias=self.attention_bias, mlp_bias=self.mlp_bias
        )
