"""A model's JSON files as plain data, in one spelling. Loads no torch."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from sapwood.protocol.errors import StartupError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]


def read_any_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes(), object_hook=_untagged)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error


def _untagged(fields: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_any_json(path), dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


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


def refuse_draft_head(raw: dict[str, Any], name: str) -> None:
    if "draft_vocab_size" in raw or "speculators_model_type" in raw:
        raise StartupError(
            f"{name} is a draft head: serve the model that it was trained for, with "
            "--speculative-algorithm EAGLE3 and this as --speculative-draft-model-path"
        )
