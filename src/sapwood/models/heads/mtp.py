"""MTP heads, as checkpoints hold them: in Qwen's names, or in DeepSeek's and GLM's.

Where a checkpoint has several modules, the first makes every draft.
"""

import re
from typing import Any

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.draft_head_spec import DraftHeadSpec, with_one_more
from sapwood.models.families import FAMILIES
from sapwood.models.families.base import rename
from sapwood.models.layer_spec import LayerSpec
from sapwood.models.loader import by_expert

_QWEN = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_COPIES = ("embed_tokens.", "shared_head.head.")  # of the model's own


def holds_mtp(target: ModelConfig, checkpoint: Checkpoint, raw: dict[str, Any]) -> bool:
    """Whether another checkpoint, with that config.json, may have a head for this model."""
    family = target.family
    if not checkpoint.is_gguf:
        is_kin = raw.get("model_type") in (target.model_type, family.model_type)
        return is_kin and bool(family.num_mtp_layers())
    # The model's own file then says that it has none.
    schema = FAMILIES.get(str(raw["architectures"][0]).removesuffix("ForCausalLM"))
    if schema is None or not isinstance(family, schema):
        return False
    return bool(raw.get("mtp_num_hidden_layers") or raw.get("num_nextn_predict_layers"))


def mtp_spec(target: ModelConfig, checkpoint: Checkpoint) -> DraftHeadSpec:
    """Its layer is like the model's last with attention, and has experts if any layer has."""
    attention, mixture = [*target.attention_layers.values()][-1], target.mixture
    layer = LayerSpec(attention, 0 if mixture else target.family.mlp_width(), mixture)
    config, taps = with_one_more(target, layer), (target.num_layers,)
    return DraftHeadSpec("MTP", checkpoint, config, taps, target.hidden_size, target.vocab_size)


def mtp_pattern(stored_index: int) -> re.Pattern[str]:
    """How the names of a head's tensors start. DeepSeek's way, it is the layer of that index."""
    return re.compile(
        rf"(?:model\.)?(?:mtp\.(?!layers\.[1-9])(?:layers\.0\.)?|layers\.{stored_index}\.)"
    )


def arrange_mtp(stored: dict[str, Any], pattern: re.Pattern[str], index: int) -> dict[str, Any]:
    """The head's among those tensors, as `MtpHead` names them."""
    own = {name[at.end() :]: x for name, x in stored.items() if (at := pattern.match(name))}
    renames = {rf"^{theirs}\.": f"{ours}." for theirs, ours in _QWEN.items()}
    own = rename(own, renames | {r"\.shared_expert\.": ".shared_experts."})
    arranged: dict[str, Any] = {}
    for name, x in own.items():
        if not name.startswith(_COPIES):
            arranged |= by_expert(f"model.layers.{index}.{name}", x)
    return arranged
