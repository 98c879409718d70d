"""Parquet, through pyarrow, which is an extra."""

import json
from contextlib import suppress
from typing import Any, BinaryIO

from msgspec import UNSET, Raw

from sapwood.protocol.errors import StartupError
from sapwood.storage.tables.table import (
    Cell,
    Columns,
    Table,
    as_json,
    cell_at,
    check_width,
    text_of,
    unreadable,
)

MAGIC = b"PAR1"


def library() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise StartupError("Parquet needs the extra `parquet`: pip install pyarrow") from None
    return pyarrow


def read(file: BinaryIO) -> Table:
    arrow = library()
    try:
        given = arrow.parquet.ParquetFile(file).read()
        check_width(given.num_columns)
        rows = list(zip(*map(_cells_of, given.columns), strict=True))
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise unreadable(f"cannot be read as Parquet: {error}") from None
    numbers = list(range(1, len(rows) + 1))
    return Table(given.column_names, [*rows], numbers, unit="row", arrow=given)


def _cells_of(column: Any) -> list[Cell]:
    """Arrow spells what Python's own types would round or lengthen."""
    types, kind = library().types, column.type
    if types.is_floating(kind) or types.is_decimal(kind):
        texts = column.cast("string").to_pylist()
        return [None if x in (None, "nan") else x if "inf" in x else Raw(x) for x in texts]
    is_moment = types.is_temporal(kind) and not types.is_duration(kind)  # it would lose its unit
    cells: list[Cell] = (column.cast("string") if is_moment else column).to_pylist()
    return cells


def write(file: BinaryIO, table: Table, added: Columns) -> None:
    arrow = library()
    if (whole := table.arrow) is None:
        columns = ([cell_at(row, place) for row in table.rows] for place in range(len(table.names)))
        whole = arrow.table([*map(_array_of, columns)], names=table.distinct_names())
    for name, cells in added.items():
        whole = whole.append_column(name, _array_of(cells))
    arrow.parquet.write_table(whole, file)


def _array_of(cells: list[Cell]) -> Any:
    """Typed, if one type holds every cell unchanged, and otherwise text."""
    arrow = library()
    cells = [None if cell is UNSET else cell for cell in cells]
    if not all(cell is None or isinstance(cell, str) for cell in cells):
        with suppress(arrow.ArrowException, OverflowError, ValueError):
            values = json.loads(as_json(cells))
            array = arrow.array(values)
            arrow.parquet.write_table(arrow.table({"": array[:0]}), arrow.BufferOutputStream())
            if array.to_pylist() == values:
                return array
    return arrow.array([None if cell is None else text_of(cell) for cell in cells], "string")
