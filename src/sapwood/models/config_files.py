"""A model's JSON files as plain data, in one spelling. Loads no torch."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sapwood.models.checkpoint import fetch_pinned, read_json
from sapwood.models.vision import read_vision
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

T = TypeVar("T")


def read_config_files(
    settings: Settings, *, for_transformers: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json with the user's overrides, and generation_config.json.

    Some of transformers' models read the spellings of rope differently, so for it the file keeps
    its own, unless an override must be merged with it.
    """
    overrides = json.loads(settings.json_model_override_args)
    folder = fetch_pinned(settings, ["config.json", "generation_config.json"])
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{settings.model_path} has no config.json: give a model in the transformers format"
        )
    written = read_json(folder / "config.json")
    if for_transformers and not any(key.startswith("rope_") for key in overrides):
        raw = written | overrides
    else:
        raw = one_spelling(written) | one_spelling(overrides)
    generation_file = folder / "generation_config.json"
    return raw, read_json(generation_file) if generation_file.is_file() else {}


def pin_commits(settings: Settings) -> None:
    """Settles which commit each hub model is, for all who are later given these settings."""
    if settings.revision not in (None, "main") and Path(settings.model_path).expanduser().is_dir():
        raise StartupError("--revision is for a model on the hub, and this is a folder: drop it")
    if settings.model_path not in settings.commits:
        raw, _ = read_config_files(settings)
        read_vision(raw, settings)  # which may fetch a tower from a repository of its own
    if (draft := settings.speculative_draft_model_path) and draft not in settings.commits:
        try:
            fetch_pinned(settings, ["config.json"], draft)
        except StartupError as error:
            raise StartupError(f"--speculative-draft-model-path: {error}") from None


def one_spelling(raw: dict[str, Any]) -> dict[str, Any]:
    """Leaves `dtype`, `rope_theta` and `rope_scaling`, of the spellings that configs use.

    An override in either spelling then replaces the base or the scaling, and keeps the other.
    """
    raw = dict(raw)
    if "torch_dtype" in raw:
        raw["dtype"] = raw.get("dtype") or raw["torch_dtype"]
    spellings = [key for key in ("rope_parameters", "rope_scaling") if key in raw]
    scaling: dict[str, Any] = {}
    for spelling in spellings:
        given = raw.pop(spelling) or {}
        if not isinstance(given, dict):
            raise StartupError(f"the model's {spelling} must be a JSON object")
        given = dict(given)
        if "type" in given:
            given.setdefault("rope_type", given.pop("type"))
        for key, value in given.items():
            if scaling.setdefault(key, value) != value:
                raise StartupError(f"the model's rope_parameters and rope_scaling differ on {key}")
    if (theta := scaling.pop("rope_theta", None)) is not None:
        raw["rope_theta"] = theta
    return raw | {"rope_scaling": scaling} if spellings else raw


def convert(raw: object, schema: type[T], file: str = "config.json") -> T:
    try:
        return msgspec.convert(raw, schema, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's {file} cannot be used: {error}") from error
