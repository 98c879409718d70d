"""Nomic's BERT: rope in place of learned positions, a gated MLP, and no biases."""

from typing import Any, ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Epsilon, Implemented, Stored, split_rows
from sapwood.models.families.bert import EMBEDDINGS, POOLER
from sapwood.models.families.encoder import Encoder
from sapwood.models.spec import ArchitectureSpec


class NomicBert(Encoder, kw_only=True):
    """Its configs have transformers' keys, or those of Nomic's own code, or both."""

    aliases: ClassVar[dict[str, str]] = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "rotary_emb_base": "rope_theta",
        "layer_norm_epsilon": "rms_norm_eps",
        **Encoder.aliases,
    }
    implemented: ClassVar[Implemented] = Encoder.implemented | {
        "activation_function": ("swiglu",),
        "rotary_emb_fraction": (1.0,),
        "moe_every_n_layers": (0, None),
        "rotary_emb_scale_base": (None,),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), (False,)),
        **dict.fromkeys(("prenorm", "parallel_block", "use_rms_norm", "causal"), (False,)),
        "rotary_emb_interleaved": (False,),
    }
    renames: ClassVar[dict[str, str]] = {
        r"^(nomic_)?bert\.": "",
        **EMBEDDINGS,
        r"^emb_ln\.": "embed_norm.",
        r"^encoder\.layers\.": "layers.",
        r"\.attn\.Wqkv\.": ".self_attn.qkv_proj.",
        r"\.attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.fc11\.": ".up_proj.",
        r"\.fc12\.": ".gate_proj.",
        r"\.fc2\.": ".down_proj.",
        r"\.norm1\.": ".post_attention_layernorm.",
        r"\.norm2\.": ".post_mlp_layernorm.",
        **POOLER,
    }
    unused: ClassVar[tuple[str, ...]] = ("cls.",)

    model_type: str = "nomic_bert"
    vocab_size: Count = 30528
    hidden_act: str = "silu"
    rms_norm_eps: Epsilon = 1e-12
    rope_theta: float | None = 1000.0
    type_vocab_size: Amount = 2

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if trained := raw.get("max_trained_positions"):
            raw = {"max_position_embeddings": trained} | raw
        if (factor := raw.get("rotary_scaling_factor")) and not raw.get("rope_scaling"):
            raw = raw | {"rope_scaling": {"rope_type": "dynamic", "factor": factor}}
        return super().respell(raw)

    def arrange(self, stored: Stored) -> Stored:
        width = self.num_attention_heads * self.heads().size
        widths = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        return split_rows(super().arrange(stored), "qkv_proj", **widths)

    def spec(self) -> ArchitectureSpec:
        spec = super().spec()._replace(norm="layer", embedding_norm=True, norms_after=True)
        return spec._replace(token_types=self.type_vocab_size)
