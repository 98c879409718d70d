"""Writes rows whose text is gone from the database's file once they are deleted.

`secure_delete` zeroes a deleted row, but not the copies that SQLite left between rows when it last
moved them about a page: a few deleted rows in a thousand survive so. Only the start of a long row
lies in such a page. The rest fills whole overflow pages, which are never copied, and are zeroed
when freed. So zeros before and after the text push all of it there:

    | plain columns, lead | text, tail: a whole number of overflow pages |

The sizes are those of https://www.sqlite.org/fileformat.html#b_tree_pages.
"""

from collections.abc import Mapping
from sqlite3 import Connection
from typing import Any

Row = dict[str, Any]


def padded(connection: Connection, **texts: bytes | None) -> Row:
    """Takes all of a row's columns of text, and adds `lead`, `tail` and the text's `num_bytes`."""
    (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
    num_bytes = sum(map(len, filter(None, texts.values())))
    lead = bytes(page_bytes // 8)  # no less than the least that stays in the row's own page
    tail = bytes(-num_bytes % (page_bytes - 4))
    return {**texts, "lead": lead, "tail": tail, "num_bytes": num_bytes}


def insert(connection: Connection, table: str, row: Mapping[str, Any]) -> None:
    places = ", ".join(f":{name}" for name in row)
    connection.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({places})", row)


def update(connection: Connection, table: str, row_id: str, changes: Mapping[str, Any]) -> None:
    settings = ", ".join(f"{name} = :{name}" for name in changes)
    connection.execute(f"UPDATE {table} SET {settings} WHERE id = :id", {**changes, "id": row_id})
