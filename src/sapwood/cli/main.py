"""Picks the command, and turns a failure to start into one line."""

import argparse
import importlib
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from sapwood import __version__
from sapwood.protocol.errors import StartupError, WorkerError

# Each is a module of this package with `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "serve": "Serve a model over HTTP.",
    "generate": "Run a file of requests offline, and resume if interrupted.",
    "check": "Compare a model's logprobs with transformers'.",
    "bench": "Measure speed, offline or against a server.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line: the usage that argparse would add is a screen long."""
        message = re.sub(r"(--[\w-]+)=\S+", r"\1", message)  # the value may be a key
        self.exit(2, f"sapwood: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except (StartupError, WorkerError) as error:
        print("sapwood:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(argv: list[str]) -> int:
    """Imports the chosen command alone, so that none pays for another's libraries."""
    parser = _Parser(prog="sapwood", description="A fast serving engine for language models.")
    parser.add_argument("--version", action="version", version=f"sapwood {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command

    command = importlib.import_module(f"sapwood.cli.{name}")
    parser = _Parser(f"sapwood {name}", "%(prog)s [MODEL] [flags]", _COMMANDS[name])
    command.add_arguments(parser)
    args, unknown = parser.parse_known_args(argv[1:])
    if unknown:  # only the first is shown: the value of a misspelt flag may be a key
        parser.error(f"unrecognized argument: {unknown[0]}")
    status: int = command.run(args)
    return status
