"""The rows of responses. Each holds one turn's items, and names the row that it continues."""

from sqlite3 import Connection

import msgspec

from sapwood.protocol.json import Json
from sapwood.storage.rows import Row, padded, update

_OF_CHAIN = """
WITH RECURSIVE chain (id, depth) AS (
    VALUES (?, 0)
    UNION ALL SELECT previous_id, depth + 1 FROM responses JOIN chain USING (id)
) SELECT {} FROM chain JOIN responses USING (id) ORDER BY depth DESC
"""
_TURNS = _OF_CHAIN.format("items")
_SIZES = _OF_CHAIN.format("num_bytes + length(lead) + length(tail)")

decode_items = msgspec.json.Decoder(list[Json]).decode


def conversation(connection: Connection, response_id: str) -> list[Json]:
    """From the first input to this response's output."""
    turns = connection.execute(_TURNS, [response_id])
    return [item for (items,) in turns for item in decode_items(items)]


def erasable_bytes(connection: Connection, response_id: str) -> int:
    """The most that removing this response can erase."""
    return sum(size for (size,) in connection.execute(_SIZES, [response_id]))


def turn(
    connection: Connection,
    num_earlier: int,
    inputs: list[Json],
    response: Json,
    events: bytes | None,
) -> Row:
    """The columns of a turn that adds `inputs` and its output to `num_earlier` items."""
    items = inputs + response["output"]
    return {
        "num_items": num_earlier + len(items),
        "num_outputs": len(response["output"]),
        **padded(
            connection,
            items=msgspec.json.encode(items),
            response=msgspec.json.encode(response | {"output": []}),
            events=events,
        ),
    }


def remove(connection: Connection, response_id: str) -> None:
    """A turn's items stay for as long as a later turn continues from them, and no longer."""
    if _is_continued(connection, response_id):
        query = "SELECT items FROM responses WHERE id = ?"
        (items,) = connection.execute(query, [response_id]).fetchone()
        left = padded(connection, items=items, response=None, events=None)
        update(connection, "responses", response_id, left | {"is_deleted": True})
        return
    query = """SELECT earlier.id FROM responses AS later JOIN responses AS earlier
        ON earlier.id = later.previous_id WHERE later.id = ? AND earlier.is_deleted"""
    unneeded = [response_id]
    while unneeded and not _is_continued(connection, unneeded[0]):
        earlier = connection.execute(query, unneeded).fetchone()
        connection.execute("DELETE FROM responses WHERE id = ?", unneeded)
        unneeded = earlier


def _is_continued(connection: Connection, response_id: str) -> bool:
    query = "SELECT 1 FROM responses WHERE previous_id = ?"
    return connection.execute(query, [response_id]).fetchone() is not None
