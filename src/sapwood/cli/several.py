"""The settings of each of a server's models, from the command line and the config file."""

import argparse
import re
from pathlib import Path
from typing import Any

from sapwood.cli.flags import flag_errors, given_in_file, given_on_line
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ServerArgs, flag_of

# These describe one checkpoint, so given for all of several they are a slip.
_OF_ONE = (
    *("served_model_name", "tokenizer_path", "revision", "chat_template", "is_embedding"),
    *("json_model_override_args", "lora_paths", "speculative_draft_model_path"),
    *("speculative_config", "tool_call_parser", "reasoning_parser", "mmproj"),
)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(:.+)?")  # with any GGUF file's tag


def models_from_args(args: argparse.Namespace) -> list[ServerArgs]:
    """The command line outranks a model's entry in the file, and that the rest of the file.

    Models that are named on the command line replace the file's, but keep their entries there.
    """
    in_file = given_in_file(args)
    entries: list[dict[str, Any]] = in_file.pop("models", [])
    if entries and "model_path" in in_file:
        raise StartupError(f"--config {args.config}: has both model and models: keep one")
    on_line = given_on_line(args, file_has_model=bool(entries) or "model_path" in in_file)
    if not (args.model or args.model_path) and "model_path" in on_line:
        _refuse_models_as_keys(on_line["api_key"][1:])
    if first := on_line.pop("model_path", None):
        entries = [_entry_for(name, entries) for name in (first, *args.more_models)]
    for name in _OF_ONE if len(entries) > 1 else ():
        if name in in_file | on_line:
            raise StartupError(
                f"{flag_of(name)}: is about one model: put it in that one's entry under `models` "
                "in a --config file"
            )
    models = []
    for entry in entries or [{}]:
        try:
            with flag_errors():
                models.append(ServerArgs(**in_file | entry | on_line))
        except StartupError as error:
            is_own = len(entries) > 1 and any(flag_of(name) in str(error) for name in entry)
            raise StartupError(f"{entry['model_path']}: {error}") if is_own else error from None
    return models


def _entry_for(name: str, entries: list[dict[str, Any]]) -> dict[str, Any]:
    found = (
        x for key in ("served_model_name", "model_path") for x in entries if x.get(key) == name
    )
    return next(found, {"model_path": name})


def _refuse_models_as_keys(keys: list[str]) -> None:
    """After `--api-key KEY A B`, anyone who knew the name A would have a key."""
    if any(_HUB_ID.fullmatch(key) or Path(key[:255]).exists() for key in keys):
        raise StartupError("--api-key: one of its words may be a model: name those before it")
