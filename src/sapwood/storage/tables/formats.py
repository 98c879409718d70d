"""Tells a file's format, and reads or writes a table in it."""

import codecs
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Literal

from sapwood.protocol.errors import StartupError
from sapwood.protocol.saved_text import UNDECODABLE, open_text
from sapwood.storage.tables import delimited, objects, parquet
from sapwood.storage.tables.table import PROMPT_COLUMN, Columns, Table, folded, unreadable

Format = Literal["delimited", "parquet", "lines", "array", "columns", "prompts"]
Writer = Callable[[BinaryIO, Table, Columns], None]

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys(_SEPARATORS, "delimited"),
    **{".parquet": "parquet", ".jsonl": "lines", ".ndjson": "lines", ".json": "array"},
}
_WRITERS: dict[Format, Writer] = {
    "delimited": delimited.write,
    "parquet": parquet.write,
    "lines": objects.write_lines,
    "array": objects.write_array,
    "columns": objects.write_array,
    "prompts": objects.write_lines,
}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_PACKED = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # a ZIP, an old workbook, gzip
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HEAD_CHARACTERS = 1 << 20
_OBJECT_LINE = re.compile(r'\A\s*\{|^[ \t\ufeff]*\{\s*"', re.MULTILINE)
_HEADER = re.compile(r'(?i)(,|[;|\t] *)"?prompt"? *([,;|\t]|$)|^"?prompt"? *[,;|\t]')
# Not a bad first line of JSONL, nor a prompt that opens with "[INST]" or "[[Oak]]".
_ARRAY = re.compile(r'\s*\[(?![^\n]*\]\s*\n\s*\{)\s*([{"\]]|\[\s*["\d])')
_NESTED = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\{')


def format_of(path: Path, file: BinaryIO, wanted: Sequence[str]) -> Format:
    """By the content as far as that tells, since a pipe has no name and a `.txt` may hold any."""
    file.seek(0)
    start, named = file.read(4), _SUFFIXES.get(path.suffix.lower())
    if start.startswith(_PACKED):
        raise unreadable("is a workbook or an archive: save it as CSV UTF-8, or unpack it")
    if start == parquet.MAGIC or named == "parquet":
        return "parquet"
    text = open_text(file)
    head = text.read(_HEAD_CHARACTERS)
    text.detach()
    if _ARRAY.match(head) and named != "delimited":
        return "array"
    if named != "lines" and _NESTED.match(head) and objects.holds_columns("".join(lines_of(file))):
        return "columns"
    if _OBJECT_LINE.match(head) or (named != "delimited" and _OBJECT_LINE.search(head)):
        return "lines"
    is_table = named == "delimited" or {*map(folded, wanted)} != {PROMPT_COLUMN}
    return "delimited" if is_table or _opens_a_table(head) else "prompts"


def _opens_a_table(head: str) -> bool:
    lines = [*filter(None, head.split("\n")), "", ""][: delimited.MAX_TITLE_ROWS + 1]
    is_tabbed = "\t" in lines[0] and "\t" in lines[1]
    has_header = folded(lines[0].strip('"')) == PROMPT_COLUMN or any(map(_HEADER.search, lines))
    return is_tabbed or has_header


def read(file: BinaryIO, kind: Format, wanted: Sequence[str]) -> Table:
    """`wanted` are names that its header should have."""
    if kind == "parquet":
        return parquet.read(file)
    lines = lines_of(file)
    if kind == "lines":
        return objects.read_lines(lines)
    if kind == "array":
        return objects.read_array("".join(lines))
    if kind == "columns":
        return objects.read_columns("".join(lines))
    if kind == "prompts":
        numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
        return Table([PROMPT_COLUMN], [(lines[x - 1].rstrip("\r\n"),) for x in numbers], numbers)
    file.seek(0)
    has_mark = file.read(4).startswith(_MARKS)
    return replace(delimited.read(lines, wanted), has_byte_order_mark=has_mark)


def lines_of(file: BinaryIO) -> list[str]:
    text = open_text(file)
    text.reconfigure(newline="")  # a cell's own line breaks stay as they are
    lines = text.readlines()
    text.detach()
    for number, line in enumerate(lines, 1):
        if UNDECODABLE in line:
            raise unreadable(f"line {number} is not valid text: save the file as UTF-8")
    return lines


def names_a_table(path: Path) -> bool:
    """Whether it is the name of a format other than JSON."""
    suffix = path.suffix.lower()
    return suffix in _WORKBOOKS or _SUFFIXES.get(suffix) in ("delimited", "parquet")


def writer_for(
    target: Path, source: Path, kind: Format, table: Table
) -> Callable[[Columns, BinaryIO], None]:
    """In the format that the name of `target` asks for, or else in that of `source`."""
    suffix = target.suffix.lower()
    if suffix in _WORKBOOKS:
        raise StartupError("--output: cannot be a workbook: name a .csv, which spreadsheets open")
    has_own = kind == "delimited" and len(table.names) > 1 and suffix == source.suffix.lower()
    if suffix in _SEPARATORS and not has_own:
        table = replace(table, separator=_SEPARATORS[suffix])
    if (kind := _SUFFIXES.get(suffix, kind)) == "parquet":
        parquet.library()
    return lambda added, file: _WRITERS[kind](file, table, added)
