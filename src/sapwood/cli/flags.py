"""The settings as a command line."""

import argparse
from collections.abc import Sequence

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings, flag_of


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    Settings.add_cli_args(parser)


def settings_from_args(args: argparse.Namespace) -> Settings:
    """Raises StartupError, naming the flag, if a value is wrong."""
    if args.model and args.model_path:
        raise StartupError("--model-path: the model is named twice; drop one")
    named = argparse.Namespace(**{**vars(args), "model_path": args.model or args.model_path})
    try:
        return Settings.from_cli_args(named)
    except ValueError as error:
        name, _, problem = str(error).partition(": ")
        raise StartupError(f"{flag_of(name)}: {problem}") from None


def settings_from_argv(argv: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser()
    add_settings_flags(parser)
    return settings_from_args(parser.parse_args(argv))
