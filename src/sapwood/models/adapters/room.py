"""What the slots must hold where the flags do not say, by the adapters that a start loads.

Loads no torch. The engine settles this once, so that a replacement worker has the same slots.
"""

from safetensors import SafetensorError, safe_open

from sapwood.models.adapters.config import WEIGHTS, AdapterConfig, find_adapter, named_paths
from sapwood.models.gguf.header import read_header
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

_LEAST_RANK, _RANK_FOR_LATER = 16, 64


def max_rank_for(settings: ModelSettings) -> int:
    if settings.max_lora_rank is not None:
        return settings.max_lora_rank
    ranks = [_RANK_FOR_LATER if settings.enable_lora else _LEAST_RANK]
    for name, path in named_paths(settings):
        try:
            ranks.append(AdapterConfig.read(find_adapter(path, settings)).max_rank)
        except StartupError as error:
            raise StartupError(f"--lora-paths {name}: {error}") from None
    return max(ranks)


def modules_for(settings: ModelSettings) -> tuple[str, ...]:
    """No name stands for all but routed experts, whose slots dwarf the others."""
    if settings.lora_target_modules:
        return settings.lora_target_modules
    has_experts = any(_changes_experts(path, settings) for _, path in named_paths(settings))
    return ("all",) if has_experts else ()


def _changes_experts(path: str, settings: ModelSettings) -> bool:
    try:
        if (source := find_adapter(path, settings)).is_file():
            return any("_exps." in name for name in read_header(source).tensors)
        with safe_open(source / WEIGHTS, framework="numpy") as file:
            return any(".experts." in key for key in file.keys())  # noqa: SIM118
    except (StartupError, SafetensorError, OSError):  # loading it will tell why
        return False
