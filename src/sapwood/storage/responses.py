"""Responses that clients may fetch again, or continue from."""

from sqlite3 import Connection
from typing import Any

import msgspec

from sapwood.protocol.json import Json
from sapwood.protocol.tenants import Caller
from sapwood.storage import chains
from sapwood.storage.errors import NotFoundError
from sapwood.storage.folder import Folder, now
from sapwood.storage.quota import Quota
from sapwood.storage.rows import insert, update
from sapwood.storage.schema import SEEN

_INTERRUPTED = {"code": "server_error", "message": "the server stopped before it had finished"}
_EXPIRIES_PER_TRANSACTION = 256
_EXPIRED_BYTES_PER_TRANSACTION = 256 << 10


class Responses:
    """A response is OpenAI's object, and a row has an owner only while that is unfinished."""

    def __init__(self, folder: Folder, quota: Quota, lifetime_s: float | None) -> None:
        self._folder = folder
        self._quota = quota
        self._lifetime_s = lifetime_s
        self._held: dict[str, tuple[Json, bytes | None]] = {}  # ends that wait for the disk

    def check_room(self, tenant: str) -> None:
        """Refuses before the work what `add` would be sure to refuse after it."""
        with self._folder.transaction(creates=True) as connection:
            self._folder.check_space(0)
            least = chains.turn(connection, 0, [], {"output": []}, None)
            self._quota.check(connection, tenant, least["num_bytes"])

    def add(
        self, tenant: str, response: Json, input_items: list[Json], keeps_events: bool = False
    ) -> None:
        """`input_items` is the whole conversation, since the previous row may be gone by now."""
        query = """SELECT id, num_items FROM responses
            WHERE id = ? AND tenant = ? AND owner IS NULL"""
        with self._folder.transaction(creates=True) as connection:
            previous = connection.execute(query, [response.get("previous_response_id"), tenant])
            previous_id, num_earlier = previous.fetchone() or (None, 0)
            events = b"" if keeps_events else None
            row = chains.turn(connection, num_earlier, input_items[num_earlier:], response, events)
            self._quota.check(connection, tenant, row["num_bytes"])
            row |= {
                "id": response["id"],
                "tenant": tenant,
                "previous_id": previous_id,
                "created_at": now(),
                "owner": self._folder.owner if response["status"] == "in_progress" else None,
            }
            insert(connection, "responses", row)
            self._folder.reserve(connection, chains.erasable_bytes(connection, response["id"]))

    def finish(self, response: Json, events: bytes | None) -> None:
        """Does nothing if the response has been cancelled or deleted meanwhile."""
        with self._folder.transaction() as connection:
            _end(connection, response, events)
            self._folder.reserve(connection, chains.erasable_bytes(connection, response["id"]))

    def hold(self, response: Json, events: bytes | None) -> None:
        """For when `finish` has failed. The end is served from memory until `purge` writes it."""
        self._held[response["id"]] = response, events

    def get(self, caller: Caller, response_id: str) -> Json:
        with self._folder.transaction() as connection:
            return self._find(connection, caller, response_id)

    def with_input_items(self, caller: Caller, response_id: str) -> tuple[Json, list[Json]]:
        with self._folder.transaction() as connection:
            response = self._find(connection, caller, response_id)
            (num_inputs,) = self._columns(
                connection, caller, "num_items - num_outputs", response_id
            )
            return response, chains.conversation(connection, response_id)[:num_inputs]

    def events(self, caller: Caller, response_id: str) -> bytes | None:
        """Empty until the response ends. None if it keeps none, or did not reach its end."""
        events: bytes | None
        with self._folder.transaction() as connection:
            owner, events = self._columns(connection, caller, "owner, events", response_id)
            if owner and (held := self._held.get(response_id)):
                return held[1]
            return None if owner and not self._folder.is_alive(owner) else events

    def cancel(self, caller: Caller, response_id: str) -> Json:
        """The server that generates the response finds out through `unfinished`."""
        with self._folder.transaction() as connection:
            response = self._find(connection, caller, response_id)
            if response["status"] == "in_progress":
                response["status"] = "cancelled"
                _end(connection, response, None)
        return response

    def delete(self, caller: Caller, response_id: str) -> None:
        def remove(connection: Connection) -> None:
            self._columns(connection, caller, "id", response_id)
            chains.remove(connection, response_id)

        self._folder.erase(remove)

    def purge(self) -> None:
        """Erases expired responses, and writes the ends that are held."""
        while self._lifetime_s and self._folder.erase(self._remove_expired):
            pass
        for response_id, end in self._held.copy().items():
            self.finish(*end)
            self._held.pop(response_id, None)

    def unfinished(self, response_ids: list[str]) -> set[str]:
        query = "SELECT 1 FROM responses WHERE id = ? AND owner IS NOT NULL"
        with self._folder.transaction() as connection:
            return {each for each in response_ids if connection.execute(query, [each]).fetchone()}

    def _remove_expired(self, connection: Connection) -> bool:
        """Some of them: no more than the reserve has room for. Returns whether there were any."""
        query = "SELECT id FROM responses WHERE NOT is_deleted AND created_at <= ? LIMIT ?"
        values = [self._expired_at(), _EXPIRIES_PER_TRANSACTION]
        num_bytes = 0
        for (response_id,) in (expired := connection.execute(query, values).fetchall()):
            size = chains.erasable_bytes(connection, response_id)
            if num_bytes and num_bytes + size > _EXPIRED_BYTES_PER_TRANSACTION:
                break
            num_bytes += size
            chains.remove(connection, response_id)
        return bool(expired)

    def _find(self, connection: Connection, caller: Caller, response_id: str) -> Json:
        """Writes nothing, so that it works on a full disk."""
        names = "owner, num_outputs, items, response"
        owner, num_outputs, items, encoded = self._columns(connection, caller, names, response_id)
        if owner and (held := self._held.get(response_id)):
            return held[0]
        response = msgspec.json.decode(encoded, type=Json)
        if num_outputs:
            response["output"] = chains.decode_items(items)[-num_outputs:]
        if owner and not self._folder.is_alive(owner):
            response |= {"status": "failed", "error": _INTERRUPTED}
        return response

    def _columns(
        self, connection: Connection, caller: Caller, names: str, response_id: str
    ) -> tuple[Any, ...]:
        query = f"""SELECT {names} FROM responses
            WHERE id = :id AND {SEEN} AND NOT is_deleted AND created_at > :expired_at"""
        values = caller._asdict() | {"id": response_id, "expired_at": self._expired_at()}
        if row := connection.execute(query, values).fetchone():
            return tuple(row)
        raise NotFoundError("stored response", response_id)

    def _expired_at(self) -> float:
        """What was made then, or earlier, has expired."""
        return now() - self._lifetime_s if self._lifetime_s else 0


def _end(connection: Connection, response: Json, events: bytes | None) -> None:
    query = """SELECT num_items, items FROM responses
        WHERE id = ? AND owner IS NOT NULL AND NOT is_deleted"""
    if row := connection.execute(query, [response["id"]]).fetchone():
        inputs = chains.decode_items(row[1])
        turn = chains.turn(connection, row[0] - len(inputs), inputs, response, events)
        update(connection, "responses", response["id"], turn | {"owner": None})
