"""What the slots must hold where the flags do not say, by the adapters that a start loads.

Loads no torch. The engine settles this once, so that a replacement worker has the same slots.
"""

from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from sapwood.models.adapters.config import WEIGHTS, AdapterConfig, find_folder, named_paths
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

_LEAST_RANK, _RANK_FOR_LATER = 16, 64


class Room(NamedTuple):
    max_rank: int
    modules: tuple[str, ...]  # none: all but routed experts, whose slots dwarf the others


def room_for(settings: Settings) -> Room:
    rank, modules = settings.max_lora_rank, settings.lora_target_modules
    ranks, has_experts = [_RANK_FOR_LATER if settings.enable_lora else _LEAST_RANK], False
    for name, path in named_paths(settings):
        try:
            if rank is None:
                ranks.append(AdapterConfig.read(find_folder(path, settings)).max_rank)
        except StartupError as error:
            raise StartupError(f"--lora-paths {name}: {error}") from None
        has_experts = has_experts or (not modules and _changes_experts(path, settings))
    return Room(rank or max(ranks), ("all",) if has_experts else modules)


def _changes_experts(path: str, settings: Settings) -> bool:
    try:
        with safe_open(find_folder(path, settings) / WEIGHTS, framework="numpy") as file:
            return any(".experts." in key for key in file.keys())  # noqa: SIM118
    except (StartupError, SafetensorError, OSError):  # loading it will tell why
        return False
