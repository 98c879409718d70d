"""Finds a PEFT folder or a GGUF file, and reads its config. Loads no torch."""

import math
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Self, TypeAlias

import msgspec
import regex

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import read_json
from sapwood.models.gguf.configs import adapter_config
from sapwood.models.gguf.header import read_header
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_MATCH_TIMEOUT_S = 1.0
_MAX_REPEATS = 1000
_COUNT = re.compile(r"\{\s*(\d{1,9})")
# Keys that would change the logits, and the values of each that leave a plain LoRA. The other ways
# to initialise one rewrite the base model's weights too.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# Keys that must be off. PEFT's variants come with a `use_*` switch or a `*_config`, new ones too.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_|runtime_).*_config|modules_to_save|lora_bias"
    r"|trainable_token_indices|layer_replication|alora_invocation_tokens|ensure_weight_tying"
)

Rank = Annotated[int, msgspec.Meta(gt=0, le=1 << 16)]
Modules = str | list[str]  # a regex for a whole name, or the dotted ends of names
Pattern: TypeAlias = "regex.Pattern[str]"
Patterns = list[tuple[Pattern, float]]


class AdapterConfig(msgspec.Struct, dict=True):
    """The tensors say which modules are adapted. The config must only not contradict them."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: Modules = []  # none: PEFT chooses by the model's type
    target_parameters: list[str] = []  # how PEFT reaches what transformers has in no linear layer
    exclude_modules: Modules = []
    layers_to_transform: int | list[int] = []
    peft_version: str = ""

    @classmethod
    def read(cls, source: Path) -> Self:
        if source.is_file():
            stated = adapter_config(read_header(source))
        elif (source / CONFIG).is_file():
            stated = read_json(source / CONFIG)
        else:
            raise StartupError(f"{source} has no {CONFIG}: give a folder that PEFT saved")
        raw = {key: value for key, value in stated.items() if value is not None}
        for key, value in raw.items():
            if value not in _IMPLEMENTED.get(key, [value]) or (value and _VARIANT.fullmatch(key)):
                raise StartupError(
                    f"the adapter's {key} ({value!r:.60}) is not supported: "
                    "merge the adapter into its model, and serve that"
                )
        try:
            return msgspec.convert(raw, cls, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(f"the adapter's config cannot be used: {error}") from None

    @property
    def max_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank_of(self, module: str) -> int:
        return int(_first_match(self._ranks, module, self.r))

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _first_match(self._alphas, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def has_parameter(self, name: str) -> bool:
        return _is_among(name, self.target_parameters)

    def leaves_out(self, module: str) -> str | None:
        """The setting by which PEFT would not adapt that module, if there is one."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _is_among(module, self.exclude_modules):
            return "exclude_modules"
        if not targets or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return None
        if not _is_among(module, targets):
            return "target_modules"
        # PEFT applies the layers neither to a regex nor to a module that is named in full.
        if layers == [] or isinstance(targets, str) or module in targets:
            return None
        indices = map(str, [layers] if isinstance(layers, int) else layers)
        return "layers_to_transform" if set(module.split(".")).isdisjoint(indices) else None

    # Some adapters have a pattern for each module, which is more than `regex` caches.
    @cached_property
    def _ranks(self) -> Patterns:
        return _compile_ends(self.rank_pattern)

    @cached_property
    def _alphas(self) -> Patterns:
        return _compile_ends(self.alpha_pattern)


def named_paths(settings: ModelSettings) -> list[tuple[str, str]]:
    """Those of --lora-paths. An adapter without a name is called by its path."""

    def split(entry: str) -> tuple[str, str]:
        name, sign, path = entry.partition("=")
        return (name, path) if sign and not Path(entry).exists() else (entry, entry)

    return [*map(split, settings.lora_paths)]


def find_adapter(path: str, settings: ModelSettings) -> Path:
    """A PEFT folder, or else a GGUF file. `path` may be a hub id."""
    checkpoint = Checkpoint(path, download_dir=settings.download_dir, mmproj="none")
    if (checkpoint.path / WEIGHTS).is_file():  # llama.cpp's converter writes its file beside that
        return checkpoint.path
    return checkpoint.fetch([CONFIG, WEIGHTS])


def _is_among(module: str, modules: Modules) -> bool:
    if isinstance(modules, str):
        return _matches(_compile(modules), module)
    return f".{module}".endswith(tuple(f".{end}" for end in modules))


def _compile_ends(by_pattern: Mapping[str, float]) -> Patterns:
    """As in PEFT, a pattern is a regex for the end of a module's name, from one of its dots."""
    return [(_compile(pattern, r"(.*\.)?({})"), value) for pattern, value in by_pattern.items()]


@lru_cache(maxsize=2)  # those of `target_modules` and `exclude_modules`, asked of each module
def _compile(pattern: str, frame: str = "{}") -> Pattern:
    # The compiler writes a repeat out, as often as it must match.
    if math.prod(int(count) or 1 for count in _COUNT.findall(pattern)) > _MAX_REPEATS:
        raise StartupError(f"the adapter's pattern {pattern!r:.60} repeats too much")
    try:
        return regex.compile(frame.format(pattern), cache_pattern=False)
    except regex.error as error:
        raise StartupError(f"the adapter's pattern {pattern!r:.60} fails: {error}") from None


def _first_match(patterns: Patterns, module: str, default: float) -> float:
    return next((value for pattern, value in patterns if _matches(pattern, module)), default)


def _matches(pattern: Pattern, module: str) -> bool:
    try:
        return pattern.fullmatch(module, timeout=_MATCH_TIMEOUT_S) is not None
    except TimeoutError:
        raise StartupError(f"the adapter's pattern {pattern.pattern!r:.60} is slow") from None
