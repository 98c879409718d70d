"""Reads config.json, without transformers. What Sapwood cannot compute is refused by name."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import Count, convert, one_spelling, refuse_draft_head
from sapwood.models.families import FAMILIES
from sapwood.models.families.base import Family, Implemented
from sapwood.models.generation import read_token_bias, sampling_defaults
from sapwood.models.layer_spec import AttentionSpec, LayerSpec, StateShape
from sapwood.models.nearest import nearest
from sapwood.models.quantized.cache import CacheScales
from sapwood.models.recipe import lists_pooling, read_recipe
from sapwood.models.roles import ROLES, Role, read_labels, read_unscored_id
from sapwood.models.rope import Rope
from sapwood.models.spec import ArchitectureSpec, Mixture
from sapwood.models.vision import VISION_FAMILIES, read_vision
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Task
from sapwood.protocol.recipe import Recipe
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.family import Vision

# Settings that would change the logits, and the values that the decoder implements.
_IMPLEMENTED: Implemented = {"add_cross_attention": (False,), "per_layer_config": (None, {})}
_CAUSAL: Implemented = {"is_causal": (True,), "use_bidirectional_attention": (None, False)}


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    model_type: str
    family: Family
    vision: "Vision | None"
    role: Role
    labels: list[str]  # of a classifier's scores
    unscored_id: int | None  # a classifier's padding
    recipe: Recipe
    vocab_size: int
    hidden_size: int
    spec: ArchitectureSpec
    layers: list[LayerSpec]
    norm_eps: float
    tied_embeddings: bool
    rope: Rope  # the one that may depend on a sequence's length
    context_length: int
    checkpoint_dtype: str | None  # such as "bfloat16", or GGUF for that format's blocks
    eos_token_ids: list[int]
    generation_config: dict[str, Any]
    token_bias: dict[int, float]  # added to the logits of every draw
    quantization_config: dict[str, Any]  # as written; empty for a plain checkpoint
    is_quantized: bool  # by that, or by a flag
    num_ranks: int  # that share the model
    # By layer, for an fp8 cache. They are among the weights, so the loader fills them in.
    cache_scales: dict[int, CacheScales] = field(default_factory=dict)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: each for index, each in mixers if isinstance(each, AttentionSpec)}

    @property
    def state_shapes(self) -> dict[int, StateShape]:
        """By recurrent layer, on one rank."""
        return {
            index: layer.mixer.state_shape(self.num_ranks)
            for index, layer in enumerate(self.layers)
            if layer.mixer and not isinstance(layer.mixer, AttentionSpec)
        }

    @property
    def ropes(self) -> list[Rope]:
        """Those that its layers use, each once."""
        every = [each.rope for each in self.attention_layers.values() if each.rope]
        return [rope for index, rope in enumerate(every) if rope not in every[:index]]

    @property
    def mixture(self) -> Mixture | None:
        return next((layer.mixture for layer in self.layers if layer.mixture), None)

    @cached_property
    def _parameter_counts(self) -> tuple[int, int]:
        return self.family.count_parameters()

    @property
    def causal(self) -> bool:
        return self.family.causal

    @cached_property
    def is_encoder(self) -> bool:
        """Whether it attends both ways, in a manner that `AttendPacked` has. It caches nothing."""
        spec, mixers = self.spec, [layer.mixer for layer in self.layers]
        has_own_norms = spec.joint_norms or (spec.head_norms and spec.norm == "layer")
        return not (self.causal or self.vision or spec.attention_cap or has_own_norms) and all(
            isinstance(each, AttentionSpec) and each == AttentionSpec(*each[:4]) for each in mixers
        )

    @property
    def reads_whole_prompts(self) -> bool:
        """Whether a prompt must be one chunk, none of which comes from the cache."""
        return not self.causal or self.recipe.pooling.modes != ("lasttoken",)

    @property
    def max_whole_span(self) -> int:
        """The most tokens of an image that attends both ways, and so is one chunk. Otherwise 0."""
        both_ways = any(each.bidirectional_spans for each in self.attention_layers.values())
        return self.vision.max_span_tokens if self.vision and both_ways else 0

    @property
    def num_deep_features(self) -> int:
        return self.vision.num_deep_features if self.vision else 0

    @property
    def feature_width(self) -> int:
        """Of a row of `Batch.features`."""
        return self.hidden_size * (1 + self.num_deep_features)

    @property
    def task(self) -> Task:
        return self.role.task

    @property
    def has_own_head(self) -> bool:
        return self.task == "generate" and not self.tied_embeddings

    @property
    def num_parameters(self) -> int:
        """Of the language model's matrices. Its norms and biases are too small to matter."""
        rows = self.vocab_size * (1 + self.has_own_head) + self.spec.learned_positions
        layer_table = self.vocab_size * self.num_layers * self.spec.layer_inputs
        return rows * self.hidden_size + layer_table + sum(self._parameter_counts)

    @property
    def rank_parameters(self) -> int:
        """A bound on those that rank 0 holds, which is the most."""
        if self.num_ranks == 1:
            return self.num_parameters
        # The rows, each as long as the hidden size, that are not cut evenly.
        rows = self.vocab_size + self.spec.learned_positions
        for layer in self.layers:
            rows += layer.mixer.num_uncut_rows(self.num_ranks) if layer.mixer else 0
            if mixture := layer.mixture:
                rows += mixture.num_experts + 1 + 2 * mixture.latent_width
        head = self.vocab_size * self.hidden_size * (self.task == "generate")
        cut = head + sum(self._parameter_counts)
        layer_inputs = (
            self.num_layers * self.spec.layer_inputs * (self.vocab_size + 3 * self.hidden_size)
        )
        return rows * self.hidden_size + layer_inputs + cut // self.num_ranks

    def tp_sizes(self) -> list[int]:
        """The numbers of ranks that divide the model."""
        mixers = [layer.mixer for layer in self.layers if layer.mixer]
        widths = {layer.mlp_width for layer in self.layers}
        if mixture := self.mixture:
            widths |= {mixture.width, mixture.shared_width}
        return [
            size
            for size in range(1, self.family.num_attention_heads + 1)
            if all(mixer.divides(size) for mixer in mixers)
            and all(width % size == 0 for width in widths)
        ]

    def check_ranks(self) -> None:
        if self.num_ranks == 1:
            return
        asked = f"--tp-size {self.num_ranks}"
        if self.family.is_foreign:
            raise StartupError(
                f"{asked}: {self.architecture} runs on transformers' code, which only --tp-size 1 "
                "can do; --dp-size adds replicas"
            )
        if self.num_ranks not in (sizes := self.tp_sizes()):
            heads = self.family.heads()
            raise StartupError(
                f"{asked} does not divide this model's {heads.num_query} heads, {heads.num_kv} KV "
                f"heads and other widths: the sizes that do are {', '.join(map(str, sizes))}"
            )

    def layer_parameters(self, num_tokens: Any = 1) -> Any:
        """Those that a step of so many tokens, a number or an array, is expected to read."""
        (always, routed), mixture = self._parameter_counts, self.mixture
        if mixture is None:
            return always
        idle = (1 - mixture.routing.num_chosen / mixture.num_experts) ** num_tokens
        return always + routed * (1 - idle)


