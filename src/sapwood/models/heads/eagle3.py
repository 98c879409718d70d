"""EAGLE-3 heads, as SpecForge and the paper's authors save them, and as speculators does."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from msgspec import Struct, field
from torch import Tensor

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.config_files import Count, convert, one_spelling
from sapwood.models.draft_head_spec import DraftHeadSpec, Eagle3Options, with_one_more
from sapwood.models.families.base import Amount, rename
from sapwood.models.families.llama import Llama
from sapwood.models.layer_spec import AttentionSpec
from sapwood.protocol.errors import StartupError

_ADVICE = "use a head that was trained for this model"
_OF_TRAINING = ("t2d", "verifier_")


class _EagleConfig(Struct):
    use_aux_hidden_state: bool = True
    # Here a layer stands for its output, and at the top of a config for its input.
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_fc: bool = False


class _Eagle3Layer(Llama, kw_only=True):
    rotates_part: ClassVar[bool] = True

    num_hidden_layers: Count = 1
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    eagle_config: _EagleConfig = field(default_factory=_EagleConfig)
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    target_layer_ids: list[int] | None = None  # by their outputs
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    bias: bool = False  # of the fusion
    layer_types: list[str] | None = None
    use_sliding_window: bool = False
    sliding_window: Amount | None = None
    kv_lora_rank: Count | None = None

    def windows(self) -> list[int | None]:
        slides = self.use_sliding_window
        if self.layer_types:
            slides = self.layer_types[0] == "sliding_attention"
        return [self.sliding_window or None if slides else None]

    def taps(self, num_layers: int) -> tuple[int, ...]:
        if not self.eagle_config.use_aux_hidden_state:
            return (num_layers,)
        listed = self.eagle_config.eagle_aux_hidden_state_layer_ids or self.target_layer_ids
        outputs = [each + 1 for each in listed or ()]
        usual = 2, num_layers // 2, num_layers - 3
        return tuple(sorted(self.eagle_aux_hidden_state_layer_ids or outputs or usual))

    def options(self) -> Eagle3Options:
        is_joint = self.norm_before_fc or self.eagle_config.norm_before_fc
        return Eagle3Options(
            self.eagle_config.use_aux_hidden_state,
            "joint" if is_joint else "each" if self.fc_norm else None,
            self.bias,
            self.norm_before_residual,
            self.norm_output,
        )


def is_eagle3(raw: dict[str, Any]) -> bool:
    """By its config.json. The paper's authors name no architecture of their own."""
    if kind := raw.get("speculators_model_type"):
        return bool(kind == "eagle3")
    return "eagle3" in str(raw.get("architectures")).lower() or "draft_vocab_size" in raw


def eagle3_spec(target: ModelConfig, checkpoint: Checkpoint, raw: dict[str, Any]) -> DraftHeadSpec:
    fields = dict(raw)
    for key in ("transformer_layer_config", "spec_config"):
        fields |= one_spelling(raw[key]) if isinstance(raw.get(key), dict) else {}
    own = convert({key: x for key, x in fields.items() if x is not None}, _Eagle3Layer)
    taps = own.taps(target.num_layers)
    _check_match(own, taps, target)
    (layer,) = own.layers()
    assert isinstance(layer.mixer, AttentionSpec)
    layer = layer._replace(mixer=layer.mixer._replace(input_size=2 * own.hidden_size))
    config = replace(
        with_one_more(target, layer),
        family=own,
        hidden_size=own.hidden_size,
        spec=own.spec()._replace(head_norms=own.model_type == "qwen3"),
        norm_eps=own.rms_norm_eps,
        quantization_config=raw.get("quantization_config") or {},
    )
    if config.num_ranks not in (sizes := config.tp_sizes()):
        raise StartupError(
            f"--tp-size {config.num_ranks} does not divide the head: the sizes that do are "
            f"{', '.join(map(str, sizes))}"
        )
    num_logits = own.draft_vocab_size or own.vocab_size
    is_as_wide = own.hidden_size == target.hidden_size
    return DraftHeadSpec(
        *("EAGLE-3", checkpoint, config, taps, target.hidden_size, num_logits),
        has_embedding=not is_as_wide,
        has_projection=num_logits != own.vocab_size or not is_as_wide,
        eagle3=own.options(),
    )


def _check_match(own: _Eagle3Layer, taps: tuple[int, ...], target: ModelConfig) -> None:
    if own.num_hidden_layers != 1 or own.kv_lora_rank:
        raise StartupError("only heads of one layer, without latent attention, are supported")
    for what, theirs, ours in [
        ("hidden size", own.target_hidden_size or own.hidden_size, target.hidden_size),
        ("vocabulary", own.vocab_size, target.vocab_size),
    ]:
        if theirs != ours:
            raise StartupError(
                f"the head is for a model whose {what} is {theirs}, and this one's is {ours}: "
                f"{_ADVICE}"
            )
    if not 0 <= taps[0] <= taps[-1] <= target.num_layers:
        raise StartupError(
            f"the head reads the inputs of the layers {list(taps)}, and the model has "
            f"{target.num_layers}: {_ADVICE}"
        )


def arrange_eagle3(stored: dict[str, Any], spec: DraftHeadSpec) -> dict[str, Any]:
    """Its tensors, as `Eagle3Head` names them."""
    layer = {r"^model\.": "", r"^(midlayer|layers\.0)\.": f"model.layers.{spec.index}."}
    layer[r"^lm_head\."] = "draft_lm_head."
    unused = _OF_TRAINING if spec.eagle3.fuses_taps else (*_OF_TRAINING, "fc.")
    return {name: x for name, x in rename(stored, layer).items() if not name.startswith(unused)}


def read_token_ids(offsets: Any, spec: DraftHeadSpec) -> Tensor | None:
    """From `d2t`, which holds how far each logit's token lies beyond its index."""
    count, vocab = spec.num_logits, spec.config.vocab_size
    if offsets is None and count == vocab:
        return None
    if not isinstance(offsets, Tensor) or offsets.shape != (count,) or offsets.is_floating_point():
        raise StartupError(f"the head needs a d2t of {count} integers, to map its tokens back")
    token_ids = offsets.long() + torch.arange(count)
    if token_ids.min() < 0 or token_ids.max() >= vocab:
        raise StartupError(f"the head's d2t leads outside the model's {vocab} tokens: {_ADVICE}")
    return token_ids.int()
