"""ModernBERT: Llama's layers with layer norms, of which two in three see only a window."""

from typing import ClassVar, Literal

from sapwood.models.config_files import Count
from sapwood.models.families.base import Epsilon, LayerType, Stored, split_rows
from sapwood.models.families.encoder import Encoder
from sapwood.models.roles import HiddenLayer, Role
from sapwood.models.rope import Rope
from sapwood.models.spec import ArchitectureSpec
from sapwood.protocol.errors import StartupError


class ModernBert(Encoder, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "norm_eps": "rms_norm_eps",
        "hidden_activation": "hidden_act",
    }
    aliases_win: ClassVar[bool] = True
    renames: ClassVar[dict[str, str]] = {
        r"^model\.": "",
        r"^embeddings\.tok_embeddings\.": "embed_tokens.",
        r"^embeddings\.norm\.": "embed_norm.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.attn\.Wqkv\.": ".self_attn.qkv_proj.",
        r"\.attn\.Wo\.": ".self_attn.o_proj.",
        r"\.mlp_norm\.": ".post_attention_layernorm.",
        r"\.mlp\.Wo\.": ".mlp.down_proj.",
        r"^final_norm\.": "norm.",
        r"^head\.dense\.": "score.0.",
        r"^head\.norm\.": "score.norm.",
        r"^classifier\.": "score.2.",
    }
    unused: ClassVar[tuple[str, ...]] = ("decoder.",)

    model_type: str = "modernbert"
    vocab_size: Count = 50368
    intermediate_size: Count = 1152
    num_hidden_layers: Count = 22
    max_position_embeddings: Count = 8192
    rms_norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[LayerType] | None = None
    global_attn_every_n_layers: Count = 3
    local_attention: Count = 128  # both sides together
    global_rope_theta: float = 160_000.0
    local_rope_theta: float | None = 10_000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "silu"] = "gelu"
    classifier_bias: bool = False

    def arrange(self, stored: Stored) -> Stored:
        width, inner = self.hidden_size, self.intermediate_size
        stored = split_rows(super().arrange(stored), "Wi", gate_proj=inner, up_proj=inner)
        return split_rows(stored, "qkv_proj", q_proj=width, k_proj=width, v_proj=width)

    def spec(self) -> ArchitectureSpec:
        bias = self.attention_bias
        spec = super().spec()._replace(qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias)
        return spec._replace(
            norm="layer" if self.norm_bias else "layer_unbiased", embedding_norm=True
        )

    def windows(self) -> list[int | None]:
        kinds = self.layer_types or [
            "sliding_attention" if index % self.global_attn_every_n_layers else "full_attention"
            for index in range(self.num_hidden_layers)
        ]
        return self.windows_by_type(kinds, self.local_attention // 2)

    def ropes(self) -> tuple[Rope, Rope | None]:
        flat = dict(self.rope_scaling)
        full, sliding = (flat.pop(f"{kind}_attention", None) or {} for kind in ("full", "sliding"))
        if not (isinstance(full, dict) and isinstance(sliding, dict)):
            raise StartupError("the model's rope_parameters must hold JSON objects")
        local_theta = self.local_rope_theta or self.global_rope_theta
        return (
            self.read_rope(full | flat, self.global_rope_theta),
            self.read_rope(sliding | flat, local_theta),
        )

    def classifier(self) -> Role:
        hidden = HiddenLayer(
            "GELU" if self.classifier_activation == "gelu" else "SiLU",
            self.classifier_bias,
            is_normed=True,
        )
        return Role("classify", "score", hidden, self.classifier_pooling)