class _Common(msgspec.Struct):
    """The keys that mean the same in every family."""

    architectures: list[str] | None = None
    model_type: str | None = None
    dtype: str | None = None
    max_sequence_length: Count | None = None
    seq_length: Count | None = None
    max_seq_len: Count | None = None
    model_max_length: Count | None = None
    eos_token_id: int | list[int] | None = None
    quantization_config: dict[str, Any] | None = None

    @property
    def stated_length(self) -> int | None:
        return (
            self.max_sequence_length or self.seq_length or self.max_seq_len or self.model_max_length
        )


def read_config(settings: ModelSettings) -> ModelConfig:
    raw, generation_config = Checkpoint.of(settings).configs()
    outer = convert(raw, _Common)
    if isinstance(mlx := raw.get("quantization"), dict) and "bits" in mlx:
        raise StartupError(
            "by its config's quantization the model was converted for MLX, whose weights Sapwood "
            "does not read: use the model that it was made from, or an AWQ or GPTQ copy of that"
        )
    refuse_draft_head(raw, settings.model_path)
    if vision := read_vision(raw, settings):
        if settings.model_impl == "transformers":
            raise StartupError("--model-impl transformers runs text models only: leave it out")
        raw = one_spelling(vision.text_config)
    architecture, family, role = _choose_family(raw, settings)
    if (settings.is_embedding and role.task == "generate") or lists_pooling(settings):
        role = Role("embed")
    role = family.role(role)
    if role.task == "generate" and not family.causal:
        raise StartupError(
            "by its is_causal or use_bidirectional_attention the model attends both ways, so it "
            "cannot generate: serve it with --is-embedding"
        )
    common, layers, spec = convert(raw, _Common), family.layers(), family.spec()
    if mixture := family.mixture():
        mixture.check()
    rope, _ = family.ropes()
    eos_token_ids = _ids(convert(family.respell(raw), _Common).eos_token_id) + _ids(
        convert(generation_config, _Common, "generation_config.json").eos_token_id
    )
    token_bias = {}
    if role.task == "generate" and settings.sampling_defaults == "model":
        token_bias = read_token_bias(generation_config, eos_token_ids, family.vocab_size)
    own_length = rope.context_length(common.stated_length or family.max_position_embeddings)
    if spec.learned_positions:
        num_skipped = 0 if spec.padding_position is None else spec.padding_position + 1
        own_length = min(own_length, spec.learned_positions - num_skipped)
    if settings.context_length is not None and settings.context_length > own_length:
        raise StartupError(
            f"--context-length {settings.context_length} is over the model's {own_length}: lower "
            "it, or set rope_scaling or max_position_embeddings with --json-model-override-args"
        )
    quantization_config = outer.quantization_config or common.quantization_config or {}
    config = ModelConfig(
        architecture=outer.architectures[0] if vision and outer.architectures else architecture,
        model_type=outer.model_type or family.model_type,
        family=family,
        vision=vision,
        role=role,
        labels=read_labels(raw, role),
        unscored_id=read_unscored_id(raw, role),
        recipe=read_recipe(settings, role, family.hidden_size, raw, family.is_encoder),
        vocab_size=family.vocab_size,
        hidden_size=family.hidden_size,
        spec=spec,
        layers=layers,
        norm_eps=family.rms_norm_eps,
        tied_embeddings=family.tie_word_embeddings,
        rope=rope,
        context_length=settings.context_length or own_length,
        checkpoint_dtype=GGUF if common.dtype == GGUF else family.trained_dtype or common.dtype,
        # An id outside the vocabulary is never sampled, and must not be used as an index.
        eos_token_ids=[
            token_id
            for token_id in dict.fromkeys(eos_token_ids or _ids(family.eos_token_id))
            if 0 <= token_id < family.vocab_size
        ],
        generation_config=sampling_defaults(generation_config),
        token_bias=token_bias,
        quantization_config=quantization_config,
        is_quantized=bool(quantization_config or settings.scheme),
        num_ranks=settings.tp_size,
    )
    config.check_ranks()
    return config


