"""Picks the command, and turns a failure to start into one line."""

import argparse
import difflib
import importlib
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from sapwood.cli.respelling import respelled
from sapwood.protocol.errors import StartupError, WorkerError
from sapwood.version import __version__

# Each is a module of this package with `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "serve": "Serve one model, or several, over HTTP.",
    "chat": "Talk to a model, or to a server, in the terminal.",
    "generate": "Answer a table of prompts or a file of requests, and resume if interrupted.",
    "check": "Compare a model's logprobs with transformers'.",
    "bench": "Measure speed, offline or against a server.",
    "pull": "Download models from the Hugging Face Hub.",
    "list": "List the models that have been downloaded.",
    "rm": "Delete downloaded models.",
    "ps": "Show a server's models, and which are loaded.",
}
_EXAMPLE = "For instance: sapwood chat HuggingFaceTB/SmolLM2-135M-Instruct"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line: the usage that argparse would add is a screen long."""
        message = re.sub(r"(--[\w-]+)=\S+", r"\1", message)  # the value may be a key
        self.exit(2, f"sapwood: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        run, args = parse(sys.argv[1:] if argv is None else argv)
        return run(args)
    except (StartupError, WorkerError) as error:
        print("sapwood:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`. The flush at exit would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def parse(argv: Sequence[str]) -> tuple[Callable[[argparse.Namespace], int], argparse.Namespace]:
    """Imports the chosen command alone, so that none pays for another's libraries."""
    about = "A fast serving engine for language and vision models."
    parser = _Parser(prog="sapwood", description=about, epilog=_EXAMPLE)
    parser.add_argument("--version", action="version", version=f"sapwood {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    if not argv:
        parser.exit(2, parser.format_help())
    if argv[0] == "help":
        argv = [*argv[1:2], "--help"]
    if argv[0].isalpha() and argv[0] not in _COMMANDS and (hint := _suggestion(argv[0], _COMMANDS)):
        parser.error(f"no such command: {argv[0]}{hint}")
    word, own_flags = argv[0].partition("=")[0], parser._option_string_actions
    if word.startswith("-") and word not in own_flags:
        hint = _suggestion(word, own_flags) or "; a command comes before its flags"
        parser.error(f"unrecognized argument: {word}{hint}")
    name = parser.parse_args(argv[:1]).command

    command = importlib.import_module(f"sapwood.cli.{name}")
    parser = _Parser(f"sapwood {name}", "%(prog)s [MODEL] [flags]", _COMMANDS[name])
    command.add_arguments(parser)
    try:
        words = respelled(argv[1:], parser._option_string_actions)
    except ValueError as error:
        parser.error(str(error))
    args, unknown = parser.parse_known_args(words)
    if unknown:  # only the first is shown: the value of a misspelt flag may be a key
        word = unknown[0].partition("=")[0]
        hint = _suggestion(word, parser._option_string_actions) if word.startswith("-") else ""
        parser.error(f"unrecognized argument: {word}{hint}")
    return command.run, args


def _suggestion(word: str, known: Iterable[str]) -> str:
    """Dashes in front count for nothing, or every short flag would look like every other."""
    by_stem = {each.lstrip("-"): each for each in known}
    closest = difflib.get_close_matches(word.lstrip("-").replace("_", "-"), by_stem, 1, cutoff=0.66)
    return f"; did you mean {by_stem[closest[0]]}?" if closest else ""
