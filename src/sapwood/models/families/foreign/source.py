"""Builds a model of transformers. It is given data, never the folder, so it finds no code there."""

import sys
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.utils.logging import disable_progress_bar

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import first_line
from sapwood.models.linear import Part
from sapwood.models.quantized.config import describe, is_skip_list
from sapwood.models.quantized.encoded import gather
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
    if isinstance(given := raw.get("quantization_config"), dict) and is_skip_list(given):
        del raw["quantization_config"]  # transformers would take the checkpoint as quantised
    if isinstance(given, dict) and given.get("quant_method") == "mxfp4":
        given["dequantize"] = True  # or it would fetch kernels from the hub, and run them
    if _modelopt_config(settings):
        raw.pop("quantization_config", None)
    try:
        return CONFIG_MAPPING[raw["model_type"]].from_dict(_without_code(raw))
    except Exception as error:  # each config class checks in its own way
        reason = " ".join(str(error).split())
        raise StartupError(f"transformers cannot use the model's config.json: {reason}") from error


def load_source(
    model_class: Any, source: Any, settings: ModelSettings, attention: str, dtype: torch.dtype
) -> Any:
    """On the CPU, and ready to run."""
    source, options = deepcopy(source), {"attn_implementation": attention, "dtype": dtype}
    if settings.load_format == "dummy":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return model_class._from_config(source, **options).eval()
    if not sys.stderr.isatty():
        disable_progress_bar()
    stored = Checkpoint.of(settings).tensors()
    if config := _modelopt_config(settings):
        stored = {
            name: x if isinstance(x, Tensor) else x.decode(Part.whole(name, *x.shape)).to(dtype)
            for name, x in gather(stored, describe(config), torch.device("cpu")).items()
        }
    try:
        model, report = model_class.from_pretrained(
            None, config=source, state_dict=stored, output_loading_info=True, **options
        )
    except (RuntimeError, ValueError) as error:
        reason = first_line(error)
        raise StartupError(f"transformers cannot load the checkpoint: {reason}") from error
    check_names(sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    return model


def _modelopt_config(settings: ModelSettings) -> dict[str, Any] | None:
    """transformers does not read such a checkpoint, so it is given the matrices widened."""
    config = Checkpoint.of(settings).configs()[0].get("quantization_config")
    return config if isinstance(config, dict) and "quant_algo" in config else None


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not key.startswith(_NEVER_PASSED)
    }
