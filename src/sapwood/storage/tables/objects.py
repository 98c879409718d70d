"""JSON: an object for each row, one to a line or in an array, or one for each column."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from msgspec import UNSET, Raw

from sapwood.protocol.json import Json, on_one_line
from sapwood.storage.tables.table import (
    PROMPT_COLUMN,
    Columns,
    Table,
    as_json,
    check_width,
    folded,
    free_name,
    unreadable,
)


def _distinct(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {name[:40]!r} twice: rename one")
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_distinct, parse_int=Raw, parse_float=Raw, parse_constant=Raw
)


def decode(text: str) -> Any:
    """Raises ValueError."""
    try:
        value = _DECODER.decode(text)
        as_json(value)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("an escape spells half of a character: mend or delete it") from None
    return value


def read_lines(lines: Iterable[str]) -> Table:
    def items() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(lines, 1):
            try:
                if text := line.lstrip("\ufeff").strip():
                    yield number, decode(text)
            except json.JSONDecodeError as error:
                problem = f"not valid JSON ({error.msg}, at character {error.pos + 1})"
                raise unreadable(f"line {number}: {problem}") from None
            except ValueError as error:
                raise unreadable(f"line {number}: {error}") from None

    return _table_of(items(), "line")


def read_array(text: str) -> Table:
    return _table_of(enumerate(items_of(text), 1), "row")


def holds_columns(text: str) -> bool:
    """As pandas saves a table by default: `{"prompt": {"0": "Oak", "1": "Ash"}}`."""
    try:
        columns = decode(text).values()
    except ValueError:
        return False
    first, *others = ([*each] if isinstance(each, dict) else [] for each in columns)
    if not others:  # it may be a request with nothing but its `body`
        return bool(first) and all(map(str.isdigit, first))
    return bool(first) and all(labels == first for labels in others)


def read_columns(text: str) -> Table:
    """Rows' labels become a column, unless they only count."""
    columns: dict[str, Json] = decode(text)
    labels = [*next(iter(columns.values()))]
    if labels != [*map(str, range(len(labels)))]:
        name = free_name("index", set(map(folded, columns)))
        columns = {name: dict(zip(labels, labels, strict=True))} | columns
    rows = ({name: column[label] for name, column in columns.items()} for label in labels)
    return _table_of(enumerate(rows, 1), "row")


def items_of(array: str) -> list[Any]:
    try:
        return list(decode(array))
    except ValueError as error:
        raise unreadable(f"not a valid JSON array: {error}") from None


def _table_of(items: Iterable[tuple[int, Any]], unit: str) -> Table:
    table, names = Table([], unit=unit), dict[str, None]()
    for number, item in items:
        row = {PROMPT_COLUMN: item} if isinstance(item, str) else item
        if not isinstance(row, dict):
            raise unreadable(f"{unit} {number}: must be a JSON object, or a prompt in quotes")
        if row:
            names.update(dict.fromkeys(row))
            check_width(len(names))
            table.rows.append(tuple(row.get(name, UNSET) for name in names))
            table.numbers.append(number)
    table.names = [*names]
    return table


def _encoded_rows(table: Table, added: Columns) -> Iterator[bytes]:
    names = table.distinct_names()
    for row, *cells in zip(table.rows, *added.values(), strict=True):
        own = {name: cell for name, cell in zip(names, row, strict=False) if cell is not UNSET}
        yield on_one_line(as_json(own | dict(zip(added, cells, strict=True))))


def write_lines(file: BinaryIO, table: Table, added: Columns) -> None:
    file.writelines(row + b"\n" for row in _encoded_rows(table, added))


def write_array(file: BinaryIO, table: Table, added: Columns) -> None:
    rows = enumerate(_encoded_rows(table, added))
    file.write(b"[")
    file.writelines((b",\n" if place else b"\n") + row for place, row in rows)
    file.write(b"\n]\n")
