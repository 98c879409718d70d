"""The settings as a command line."""

import argparse
from collections.abc import Sequence
from typing import Any

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings, flag_of, options


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    parser.add_argument("--config", metavar="FILE", help="Flags in YAML. The command line wins.")
    Settings.add_cli_args(parser)
    # So that a flag given at its default can still win over the file.
    parser.set_defaults(**{option.name: None for option in options()})


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """What the command line and its config file say, not yet checked. Raises StartupError."""
    if args.model and args.model_path:
        raise StartupError("--model-path: the model is named twice; drop one")
    flags = {option.name: getattr(args, option.name) for option in options()}
    flags["model_path"] = args.model or args.model_path
    given = {name: value for name, value in flags.items() if value is not None}
    if args.config is None:
        return given
    from sapwood.cli.config_file import read_config_file  # few starts need YAML

    try:
        return read_config_file(args.config) | given
    except ValueError as error:
        raise StartupError(f"--config {args.config}: {error}") from None


def settings_from_args(args: argparse.Namespace) -> Settings:
    """Raises StartupError, naming the flag, if a value is wrong."""
    try:
        return Settings(**given_settings(args))
    except ValueError as error:
        name, _, problem = str(error).partition(": ")
        raise StartupError(f"{flag_of(name)}: {problem}") from None


def settings_from_argv(argv: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser()
    add_settings_flags(parser)
    return settings_from_args(parser.parse_args(argv))
