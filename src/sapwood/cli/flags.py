"""The settings as a command line."""

import argparse
from collections.abc import Sequence

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings, flag_of, options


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


def flags_table() -> str:
    """The table of docs/flags.md."""
    rows = ["| Flag | Takes | Default | Meaning |", "|---|---|---|---|"]
    for option in options():
        rule = option.rule
        flags = ", ".join(f"`{flag}`" for flag in option.flags)
        values = "" if option.kind is bool else option.values
        is_blank = option.default is None or option.kind is bool
        default = rule.unset or ("" if is_blank else f"`{option.default}`")
        meaning = f"No effect, and warns. {rule.help}" if rule.no_effect else rule.help
        if rule.synonyms:
            meaning += "".join(f" `{old}` is `{new}`." for old, new in rule.synonyms.items())
        if rule.absent:
            names = ", ".join(f"`{name}`" for name in rule.absent)
            meaning += f" These warn and mean the default: {names}."
        rows.append(f"| {flags} | {values} | {default} | {meaning} |")
    return "\n".join(rows) + "\n"
