"""BERT: norms after each residual, learned positions and token types. And RoBERTa, its variant."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Epsilon, Implemented
from sapwood.models.families.encoder import Encoder
from sapwood.models.rope import NoRope, Rope
from sapwood.models.spec import ArchitectureSpec

EMBEDDINGS = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.word_embeddings\.": "embed_tokens.",
    r"^embeddings\.position_embeddings\.": "embed_positions.",
    r"^embeddings\.token_type_embeddings\.": "embed_token_types.",
    r"^embeddings\.LayerNorm\.": "embed_norm.",
}
LAYERS = {
    r"^encoder\.layer\.": "layers.",
    r"\.attention\.self\.(q|k|v)(uery|ey|alue)\.": r".self_attn.\1_proj.",
    r"\.attention\.output\.dense\.": ".self_attn.o_proj.",
    r"\.attention\.output\.LayerNorm\.": ".post_attention_layernorm.",
    r"\.intermediate\.dense\.": ".mlp.up_proj.",
    r"\.output\.dense\.": ".mlp.down_proj.",
    r"\.output\.LayerNorm\.": ".post_mlp_layernorm.",
}
POOLER = {r"^pooler\.dense\.": "score.0.", r"^classifier\.": "score.2."}


class Bert(Encoder, kw_only=True):
    implemented: ClassVar[Implemented] = Encoder.implemented | {
        "position_embedding_type": ("absolute",)
    }
    renames: ClassVar[dict[str, str]] = {r"^bert\.": ""} | EMBEDDINGS | LAYERS | POOLER
    unused: ClassVar[tuple[str, ...]] = ("cls.",)

    model_type: str = "bert"
    vocab_size: Count = 30522
    max_position_embeddings: Count = 512
    rms_norm_eps: Epsilon = 1e-12
    type_vocab_size: Amount = 2

    def spec(self) -> ArchitectureSpec:
        spec = super().spec()._replace(qkv_bias=True, output_bias=True, mlp_bias=True, gated=False)
        return spec._replace(
            norm="layer",
            embedding_norm=True,
            norms_after=True,
            learned_positions=self.max_position_embeddings,
            token_types=self.type_vocab_size,
        )

    def ropes(self) -> tuple[Rope, Rope | None]:
        return NoRope(head_size=0, max_position_embeddings=self.max_position_embeddings), None


class Roberta(Bert, kw_only=True):
    """XLM-RoBERTa too. Its classifier has a hidden layer of its own, and leaves the pooler idle."""

    renames: ClassVar[dict[str, str]] = {
        r"^(roberta|mpnet)\.": "",
        **EMBEDDINGS,
        **LAYERS,
        r"^classifier\.dense\.": "score.0.",
        r"^classifier\.out_proj\.": "score.2.",
    }
    unused: ClassVar[tuple[str, ...]] = ("lm_head.", "pooler.", "roberta.pooler.", "mpnet.pooler.")

    model_type: str = "roberta"
    vocab_size: Count = 50265
    pad_token_id: Amount = 1

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(padding_position=self.pad_token_id)
