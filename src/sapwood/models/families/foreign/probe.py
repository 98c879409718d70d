"""Learns a model's shape by running it without weights, and refuses what our cache cannot serve."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AttentionMaskInterface

from sapwood.kernels.interface import Heads
from sapwood.models.config_files import first_line
from sapwood.models.families.base import Family, Stored, rename
from sapwood.models.families.foreign.sites import Site, Survey
from sapwood.models.families.foreign.source import read_source
from sapwood.models.families.mixtral import Mixtral
from sapwood.models.rope import NoRope, Rope
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

# The names of our attention among transformers'. Only the probe's has masks.
ATTENTION, _PROBE = "sapwood", "sapwood_probe"
_RECURRENT = {"conv", "hybrid", "linear_attention", "mamba", "recurrent"}
_NUM_TOKENS = 3


class Look(NamedTuple):
    """One call of attention, of which each has a cache."""

    heads: Heads
    scale: float
    window: int | None
    soft_cap: float | None


class _Mask(NamedTuple):
    """Stands where a mask would. A model that computes with its mask fails on this one."""

    window: int | None


class Foreign(Family, kw_only=True, dict=True):
    """What the probe found. Its layers are the calls of attention."""

    is_foreign: ClassVar[bool] = True

    model_class: Any
    source: Any  # transformers' config
    looks: list[Look]
    trunk_output: Any  # the class in which the layers hand their states to the head
    modules: dict[str, Site | None]  # those that run and have matrices; None takes no adapter
    idle: frozenset[str]  # the layers that never run
    layer_parameters: int

    def arrange(self, stored: Stored) -> Stored:
        """Only adapters come here, a tensor at a time."""
        return rename(stored, self._adapter_renames)

    @cached_property
    def _adapter_renames(self) -> dict[str, str]:
        """From the model without its head, or from transformers 4."""
        words = {word for name in self.modules for word in name.split(".")}
        firsts = "|".join({name.partition(".")[0] for name in [*self.modules, *self.idle]})
        renames = {} if "block_sparse_moe" in words else dict(Mixtral.renames)
        if "embed_out" not in words:
            renames[r"^embed_out\."] = "lm_head."
        renames[rf"^(?!({firsts})\.)"] = f"{self.model_class.base_model_prefix}."
        return renames

    def idle_layers(self) -> frozenset[str]:
        return self.idle

    def heads(self) -> Heads:
        return self.looks[0].heads

    def windows(self) -> list[int | None]:
        return [look.window for look in self.looks]

    def ropes(self) -> tuple[Rope, Rope | None]:
        return NoRope(head_size=0, max_position_embeddings=self.max_position_embeddings), None

    def count_parameters(self) -> tuple[int, int]:
        return self.layer_parameters, 0


def read_foreign(architecture: str, settings: ModelSettings) -> Foreign | None:
    """None unless transformers ships a causal language model of that name."""
    source = read_source(settings)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(source), None)
    if model_class is None or model_class.__name__ != architecture:
        return None
    try:
        return _probe(model_class, source)
    except Exception as error:  # the model's own code can fail in any way
        reason = str(error) if isinstance(error, StartupError) else first_line(error)
        raise StartupError(
            f"the architecture {architecture} cannot run on Sapwood's attention and cache: {reason}"
        ) from error


def _probe(model_class: Any, source: Any) -> Foreign:
    _check_config(model_class, source)
    with torch.device("meta"):
        model = model_class._from_config(
            deepcopy(source), attn_implementation=_PROBE, dtype=torch.bfloat16
        ).eval()
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        _refuse("it has convolutions over tokens")
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        _refuse("its positions depend on where its padding token is")
    if "position_ids" not in inspect.signature(model.get_decoder().forward).parameters:
        _refuse("it takes no positions")

    looks: list[Look] = []
    survey = Survey(model, _NUM_TOKENS)

    def look(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, options: Any) -> Tensor:
        looks.append(_read_call(queries, keys, values, mask, options))
        return values.new_empty(1, _NUM_TOKENS, queries.shape[1], values.shape[3])

    ids = torch.zeros(1, _NUM_TOKENS, dtype=torch.int64, device="meta")
    inputs = {"input_ids": ids, "position_ids": ids, "attention_mask": ids, "use_cache": False}
    outputs: list[Any] = []
    model.get_decoder().register_forward_hook(lambda _, __, output: outputs.append(output))
    with torch.no_grad():
        vocab_size = model(**inputs, sapwood_attend=look).logits.shape[-1]
    if len({look.heads for look in looks}) != 1:
        _refuse("its layers' heads differ in shape" if looks else "it has no attention")

    hidden, tied = outputs[0][0].shape[-1], bool(getattr(source, "tie_word_embeddings", False))
    width = getattr(source, "intermediate_size", None)
    return Foreign(
        model_type=source.model_type,
        vocab_size=min(vocab_size, model.get_input_embeddings().num_embeddings),
        hidden_size=hidden,
        intermediate_size=max(4 * hidden, width if isinstance(width, int) else 0),
        num_hidden_layers=len(looks),
        tie_word_embeddings=tied,
        eos_token_id=getattr(source, "eos_token_id", None),
        max_position_embeddings=getattr(source, "max_position_embeddings", 2048),
        model_class=model_class,
        source=source,
        looks=looks,
        trunk_output=type(outputs[0]),
        modules=survey.ran,
        idle=survey.idle,
        layer_parameters=model.num_parameters() - (2 - tied) * vocab_size * hidden,
    )


def _check_config(model_class: Any, source: Any) -> None:
    kinds = set(getattr(source, "layer_types", None) or ())
    others = sorted(kinds - {"full_attention", "sliding_attention"})
    if others:
        kind = "recurrent layers" if _RECURRENT.intersection(others) else "layers"
        _refuse(f"it has {kind} of type {', '.join(others)}")
    if not model_class._supports_attention_backend:
        _refuse("transformers cannot replace its attention")
    rope = getattr(source, "rope_parameters", None) or {}
    for part in [rope, *rope.values()]:
        # transformers would rotate every sequence of a step for the longest of them.
        if isinstance(part, dict) and part.get("rope_type") in ("dynamic", "longrope"):
            _refuse(f"its rope_type is {part['rope_type']}")


def _read_call(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Any, options: dict[str, Any]
) -> Look:
    """The tensors are [1, heads, tokens, size]."""
    (_, num_query, _, size), num_kv = queries.shape, keys.shape[1]
    if not isinstance(mask, _Mask) or options.get("is_causal") is False:
        _refuse("its attention is not plainly causal")
    if options.get("s_aux") is not None:
        _refuse("it has attention sinks")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in ("position_ids", "cache_position"):
            _refuse(f"its attention takes {name}")
    lengths = {x.shape[2] for x in (queries, keys, values)}
    if lengths != {_NUM_TOKENS} or values.shape[1] != num_kv or values.shape[3] > size or size % 2:
        _refuse("its queries, keys and values differ in shape")
    scale = options.get("scaling") or size**-0.5
    return Look(Heads(num_query, num_kv, size), scale, mask.window, options.get("softcap"))


def _read_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> _Mask | None:
    """Checks one row of the mask, from before the window to after the token."""
    keys = torch.arange((local_size or 0) + 4)
    distances = keys[-2] - keys
    expected = (distances >= 0) & (distances < (local_size or len(keys)))
    is_plain = torch.equal(mask_function(0, 0, keys[-2], keys), expected)
    return _Mask(local_size) if is_plain else None


def _refuse(reason: str) -> NoReturn:
    raise StartupError(reason)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Each call of the model brings its own `sapwood_attend`, so no batch is global."""
    if (attend := options.pop("sapwood_attend", None)) is None:
        _refuse("its layers do not pass options on to attention")
    return attend(query, key, value, attention_mask, options), None


AttentionInterface.register(ATTENTION, _attend)
AttentionInterface.register(_PROBE, _attend)
AttentionMaskInterface.register(_PROBE, _read_mask)
