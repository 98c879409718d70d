"""Runs a file of requests without a server."""

import asyncio
import io
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from sapwood.engine.api.progress import progress
from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings, ServerArgs, ServerSettings
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.endpoints import ENDPOINTS
from sapwood.server.stored.lines import Line, read_lines
from sapwood.server.stored.provenance import provenance_of
from sapwood.server.stored.runner import BatchRunner, LineResult
from sapwood.storage.output import Output
from sapwood.storage.provenance import Provenance

_MAX_SHOWN_ERRORS = 10
_QUEUE_FACTOR = 4  # the scheduler orders what waits by shared prefix, so let it see ahead


def generate(args: ServerArgs, source: Path, target: Path, *, overwrites: bool) -> int:
    """Returns how many lines failed.

    Raises StartupError for a file that it must not use, before the model is loaded.
    """
    _, settings = args.split()
    if target.is_file() and target.samefile(source):
        raise StartupError("--output: is the input file: name another")
    with source.open("rb") as given:
        file: BinaryIO = given if given.seekable() else io.BytesIO(given.read())
        # The model's name is part of each id, so one model never resumes another's output.
        name = settings.served_model_name
        lines = partial(read_lines, file, args.max_body_mb << 20, name, None)
        ids = [line.id for line in lines()]
        if not ids:
            raise StartupError("--input: the file has no requests")
        pinned = cache(partial(pin_commits, settings))  # so that what is recorded is what runs
        made_with = cache(lambda: provenance_of(pinned()))
        with closing(Output(target, ids, overwrites, made_with)) as output:
            if output.num_unchecked:
                print(
                    f"{output.num_unchecked:,} results are from a Sapwood that did not record its "
                    "settings, and are kept: if those were others, pass --overwrite",
                    file=sys.stderr,
                )
            num_kept = len(output)
            errors: dict[int, str] = {}
            if num_left := len(ids) - num_kept:
                left = (line for line in lines() if line.id not in output)
                errors = _answer(pinned(), made_with(), left, num_left, output)
            output.sort()

    for number in sorted(errors)[:_MAX_SHOWN_ERRORS]:
        print(errors[number], file=sys.stderr)
    counts = f"{len(ids) - len(errors):,} of {len(ids):,} requests answered"
    counts += f" ({num_kept:,} by an earlier run)" * bool(num_kept)
    counts += f", {len(errors):,} failed" * bool(errors)
    print(f"{counts}: {target}", file=sys.stderr)
    return len(errors)


def _answer(
    settings: ModelSettings,
    made_with: Provenance,
    lines: Iterator[Line],
    count: int,
    output: Output,
) -> dict[int, str]:
    """Returns the message for each line that failed."""
    errors = {}
    catalog = Catalog(
        ServerSettings(skip_server_warmup=True), [settings.replace(idle_timeout=None)]
    )
    try:
        catalog.open()
        with progress(count, is_shown=True) as advance:

            async def keep(result: LineResult) -> None:
                output.add(result.line.id, result.record)
                advance(result)
                if result.problem:
                    errors[result.line.number] = result.problem.message

            runner = BatchRunner(catalog, ENDPOINTS, _QUEUE_FACTOR, made_with)
            asyncio.run(runner.run(lines, ANONYMOUS, keep))
    finally:
        catalog.shutdown()
    return errors
