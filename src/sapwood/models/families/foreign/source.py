"""Builds a model of transformers. It is given data, never the folder, so it finds no code there."""

import sys
from copy import deepcopy
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.utils.logging import disable_progress_bar

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import first_line
from sapwood.models.families.base import without_drafts
from sapwood.models.families.foreign.widening import is_read_by_transformers, widened
from sapwood.models.quantized.config import is_skip_list
from sapwood.models.tensors import check_names
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

# Keys with which a config could have transformers fetch and run code.
_NEVER_PASSED = ("_", "auto_map", "attn_implementation", "experts_implementation")


def is_shipped(raw: dict[str, Any]) -> bool:
    """Whether transformers knows this config. Its models, which take seconds, are not imported."""
    return isinstance(model_type := raw.get("model_type"), str) and model_type in CONFIG_MAPPING


def read_source(settings: ModelSettings) -> Any:
    """The config as transformers holds it, or None if transformers lacks its `model_type`."""
    raw, _ = Checkpoint.of(settings).configs(for_transformers=True)
    if not is_shipped(raw):
        return None
    if is_read_by_transformers(given := _quantization_config(settings)):
        # Or it would fetch kernels from the hub, and run them.
        raw["quantization_config"] = given | {"dequantize": True}
    else:
        raw.pop("quantization_config", None)
    try:
        return CONFIG_MAPPING[raw["model_type"]].from_dict(_without_code(raw))
    except Exception as error:  # each config class checks in its own way
        reason = " ".join(str(error).split())
        raise StartupError(f"transformers cannot use the model's config.json: {reason}") from error


def load_source(
    model_class: Any,
    source: Any,
    settings: ModelSettings,
    attention: str,
    dtype: torch.dtype,
    *,
    has_other_heads: bool = False,
    **options: Any,
) -> Any:
    """On the CPU, and ready to run. With `has_other_heads`, tensors may be left over."""
    source = deepcopy(source)
    options |= {"attn_implementation": attention, "dtype": dtype}
    if settings.load_format == "dummy":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return model_class._from_config(source, **options).eval()
    if not sys.stderr.isatty():
        disable_progress_bar()
    quantization_config = _quantization_config(settings)
    stored = Checkpoint.of(settings).tensors()
    # transformers passes over an MTP head only at the depths of the models that it knows.
    if num_drafts := getattr(source, "num_nextn_predict_layers", 0):
        stored = without_drafts(stored, source.num_hidden_layers, num_drafts)
    stored = widened(stored, quantization_config, dtype)
    try:
        model, report = model_class.from_pretrained(
            None, config=source, state_dict=stored, output_loading_info=True, **options
        )
    except (ImportError, RuntimeError, ValueError) as error:
        reason = first_line(error)
        raise StartupError(f"transformers cannot load the checkpoint: {reason}") from error
    # Quantisers leave scales for activations and blank biases, which Sapwood's loader has vetted.
    unused = report["unexpected_keys"] if is_skip_list(quantization_config) else []
    check_names(sorted(report["missing_keys"]), [] if has_other_heads else sorted(unused))
    return model


def _quantization_config(settings: ModelSettings) -> dict[str, Any]:
    config = Checkpoint.of(settings).configs()[0].get("quantization_config")
    return config if isinstance(config, dict) else {}


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not key.startswith(_NEVER_PASSED)
    }
