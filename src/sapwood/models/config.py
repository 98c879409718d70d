"""Reads config.json, without transformers. What Sapwood cannot compute is refused by name."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from sapwood.kernels.interface import Heads
from sapwood.models.config_files import convert, read_config_files
from sapwood.models.families import FAMILIES
from sapwood.models.families.base import Count, Extras, Family
from sapwood.models.rope import Rope, read_rope
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

# Settings that would change the logits, and the values that the decoder implements.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "quantization_config": (None, {}),
    "per_layer_config": (None, {}),
}


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    heads: Heads
    extras: Extras
    windows: list[int | None]  # by layer
    norm_eps: float
    tied_embeddings: bool
    rope: Rope
    context_length: int
    checkpoint_dtype: str | None  # such as "bfloat16"
    eos_token_ids: list[int]
    generation_config: dict[str, Any]

    @property
    def num_parameters(self) -> int:
        hidden, inner, extras = self.hidden_size, self.intermediate_size, self.extras
        query_width = self.heads.num_query * self.heads.size
        qkv_width = query_width + 2 * self.heads.num_kv * self.heads.size
        layer = (
            qkv_width * (hidden + extras.qkv_bias)
            + hidden * (query_width + extras.output_bias)
            + 2 * inner * (hidden + extras.mlp_bias)
            + hidden * (inner + extras.mlp_bias)
            + 2 * (hidden + self.heads.size * extras.head_norms)
        )
        embeddings = self.vocab_size * hidden * (1 if self.tied_embeddings else 2)
        return self.num_layers * layer + embeddings + hidden


class _Common(msgspec.Struct):
    """The keys that mean the same in every family."""

    architectures: list[str] | None = None
    dtype: str | None = None
    max_sequence_length: Count | None = None
    seq_length: Count | None = None
    max_seq_len: Count | None = None
    model_max_length: Count | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def stated_length(self) -> int | None:
        return (
            self.max_sequence_length or self.seq_length or self.max_seq_len or self.model_max_length
        )


def read_config(settings: Settings) -> ModelConfig:
    raw, generation_config = read_config_files(settings)
    common = convert(raw, _Common)
    architecture = _architecture(common.architectures or [])
    _refuse_unimplemented(raw)
    family = convert(raw, FAMILIES[architecture])
    heads = _heads(family)
    rope = read_rope(_rope_parameters(raw), heads.size, family.max_position_embeddings)
    own_length = rope.context_length(common.stated_length or family.max_position_embeddings)
    if settings.context_length is not None and settings.context_length > own_length:
        raise StartupError(
            f"--context-length {settings.context_length} is over the model's {own_length}: lower "
            "it, or set rope_scaling or max_position_embeddings with --json-model-override-args"
        )
    eos_token_ids = _ids(common.eos_token_id) + _ids(
        convert(generation_config, _Common, "generation_config.json").eos_token_id
    )
    return ModelConfig(
        architecture=architecture,
        model_type=family.model_type,
        vocab_size=family.vocab_size,
        hidden_size=family.hidden_size,
        intermediate_size=family.intermediate_size,
        num_layers=family.num_hidden_layers,
        heads=heads,
        extras=family.extras(),
        windows=family.windows(),
        norm_eps=family.rms_norm_eps,
        tied_embeddings=family.tie_word_embeddings,
        rope=rope,
        context_length=settings.context_length or own_length,
        checkpoint_dtype=common.dtype,
        # An id outside the vocabulary is never sampled, and must not be used as an index.
        eos_token_ids=[
            token_id
            for token_id in dict.fromkeys(eos_token_ids or _ids(family.eos_token_id))
            if 0 <= token_id < family.vocab_size
        ],
        generation_config=generation_config,
    )


def _rope_parameters(raw: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = dict(raw.get("rope_scaling", {}))
    for key in ("rope_theta", "partial_rotary_factor"):
        parameters.setdefault(key, raw.get(key))
    # Phi-3's convention, which transformers follows for every family.
    if trained_length := raw.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = trained_length
    return parameters


def _architecture(names: list[str]) -> str:
    for name in names:
        if name in FAMILIES:
            return name
    problem = (
        f"the architecture {', '.join(names)} is not supported"
        if names
        else "the model's config.json names no architectures: set them with "
        "--json-model-override-args"
    )
    raise StartupError(f"{problem}; Sapwood runs {', '.join(FAMILIES)}")


def _refuse_unimplemented(raw: dict[str, Any]) -> None:
    for key, values in _IMPLEMENTED.items():
        if key in raw and raw[key] not in values:
            needed = "without it" if values[0] is None else f"with {json.dumps(values[0])}"
            raise StartupError(f"the model's {key} is not supported: use a model {needed}")


def _heads(family: Family) -> Heads:
    num_query = family.num_attention_heads
    num_kv = family.num_key_value_heads or num_query
    size = family.head_dim or family.hidden_size // num_query
    if num_query % num_kv:
        raise StartupError(
            f"the model's num_attention_heads ({num_query}) is not a multiple of "
            f"its num_key_value_heads ({num_kv})"
        )
    if size % 2 or size < 4:
        raise StartupError(f"the model's head_dim ({size}) must be even, and at least 4")
    return Heads(num_query, num_kv, size)


def _ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []
