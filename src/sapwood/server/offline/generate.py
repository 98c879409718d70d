"""Tells a file of requests from a table, and has it answered."""

import io
from pathlib import Path
from typing import BinaryIO

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ServerArgs
from sapwood.server.offline.bodies import REQUEST_FIELDS
from sapwood.server.offline.requests import answer_requests
from sapwood.server.offline.rows import answer_rows
from sapwood.server.offline.task import RowTask
from sapwood.server.stored.lines import read_lines
from sapwood.storage.output import has_records
from sapwood.storage.tables import formats, objects
from sapwood.storage.tables.table import PROMPT_COLUMN, as_json, unreadable


def generate(args: ServerArgs, task: RowTask, source: Path, target: Path, overwrites: bool) -> int:
    """Returns how many lines or rows failed.

    Raises StartupError for a file that it must not use, before the model is loaded.
    """
    if target.is_file() and target.samefile(source):
        raise StartupError("--output: is the input file: name another")
    with source.open("rb") as given:
        file: BinaryIO = given if given.seekable() else io.BytesIO(given.read())
        kind = formats.format_of(source, file, task.columns)
        if kind in ("lines", "array") and not (task.names_columns or task.answer_column):
            lines = file if kind == "lines" else _as_lines(file)
            if lines and _holds_requests(lines, args, task, target):
                return answer_requests(args, task, lines, target, overwrites)
        table = formats.read(file, kind, task.columns)
    if not table.rows:
        raise unreadable("the file has no requests, and no rows")
    write = formats.writer_for(target, source, kind, table)
    return answer_rows(args.split()[1], task, table, write, target, overwrites)


def _as_lines(file: BinaryIO) -> BinaryIO | None:
    """An array's objects, one to a line. None if it is a list of prompts."""
    items = objects.items_of("".join(formats.lines_of(file)))
    if all(isinstance(item, str) for item in items):
        return None
    return io.BytesIO(b"\n".join(map(as_json, items)))


def _holds_requests(file: BinaryIO, args: ServerArgs, task: RowTask, target: Path) -> bool:
    """Objects that have a `prompt` could be either. They are rows only if something says so."""
    if has_records(target):
        return True
    if formats.names_a_table(target):  # which records are not
        return False
    return not task.settings or any(
        PROMPT_COLUMN not in (line.given or ()) or REQUEST_FIELDS & line.body.keys()
        for line in read_lines(file, args.max_body_mb << 20, "", None)
        if not line.error
    )
