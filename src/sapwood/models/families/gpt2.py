"""GPT-2: learned positions, layer norms, biases, and an MLP without a gate."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Epsilon, Family, Stored, split_rows
from sapwood.models.rope import NoRope, Rope
from sapwood.models.spec import ArchitectureSpec


class Gpt2(Family, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
    }
    renames: ClassVar[dict[str, str]] = {
        r"^transformer\.": "",
        r"^wte\.": "embed_tokens.",
        r"^wpe\.": "embed_positions.",
        r"^ln_f\.": "norm.",
        r"^h\.": "layers.",
        r"\.ln_1\.": ".input_layernorm.",
        r"\.ln_2\.": ".post_attention_layernorm.",
        r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
        r"\.attn\.c_proj\.": ".self_attn.o_proj.",
        r"\.c_fc\.": ".up_proj.",
        r"\.c_proj\.": ".down_proj.",
    }

    model_type: str = "gpt2"
    vocab_size: Count = 50257
    hidden_size: Count = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 1024
    hidden_act: str = "gelu_new"
    rms_norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 50256
    n_inner: Count | None = None
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def arrange(self, stored: Stored) -> Stored:
        """Its matrices are stored as [inputs, outputs], and beside them the causal mask."""
        stored = {
            name: x.T if name.endswith("_proj.weight") and x.ndim == 2 else x
            for name, x in super().arrange(stored).items()
            if not name.endswith((".attn.bias", ".attn.masked_bias"))
        }
        width = self.hidden_size
        return split_rows(stored, "qkv_proj", q_proj=width, k_proj=width, v_proj=width)

    def spec(self) -> ArchitectureSpec:
        spec = super().spec()._replace(qkv_bias=True, output_bias=True, mlp_bias=True)
        return spec._replace(
            norm="layer", gated=False, learned_positions=self.max_position_embeddings
        )

    def mlp_width(self) -> int:
        return self.n_inner or 4 * self.hidden_size

    def score_scales(self) -> list[float]:
        scales = (
            super().score_scales() if self.scale_attn_weights else [1.0] * self.num_hidden_layers
        )
        if self.scale_attn_by_inverse_layer_idx:
            return [scale / number for number, scale in enumerate(scales, 1)]
        return scales

    def ropes(self) -> tuple[Rope, Rope | None]:
        return NoRope(head_size=0, max_position_embeddings=self.max_position_embeddings), None
