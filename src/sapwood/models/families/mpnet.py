"""MPNet: RoBERTa without token types, whose scores have a learned bias by distance, as T5's do."""

from typing import ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Amount, Implemented
from sapwood.models.families.bert import Roberta
from sapwood.models.spec import ArchitectureSpec


class MpNet(Roberta, kw_only=True):
    # transformers' code has these numbers in it, whatever the config says.
    implemented: ClassVar[Implemented] = Roberta.implemented | {
        "relative_attention_num_buckets": (32,),
        "pad_token_id": (1,),
    }
    renames: ClassVar[dict[str, str]] = Roberta.renames | {
        r"\.attention\.attn\.(q|k|v|o)\.": r".self_attn.\1_proj.",
        r"\.attention\.LayerNorm\.": ".post_attention_layernorm.",
        r"^encoder\.relative_attention_bias\.": "model.distance_bias.",
    }

    model_type: str = "mpnet"
    vocab_size: Count = 30527
    type_vocab_size: Amount = 0

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(token_types=0, distance_buckets=32)
