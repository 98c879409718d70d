"""Responses that clients may fetch again, or continue from."""

from collections.abc import Callable
from sqlite3 import Connection
from typing import Any

import msgspec

from sapwood.protocol.json import Json
from sapwood.storage.errors import FullError, NotFoundError
from sapwood.storage.folder import Folder, now, used_bytes
from sapwood.storage.schema import ROW_BYTES

RETENTION_S = 30 * 86400


_INTERRUPTED = {"code": "server_error", "message": "the server stopped before it had finished"}


class Responses:
    """A response is OpenAI's object, and a row has an owner only while that is unfinished.

    Each row holds its whole conversation, so it can be continued after earlier ones are gone.
    """

    def __init__(self, folder: Folder, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes

    def add(self, response: Json, input_items: list[Json], keeps_events: bool = False) -> None:
        """Makes room by dropping the oldest."""
        owner = self._folder.owner if response["status"] == "in_progress" else None
        blobs = [msgspec.json.encode(response), msgspec.json.encode(input_items)]
        with self._folder.transaction(creates=True) as connection:
            num_bytes = sum(map(len, blobs))
            self._make_room(connection, num_bytes + ROW_BYTES)
            values = [
                response["id"],
                now(),
                owner,
                num_bytes,
                *blobs,
                b"" if keeps_events else None,
            ]
            connection.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def finish(self, response: Json, events: bytes | None) -> None:
        """Does nothing if the response has been cancelled or deleted meanwhile."""
        with self._folder.transaction() as connection:
            _end(connection, response, events)
            self._make_room(connection, 0)

    def get(self, response_id: str) -> Json:
        with self._folder.transaction() as connection:
            return self._find(connection, response_id)

    def input_items(self, response_id: str) -> list[Json]:
        with self._folder.transaction() as connection:
            (items,) = _columns(connection, "input_items", response_id)
        return msgspec.json.decode(items, type=list[Json])

    def events(self, response_id: str) -> bytes | None:
        """Empty until the response ends. None if it keeps none, or did not reach its end."""
        with self._folder.transaction() as connection:
            self._find(connection, response_id)
            events: bytes | None = _columns(connection, "events", response_id)[0]
        return events

    def cancel(self, response_id: str) -> Json:
        """The server that generates the response finds out through `unfinished`."""
        with self._folder.transaction() as connection:
            _end(connection, self._find(connection, response_id) | {"status": "cancelled"})
            return self._find(connection, response_id)

    def delete(self, response_id: str) -> None:
        with self._folder.transaction() as connection:
            _columns(connection, "id", response_id)
            connection.execute("DELETE FROM responses WHERE id = ?", [response_id])

    def purge(self) -> None:
        """Frees the space of expired responses."""
        with self._folder.transaction() as connection:
            _drop_oldest(connection, lambda created_at: created_at <= now() - RETENTION_S)

    def unfinished(self, response_ids: list[str]) -> set[str]:
        query = "SELECT 1 FROM responses WHERE id = ? AND owner IS NOT NULL"
        with self._folder.transaction() as connection:
            return {each for each in response_ids if connection.execute(query, [each]).fetchone()}

    def _find(self, connection: Connection, response_id: str) -> Json:
        owner, encoded = _columns(connection, "owner, response", response_id)
        response = msgspec.json.decode(encoded, type=Json)
        if owner and not self._folder.is_alive(owner):
            response |= {"status": "failed", "error": _INTERRUPTED}
            _end(connection, response)
        return response

    def _make_room(self, connection: Connection, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise FullError(
                f"store: the response is larger than the {self._max_bytes} bytes that all stored "
                "responses may take: set store to false, or raise --max-storage-gb"
            )
        max_used = self._max_bytes - num_bytes
        _drop_oldest(connection, lambda _: used_bytes(connection, "responses") > max_used)


def _drop_oldest(connection: Connection, must_go: Callable[[int], bool]) -> None:
    """`must_go` is told when the oldest was made."""
    query = "SELECT id, created_at FROM responses ORDER BY id LIMIT 1"
    while (oldest := connection.execute(query).fetchone()) and must_go(oldest[1]):
        connection.execute("DELETE FROM responses WHERE id = ?", [oldest[0]])


def _columns(connection: Connection, names: str, response_id: str) -> tuple[Any, ...]:
    query = f"SELECT {names} FROM responses WHERE id = ? AND created_at > ?"
    if row := connection.execute(query, [response_id, now() - RETENTION_S]).fetchone():
        return tuple(row)
    raise NotFoundError("stored response", response_id)


def _end(connection: Connection, response: Json, events: bytes | None = None) -> None:
    encoded = msgspec.json.encode(response)
    connection.execute(
        """UPDATE responses SET owner = NULL, response = ?, events = ?,
        num_bytes = length(input_items) + ? WHERE id = ? AND owner IS NOT NULL""",
        [encoded, events, len(encoded) + len(events or b""), response["id"]],
    )
