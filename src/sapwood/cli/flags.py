"""The settings as a command line."""

import argparse
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ServerArgs, flag_of, groups, options

logger = logging.getLogger(__name__)

# The settings that only a listening server reads, and those that a file of requests needs too.
FOR_LISTENING = (
    *("host", "port", "log_level_http", "skip_server_warmup"),
    *("api_key", "admin_api_key", "ssl_certfile", "ssl_keyfile", "allowed_origins"),
    *("max_queued_requests", "file_storage_path", "shutdown_timeout", "enable_metrics"),
    *("enable_weight_updates", "load_dirs", "show_prompts", "profile_dir"),
    *("log_requests", "log_requests_level", "share_cache"),
    *("disable_storage", "response_lifetime_hours", "allow_remote_management"),
    *("max_memory_gb", "idle_timeout"),
)
FOR_THE_API = ("served_model_name", "enable_cache_report", "sampling_defaults", "max_body_mb")
_FOR_ANY_MODEL = ("device", "dtype", "quantization", "context_length", "tp_size")


class _ExtendNotingTails(argparse.Action):
    """argparse's `extend`. The last of several words after one flag may be the model instead."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, words: Any, _: Any = None
    ) -> None:
        setattr(args, self.dest, every := [*(getattr(args, self.dest) or ()), *words])
        if len(words) > 1:
            args.tail_indices = args.tail_indices | {self.dest: len(every) - 1}


def add_settings_flags(
    parser: argparse.ArgumentParser, first: Sequence[str] = _FOR_ANY_MODEL, lists_rest: bool = True
) -> None:
    """--help leads with the settings named in `first`. The rest work, listed or not."""
    parser.register("action", "extend", _ExtendNotingTails)
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="A folder, a GGUF file or a Hugging Face hub id."
    )
    leading = parser.add_argument_group("what most people need")
    by_name = {option.name: option for option in options()}
    for name in first:
        by_name[name].add_flag(leading)
    leading.add_argument(
        "--config", metavar="FILE", help="Flags in YAML or JSON. The command line wins."
    )
    for description, members in groups():
        group = parser.add_argument_group(description.partition("\n")[0].lower())
        for option in members:
            if option.name not in first:
                option.add_flag(group, lists_rest)
    # So that a flag given at its default can still win over the file.
    parser.set_defaults(tail_indices={}, **{option.name: None for option in options()})


def add_reply_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="The system prompt. [the model's]")
    parser.add_argument("--temperature", type=float, metavar="X", help="0 is greedy. [the model's]")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="The longest reply. [no limit]")


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """What the command line and its config file say, not yet checked. Raises StartupError."""
    in_file = given_in_file(args)
    if "models" in in_file:
        raise StartupError(f"--config {args.config}: only `sapwood serve` takes a list of models")
    return in_file | given_on_line(args, file_has_model="model_path" in in_file)


def given_on_line(args: argparse.Namespace, file_has_model: bool) -> dict[str, Any]:
    if args.model and args.model_path:
        raise StartupError("--model-path: the model is named twice; drop one")
    flags = {option.name: getattr(args, option.name) for option in options()}
    flags["model_path"] = args.model or args.model_path
    if not flags["model_path"] and (tail := args.tail_indices.get("api_key")):  # `KEY MODEL`
        if file_has_model:
            raise StartupError(
                "--api-key: its last word may be the model: name that before --api-key"
            )
        flags["api_key"] = list(args.api_key)
        flags["model_path"] = flags["api_key"].pop(tail)
    return {name: value for name, value in flags.items() if value is not None}


def given_in_file(args: argparse.Namespace) -> dict[str, Any]:
    if args.config is None:
        return {}
    from sapwood.cli.config_file import read_config_file  # few starts need YAML

    try:
        return read_config_file(args.config)
    except ValueError as error:
        raise StartupError(f"--config {args.config}: {error}") from None


def client_key(given: Mapping[str, Any]) -> str | None:
    """The key to send to a server, from `given_settings`."""
    with flag_errors():
        option = next(each for each in options() if each.name == "api_key")
        return next(iter(option.check(given.get("api_key", ()))), None)


def warn_of_unread(args: argparse.Namespace, names: Sequence[str]) -> None:
    """No refusal, so that a server's command line or config file can be used as it is."""
    if flags := [flag_of(name) for name in given_settings(args) if name in names]:
        logger.warning("No server starts, so these have no effect: %s", ", ".join(flags))


def settings_from_args(args: argparse.Namespace, **defaults: Any) -> ServerArgs:
    """`defaults` are a command's own. Raises StartupError, naming the flag, if a value is wrong."""
    with flag_errors():
        return ServerArgs(**defaults | given_settings(args))


def undrafted_settings(args: argparse.Namespace) -> ServerArgs:
    """For a command that makes no drafts unless a flag asks for them."""
    asks = given_settings(args).keys() & {"speculative_draft_model_path", "speculative_config"}
    return settings_from_args(args, speculative_algorithm="auto" if asks else "none")


@contextmanager
def flag_errors() -> Iterator[None]:
    """Turns the ValueError of a setting into a StartupError that names its flag."""
    try:
        yield
    except ValueError as error:
        name, _, problem = str(error).partition(": ")
        raise StartupError(f"{flag_of(name)}: {problem}") from None


def settings_from_argv(argv: Sequence[str]) -> ServerArgs:
    parser = argparse.ArgumentParser()
    add_settings_flags(parser)
    return settings_from_args(parser.parse_args(argv))
