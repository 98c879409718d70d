"""Brings a store of format 1 to today's, within the caller's transaction."""

from collections.abc import Iterator
from sqlite3 import Connection

import msgspec

from sapwood.protocol.json import Json
from sapwood.storage import chains
from sapwood.storage.rows import Row, insert, padded
from sapwood.storage.schema import STATEMENTS

_TABLES = ("files", "batches", "results", "responses")


def needed_bytes(connection: Connection) -> int:
    """The log takes a copy of everything, and a row may gain a page there and in the file."""
    (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
    (num_pages,) = connection.execute("PRAGMA page_count").fetchone()
    counts = (connection.execute(f"SELECT count(*) FROM {each}").fetchone()[0] for each in _TABLES)
    return int(page_bytes * (num_pages + 2 * sum(counts)))


def upgrade(connection: Connection, heir: str) -> None:
    """Format 1 knew no tenants, so all that it holds becomes the `heir`'s."""
    query = "SELECT type, name FROM sqlite_master WHERE type != 'table' AND sql IS NOT NULL"
    for kind, name in connection.execute(query).fetchall():
        connection.execute(f"DROP {kind} {name}")
    connection.execute("DROP TABLE usage")
    for table in _TABLES:
        connection.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for statement in STATEMENTS:
        connection.execute(statement)
    for table, convert in zip(_TABLES, (_file, _batch, _result, _response), strict=True):
        for old in _drained(connection, f"old_{table}"):
            insert(connection, table, convert(connection, old) | {"tenant": heir})
        connection.execute(f"DROP TABLE old_{table}")


def _drained(connection: Connection, table: str) -> Iterator[Row]:
    """Oldest first. Each row goes as it is read, so that the new ones can have its pages."""
    while True:
        cursor = connection.execute(f"SELECT rowid, * FROM {table} ORDER BY rowid LIMIT 1")
        if not (rows := cursor.fetchall()):
            return
        row = dict(zip((column[0] for column in cursor.description), rows[0], strict=True))
        connection.execute(f"DELETE FROM {table} WHERE rowid = ?", [row.pop("rowid")])
        yield row


def _file(connection: Connection, old: Row) -> Row:
    row = old | padded(connection, filename=old["filename"].encode())
    row["num_bytes"] += old["num_bytes"]
    return row | {"content_bytes": old["num_bytes"]}


def _batch(connection: Connection, old: Row) -> Row:
    del old["model"]
    return old | padded(connection, batch=old["batch"])


def _result(connection: Connection, old: Row) -> Row:
    return old | padded(connection, record=old["record"])


def _response(connection: Connection, old: Row) -> Row:
    """Each row held its whole conversation. What the previous one holds too is now left to that."""
    response = msgspec.json.decode(old["response"], type=Json)
    inputs = chains.decode_items(old.pop("input_items"))
    previous_id = response.get("previous_response_id")
    earlier = chains.conversation(connection, previous_id) if previous_id else []
    if not earlier or inputs[: len(earlier)] != earlier:
        previous_id, earlier = None, []
    turn = chains.turn(connection, len(earlier), inputs[len(earlier) :], response, old["events"])
    return old | turn | {"previous_id": previous_id}
