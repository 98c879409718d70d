"""`sapwood generate`."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path

import msgspec

from sapwood.cli.flags import (
    FOR_LISTENING,
    add_reply_flags,
    add_settings_flags,
    flag_errors,
    settings_from_args,
    warn_of_unread,
)
from sapwood.grammar.schemas import unwrapped
from sapwood.protocol.errors import StartupError
from sapwood.protocol.json import Json
from sapwood.protocol.saved_text import decode_text
from sapwood.protocol.schema import Positive, convert, valid_text
from sapwood.server.offline.task import RowTask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        "-i",
        required=True,
        type=Path,
        metavar="FILE",
        help="A table (CSV, TSV, JSONL, JSON or Parquet), one prompt a line, or a batch file.",
    )
    parser.add_argument(
        "--output",
        "-o",
        required=True,
        type=Path,
        metavar="FILE",
        help="Where the results go. Those of an earlier run are not computed again.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Start the output afresh.")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt-column", metavar="NAME", help="Holds the prompts. [prompt]")
    prompt.add_argument(
        "--template", metavar="TEXT", help="Makes each prompt of columns: 'Translate: {title}'."
    )
    parser.add_argument("--answer-column", metavar="NAME", help="Gets the answers. [answer]")
    add_reply_flags(parser)
    parser.add_argument(
        "--schema",
        metavar="JSON",
        help="A JSON Schema for each answer, or its file. Its fields become columns.",
    )
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_from_args(args)
    warn_of_unread(args, FOR_LISTENING)
    task = _task_of(args)
    from sapwood.server.offline.generate import generate  # not for --help or a bad flag

    try:
        num_failed = generate(settings, task, args.input, args.output, args.overwrite)
    except OSError as error:
        raise StartupError(f"{error.filename or args.output}: {error.strerror}") from None
    except KeyboardInterrupt:
        print("sapwood: interrupted: run the same command to resume", file=sys.stderr)
        raise
    return 1 if num_failed else 0


def _task_of(args: argparse.Namespace) -> RowTask:
    from sapwood.engine.inputs.params import SamplingParams  # brings NumPy, which --help can spare

    with flag_errors():
        for name in "prompt_column", "template", "answer_column", "system":
            valid_text(getattr(args, name) or "", name)
        convert(args.max_tokens, Positive | None, "max_tokens")
        convert({"temperature": args.temperature}, SamplingParams)
    given = {field.name: getattr(args, field.name) for field in fields(RowTask)}
    given["schema"] = None if args.schema is None else _schema_of(args.schema)
    task = RowTask(**given)
    if not task.columns:
        raise StartupError("--template: names no column: write one in braces, as in {review}")
    return task


def _schema_of(given: str) -> Json:
    import jsonschema  # slow to import

    try:
        text = given if given.lstrip().startswith("{") else decode_text(Path(given).read_bytes())
        schema: Json = unwrapped(msgspec.json.decode(text, type=Json))
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except OSError as error:
        raise StartupError(f"--schema: {given[:80]}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"--schema: {error}") from None
    except jsonschema.SchemaError as error:
        raise StartupError(f"--schema: at {error.json_path}, {error.message[:200]}") from None
    return schema
