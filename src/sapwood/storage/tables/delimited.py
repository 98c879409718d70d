"""CSV and TSV."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

from sapwood.storage.tables.table import (
    Cell,
    Columns,
    Table,
    cell_at,
    check_width,
    folded,
    no_such_column,
    text_of,
    unreadable,
)

MAX_TITLE_ROWS = 50
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ud800"  # for a single column: no decoded text holds it
_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)  # Excel's
_FORMULA = re.compile(r"[\s\0]*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*-\d+(\.\d+)?\s*")


@dataclass(frozen=True)
class _TableHeader:
    names: list[str]
    separator: str
    num_lines: int  # up to its end
    above: list[list[str]]


def read(lines: list[str], wanted: Sequence[str]) -> Table:
    """`lines` have their ends. The header is the first row that has the `wanted` names."""
    csv.field_size_limit(2**31 - 1)
    separators = _SEPARATORS
    if lines and (declared := _DECLARATION.fullmatch(lines[0])):
        separators, lines[0] = declared[1], "\n"
    header = _find_header(lines, separators, wanted)
    check_width(len(header.names))
    dialect: dict[str, Any] = {"delimiter": header.separator}
    names = header.names
    if len(names) == 1:
        dialect["delimiter"] = _NO_SEPARATOR
    elif _is_spaced(names):
        dialect["skipinitialspace"] = True
        names = next(csv.reader([header.separator.join(names)], **dialect))

    title = " ".join(cell.strip() for row in header.above for cell in row if cell.strip())
    table = Table(names, title=title, separator=header.separator)
    for number, row in _body(lines, header, dialect):
        if _num_filled(row[len(names) :]):
            raise unreadable(
                f"line {number} has {len(row)} cells, but the header has {len(names)}: put a cell "
                f"that holds {header.separator!r} in double quotes, or name every column"
            )
        table.rows.append(tuple(row[: len(names)]))
        table.numbers.append(number)
    return table


def _find_header(lines: list[str], separators: str, wanted: Sequence[str]) -> _TableHeader:
    openings = [_opening(lines, separator) for separator in separators]
    keys = set(map(folded, wanted))

    def num_wanted(row: _TableHeader) -> int:
        return len(keys.intersection(map(folded, row.names)))

    rows = [row for opening in openings for row in opening]
    if not all(openings):  # as with nothing but separators
        raise unreadable("the file has no rows")
    best = max(rows, key=lambda row: (num_wanted(row), -row.num_lines, len(row.names)))
    if not num_wanted(best):
        wide = [row for row in rows if _num_filled(row.names) > 1] or rows
        first = min(wide, key=lambda row: (_is_spaced(row.names), row.num_lines))
        raise no_such_column(wanted[0], first.names)
    if _num_filled(best.names) == 1:  # a title may be the very name of a column
        following = (row for row in rows if len(row.above) == len(best.above) + 1)
        headers = (x for x in following if num_wanted(x) and _num_filled(x.names) > 1)
        best = next(headers, best)
    for row in best.above:
        is_prose = _is_spaced(row) and not _is_spaced(best.names)
        if _num_filled(row) >= max(2, _num_filled(best.names)) and not is_prose:
            raise unreadable(
                f"{wanted[0]!r} is first found on line {best.num_lines}, below a row that is as "
                f"wide ({best.separator.join(row)[:80]!r}): if that is the header, name one of "
                "its columns, and otherwise delete it"
            )
    return best


def _opening(lines: list[str], separator: str) -> list[_TableHeader]:
    """The first rows that are not empty, each as if it were the header."""
    reader = csv.reader(lines, delimiter=separator)
    rows: list[_TableHeader] = []
    with suppress(csv.Error):
        for row in islice(filter(_num_filled, reader), MAX_TITLE_ROWS + 1):
            rows.append(
                _TableHeader(row, separator, reader.line_num, [each.names for each in rows])
            )
    return rows


def _body(
    lines: list[str], header: _TableHeader, dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each after the number of its first line."""
    body, separator = lines[header.num_lines :], dialect["delimiter"]
    # Without commas to hide, people and Google Sheets write quotation marks as any other character.
    widths = {line.count(separator) + 1 for line in body if line.strip()}
    may_be_plain = separator in ("\t", _NO_SEPARATOR) and widths == {len(header.names)}
    is_plain = False
    reader, num_read = csv.reader(body, strict=True, **dialect), 0
    try:
        for _ in reader:
            # Two stray marks would make one cell of all the whole rows between them.
            is_plain |= may_be_plain and separator == "\t" and reader.line_num > num_read + 1
            num_read = reader.line_num
    except csv.Error:
        if not (is_plain := may_be_plain):
            raise unreadable(
                f"line {header.num_lines + num_read + 1}: a cell opens with a double quote, and "
                'does not end with one: put the whole cell in quotes, and write each inside as ""'
            ) from None
    if is_plain:
        dialect = dialect | {"quoting": csv.QUOTE_NONE}
    reader, num_read = csv.reader(body, **dialect), 0
    for row in reader:
        if _num_filled(row):
            yield header.num_lines + num_read + 1, row
        num_read = reader.line_num


def _is_spaced(row: list[str]) -> bool:
    """As in `id, prompt`."""
    return len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])


def _num_filled(row: list[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def write(file: BinaryIO, table: Table, added: Columns) -> None:
    encoding = "utf-8-sig" if table.has_byte_order_mark else "utf-8"
    text = io.TextIOWrapper(file, encoding, newline="")
    writer = csv.writer(text, delimiter=table.separator)
    # Some spreadsheets split at any separator, which would start a cell in the middle of an answer.
    quoter = csv.writer(text, delimiter=table.separator, quoting=csv.QUOTE_ALL)
    others = set(_SEPARATORS) - {table.separator}
    writer.writerow([*table.names, *added])
    places = range(len(table.names))
    for row, *cells in zip(table.rows, *added.values(), strict=True):
        own, new = [text_of(cell_at(row, place)) for place in places], [*map(_inert, cells)]
        (writer if others.isdisjoint("".join(new)) else quoter).writerow(own + new)
    text.detach()


def _inert(cell: Cell) -> str:
    """A spreadsheet runs what opens like a formula, unless an apostrophe comes first."""
    text = text_of(cell)
    is_formula = isinstance(cell, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
