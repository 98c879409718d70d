"""DistilBERT: BERT without token types, under names of its own."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.bert import EMBEDDINGS, Bert
from sapwood.models.roles import HiddenLayer, Role
from sapwood.models.spec import ArchitectureSpec


class DistilBert(Bert, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    }
    aliases_win: ClassVar[bool] = True
    renames: ClassVar[dict[str, str]] = {
        r"^distilbert\.": "",
        **EMBEDDINGS,
        r"^transformer\.layer\.": "layers.",
        r"\.attention\.(q|k|v|o)(ut)?_lin\.": r".self_attn.\1_proj.",
        r"\.sa_layer_norm\.": ".post_attention_layernorm.",
        r"\.ffn\.lin1\.": ".mlp.up_proj.",
        r"\.ffn\.lin2\.": ".mlp.down_proj.",
        r"\.output_layer_norm\.": ".post_mlp_layernorm.",
        r"^pre_classifier\.": "score.0.",
        r"^classifier\.": "score.2.",
    }
    unused: ClassVar[tuple[str, ...]] = ("vocab_",)

    model_type: str = "distilbert"
    num_hidden_layers: Count = 6

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(token_types=0)

    def classifier(self) -> Role:
        return Role("classify", "score", HiddenLayer("ReLU"), "cls")
