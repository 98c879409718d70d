"""`sapwood generate`."""

import argparse
import sys
from pathlib import Path

from sapwood.cli.flags import FOR_LISTENING, add_settings_flags, settings_from_args, warn_of_unread
from sapwood.protocol.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        "-i",
        required=True,
        type=Path,
        metavar="FILE",
        help="Requests, one JSON object a line: a batch file of OpenAI's, or bodies alone.",
    )
    parser.add_argument(
        "--output",
        "-o",
        required=True,
        type=Path,
        metavar="FILE",
        help="Where the results go. Those that it holds already are not computed again.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Start the output afresh.")
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_from_args(args)
    warn_of_unread(args, FOR_LISTENING)
    from sapwood.server.offline import generate  # not for --help or a bad flag

    try:
        num_failed = generate(settings, args.input, args.output, overwrites=args.overwrite)
    except OSError as error:
        raise StartupError(f"{error.filename or args.output}: {error.strerror}") from None
    except KeyboardInterrupt:
        print("sapwood: interrupted: run the same command to resume", file=sys.stderr)
        raise
    return 1 if num_failed else 0
