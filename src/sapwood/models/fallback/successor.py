"""Reads new weights for a model that runs with transformers' code."""

import torch
from torch import Tensor

from sapwood.models.config import ModelConfig
from sapwood.models.families.foreign.probe import ATTENTION, Foreign
from sapwood.models.families.foreign.source import load_source
from sapwood.protocol.settings import ModelSettings

# What a trainer changes in a config, without changing the logits.
_INCIDENTAL = ("_", "transformers_version", "dtype", "use_cache", "bos_", "eos_", "pad_")


def read_successor(
    own: ModelConfig, new: ModelConfig, settings: ModelSettings, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Under the names that transformers holds them by, which are not always its files'."""
    assert isinstance(own.family, Foreign) and isinstance(new.family, Foreign)
    before, after = own.family.source.to_dict(), new.family.source.to_dict()
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key) and not key.startswith(_INCIDENTAL):
            both = f"{after.get(key)!r:.200}, but the model's is {before.get(key)!r:.200}"
            raise ValueError(f"its config differs in {key} ({both}): only a new start changes that")
    model = load_source(new.family.model_class, new.family.source, settings, ATTENTION, dtype)
    return {name: x for name, x in model.state_dict().items() if x.is_floating_point() and x.ndim}