def _choose_family(raw: dict[str, Any], settings: ModelSettings) -> tuple[str, Family, Role]:
    names = convert(raw, _Common).architectures
    if not names:
        raise StartupError(
            "the model's config.json names no architectures: set them with "
            "--json-model-override-args"
        )
    for name in names if settings.model_impl != "transformers" else ():
        for ending, role in ROLES.items():
            if name.endswith(ending) and (schema := FAMILIES.get(name.removesuffix(ending))):
                if schema.is_encoder and role.task == "generate":
                    break  # BERT as a decoder, which transformers' code may run
                fields = schema.respell(raw)
                _refuse_unimplemented(fields, _IMPLEMENTED | schema.implemented)
                return name, convert(fields, schema), role
    for name in names if settings.model_impl != "sapwood" else ():
        if Checkpoint.of(settings).is_gguf:
            Checkpoint.of(settings).configs(for_transformers=True)  # which says why not
        from sapwood.models.families.foreign.source import is_shipped

        if not is_shipped(raw):
            break
        from sapwood.models.families.foreign.probe import read_foreign

        _refuse_unimplemented(raw, _IMPLEMENTED | _CAUSAL)
        try:
            family = read_foreign(name, settings)
        except StartupError as error:
            other = _nearest_architecture(name, raw)
            raise StartupError(f"{error}. The nearest that runs is {other}") from error
        if family:
            return name, family, Role("generate")
    if (stem := names[0].partition("For")[0]) in FAMILIES and FAMILIES[stem].is_encoder:
        raise StartupError(
            f"the architecture {names[0]} is not supported: of that family, Sapwood's own code "
            f"runs {stem}Model, {stem}ForMaskedLM and {stem}ForSequenceClassification"
        )
    reason = {
        "auto": f"the nearest that runs is {_nearest_architecture(names[0], raw)}",
        "sapwood": "drop --model-impl, or use a model of the nearest family, "
        + _nearest_architecture(names[0], raw),
        "transformers": "transformers ships no causal language model of that name and model_type",
    }
    raise StartupError(
        f"the architecture {names[0]:.80} is not supported: {reason[settings.model_impl]}"
    )


def _nearest_architecture(name: str, raw: dict[str, Any]) -> str:
    """Where no name is like it, the usual one for such a model."""
    if raw.get("vision_config"):
        return nearest(name, ["Qwen3VLForConditionalGeneration", *VISION_FAMILIES])
    is_classifier = name.endswith(ending := "ForSequenceClassification")
    endings = (ending, ending) if is_classifier else ("ForCausalLM", "Model")  # decoder, encoder
    usual = "Bert" if "bert" in name.lower() or name.endswith("ForMaskedLM") else "Llama"
    stems = [usual, *reversed(FAMILIES)]  # so that of two as near, the later release wins
    found = nearest(name, [stem + endings[FAMILIES[stem].is_encoder] for stem in stems])
    return found.replace("GPT2ForCausalLM", "GPT2LMHeadModel")


def _refuse_unimplemented(raw: dict[str, Any], implemented: Implemented) -> None:
    for key, values in implemented.items():
        if key in raw and raw[key] not in values:
            needed = "without it" if values[0] is None else f"with {json.dumps(values[0])}"
            raise StartupError(f"the model's {key} is not supported: use a model {needed}")


def _ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []
