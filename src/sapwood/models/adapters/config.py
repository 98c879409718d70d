"""Finds a PEFT folder, and reads its adapter_config.json. Loads no torch."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import regex

from sapwood.models.checkpoint import fetch, read_json
from sapwood.models.config_files import convert
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_MATCH_TIMEOUT_S = 1.0
# Keys that would change the logits, and the values of each that leave a plain LoRA. The other ways
# to initialise one rewrite the base model's weights too.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# Keys that must be off. PEFT's variants come with a `use_*` switch or a `*_config`, new ones too.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_|runtime_).*_config|modules_to_save|lora_bias|target_parameters"
    r"|trainable_token_indices|layer_replication|alora_invocation_tokens|ensure_weight_tying"
)

Rank = Annotated[int, msgspec.Meta(gt=0)]


class AdapterConfig(msgspec.Struct):
    """Which modules are adapted is not read here: the tensors say that."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / CONFIG).is_file():
            raise StartupError(f"{folder} has no {CONFIG}: give a folder that PEFT saved")
        raw = {key: value for key, value in read_json(folder / CONFIG).items() if value is not None}
        for key, value in raw.items():
            if value not in _IMPLEMENTED.get(key, [value]) or (value and _VARIANT.fullmatch(key)):
                raise StartupError(
                    f"the adapter's {key} ({value!r:.60}) is not supported: "
                    "merge the adapter into its model, and serve that"
                )
        return convert(raw, cls, CONFIG)

    @property
    def max_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank_of(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank, alpha = (
            self.rank_of(module),
            _first_match(self.alpha_pattern, module, self.lora_alpha),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def named_paths(settings: Settings) -> list[tuple[str, str]]:
    """Those of --lora-paths. An adapter without a name is called by its path."""

    def split(entry: str) -> tuple[str, str]:
        name, sign, path = entry.partition("=")
        return (name, path) if sign and not Path(entry).is_dir() else (entry, entry)

    return [*map(split, settings.lora_paths)]


def find_folder(path: str, settings: Settings) -> Path:
    """`path` is a folder, or a hub id."""
    return fetch(path, [CONFIG, WEIGHTS], revision=None, download_dir=settings.download_dir)


def _first_match(by_pattern: dict[str, Any], module: str, default: float) -> float:
    """As in PEFT, a pattern is a regex for the end of a module's name, from one of its dots."""
    for pattern, value in by_pattern.items():
        try:
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=_MATCH_TIMEOUT_S):
                return float(value)
        except (regex.error, TimeoutError) as error:
            raise StartupError(f"the adapter's pattern {pattern!r:.60} fails: {error}") from None
    return default
