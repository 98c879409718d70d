"""Answers a file of requests, with a batch's record for each."""

import json
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ServerArgs
from sapwood.server.endpoints import ENDPOINTS
from sapwood.server.http.errors import Problem
from sapwood.server.offline.answering import answer, loaded, tally, tell, tell_errors
from sapwood.server.offline.bodies import completed
from sapwood.server.offline.task import RowTask
from sapwood.server.stored.lines import Line, read_lines
from sapwood.server.stored.provenance import provenance_of
from sapwood.server.stored.runner import LineResult, failure
from sapwood.storage.output import Output


def answer_requests(
    args: ServerArgs, task: RowTask, file: BinaryIO, target: Path, overwrites: bool
) -> int:
    """Returns how many lines failed."""
    _, settings = args.split()
    # These are part of each id, so that not even a record without `made_with` is taken amiss.
    salt = settings.served_model_name + (json.dumps(task.settings) if task.settings else "")

    def lines() -> Iterator[Line]:
        return (completed(x, task) for x in read_lines(file, args.max_body_mb << 20, salt, None))

    ids, errors = [], {}
    for line in lines():
        ids.append(line.id)
        if line.error:
            errors[line.number] = f"line {line.number}: {line.error}"
    if not ids:
        raise StartupError("--input: the file has no requests")
    tell_errors(errors)
    num_bad, errors = len(errors), {}
    if num_bad == len(ids):
        raise StartupError(
            "--input: no line is a request. If the file is a table, name its column of prompts "
            "with --prompt-column"
        )

    pinned = cache(partial(pin_commits, settings))  # so that what is recorded is what runs
    made_with = cache(lambda: provenance_of(pinned(), task.settings))
    with closing(Output(target, ids, overwrites, made_with)) as output:

        def keep(result: LineResult) -> None:
            output.add(result.line.id, result.record)
            if result.problem:
                errors[result.line.number] = result.problem.message

        _tell_of_earlier(output)
        num_kept = len(output)
        for line in lines() if num_bad else ():
            if line.error and line.id not in output:
                output.add(line.id, failure(line, Problem.of(line.error)).record)
        num_bad = len(output) - num_kept
        if num_left := len(ids) - len(output):
            left = (line for line in lines() if line.id not in output)
            with loaded(pinned()) as catalog:
                answer(catalog, ENDPOINTS, left, num_left, keep, made_with())
        output.sort()

    tell_errors(errors)
    num_failed = num_bad + len(errors)
    tell(f"{tally('requests', len(ids), num_kept, {'failed': num_failed})}: {target}")
    return num_failed


def _tell_of_earlier(output: Output) -> None:
    if output.num_unchecked:
        tell(
            f"{output.num_unchecked:,} results are from a Sapwood that did not record its "
            "settings, and are kept: if those were others, pass --overwrite"
        )
    if output.num_unasked:
        tell(
            f"{output.num_unasked:,} results answer lines that the input no longer has, and have "
            f"moved to {output.unasked_path}"
        )
