"""Batches and their results.

A result is one row, keyed by its line and counted in the transaction that adds it, so a kill at
any moment neither loses nor doubles one. When the batch ends its rows become two files.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from sqlite3 import Connection
from typing import BinaryIO, Literal

import msgspec
from msgspec import Struct, field

from sapwood.storage.errors import FullError, NotFoundError
from sapwood.storage.files import Files
from sapwood.storage.folder import Folder, first_id_at, now, storage_errors

MAX_UNFINISHED = 1000
MAX_LISTED_ERRORS = 20  # the error file has them all
RETENTION_S = 30 * 86400  # of a finished batch's entry; its files stay until they are deleted
_RESULTS_PER_READ = 256

Status = Literal["validating", "in_progress", "cancelling", "completed", "failed", "cancelled"]


class BatchError(Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class Batch(Struct, kw_only=True):
    """Stored as JSON, under the names that OpenAI gives these fields."""

    id: str
    model: str  # only a server of this model may run it
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_lifetime_s: int | None = None
    status: Status = "validating"
    request_counts: Counts = field(default_factory=Counts)
    errors: list[BatchError] = field(default_factory=list)
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int = field(default_factory=now)
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelled_at: int | None = None

    @property
    def finished_at(self) -> int | None:
        return self.completed_at or self.failed_at or self.cancelled_at

    @property
    def is_finished(self) -> bool:
        return self.status in ("completed", "failed", "cancelled")


_decode = msgspec.json.Decoder(Batch).decode


class Batches:
    def __init__(self, folder: Folder, files: Files) -> None:
        self._folder = folder
        self._files = files

    def add(self, batch: Batch) -> None:
        encoded = msgspec.json.encode(batch)
        with self._folder.transaction() as connection:
            self._files.find(connection, batch.input_file_id)
            self._files.check_room(connection, len(encoded))
            query = "SELECT count(*) FROM batches WHERE NOT is_finished"
            if connection.execute(query).fetchone()[0] >= MAX_UNFINISHED:
                raise FullError(f"{MAX_UNFINISHED} batches are unfinished: wait, or cancel some")
            connection.execute(
                "INSERT INTO batches VALUES (?, ?, ?, 0, NULL, ?, ?)",
                [batch.id, batch.model, batch.input_file_id, encoded, len(encoded)],
            )

    def get(self, batch_id: str) -> Batch:
        with self._folder.transaction() as connection:
            return _find(connection, batch_id)

    def page(self, after: str | None, limit: int, ascends: bool) -> list[Batch]:
        query = f"""SELECT batch FROM batches WHERE ? IS NULL OR id {">" if ascends else "<"} ?
            ORDER BY id {"ASC" if ascends else "DESC"} LIMIT ?"""
        with self._folder.transaction() as connection:
            return [_decode(each) for (each,) in connection.execute(query, [after, after, limit])]

    def cancel(self, batch_id: str) -> Batch:
        """Asks whichever server runs the batch to finish it."""
        with self._editing(batch_id) as (_, batch):
            if batch.status in ("validating", "in_progress"):
                batch.status, batch.cancelling_at = "cancelling", now()
        return batch

    def purge(self) -> None:
        """Counts from the end, since a batch may have waited for weeks for its model's server."""
        oldest_at = now() - RETENTION_S
        query = "SELECT batch FROM batches WHERE is_finished AND id < ?"
        with self._folder.transaction() as connection:
            rows = connection.execute(query, [first_id_at("batch_", oldest_at)]).fetchall()
            for batch in (_decode(each) for (each,) in rows):
                if (batch.finished_at or 0) < oldest_at:
                    connection.execute("DELETE FROM batches WHERE id = ?", [batch.id])

    def claim(self, model: str, limit: int) -> list[Batch]:
        """Takes batches whose server has gone, and returns all that are this server's.

        It holds at most `limit`, beside cancelled ones, which any server can finish.
        """
        query = "SELECT id, owner FROM batches WHERE NOT is_finished ORDER BY id"
        me = self._folder.owner
        with self._folder.transaction() as connection:
            rows = connection.execute(query).fetchall()
            alive = set(filter(self._folder.is_alive, {owner for _, owner in rows}))
            mine = [_find(connection, batch_id) for batch_id, owner in rows if owner == me]
            for batch in (_find(connection, id_) for id_, owner in rows if owner not in alive):
                if batch.status == "cancelling" or (batch.model == model and len(mine) < limit):
                    connection.execute("UPDATE batches SET owner = ? WHERE id = ?", [me, batch.id])
                    mine.append(batch)
        return mine

    # The rest is for the server that has claimed the batch.

    def open_input(self, batch: Batch) -> BinaryIO:
        with storage_errors():
            return (self._folder.files / batch.input_file_id).open("rb")

    def begin(self, batch_id: str, num_requests: int) -> None:
        with self._editing(batch_id) as (_, batch):
            if batch.status == "validating":
                batch.status, batch.in_progress_at = "in_progress", now()
                batch.request_counts.total = num_requests

    def answered_lines(self, batch_id: str) -> set[int]:
        with self._folder.transaction() as connection:
            rows = connection.execute("SELECT line FROM results WHERE batch_id = ?", [batch_id])
            return {line for (line,) in rows}

    def add_result(self, batch_id: str, line: int, record: bytes, error: BatchError | None) -> None:
        """Passes over a second result for the line, and one that comes after a cancellation."""
        with self._editing(batch_id) as (connection, batch):
            if batch.status != "in_progress":
                return
            self._files.check_room(connection, len(record))
            values = [batch_id, line, error is not None, len(record), record]
            query = "INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?)"
            if not connection.execute(query, values).rowcount:
                return
            if error is None:
                batch.request_counts.completed += 1
            else:
                batch.request_counts.failed += 1
                listed = sorted([*batch.errors, error], key=lambda each: each.line or 0)
                batch.errors = listed[:MAX_LISTED_ERRORS]

    def finish(self, batch_id: str, failure: BatchError | None = None) -> Batch:
        """Turns the results so far into files. No call of `add_result` may be under way."""
        batch = self.get(batch_id)
        if batch.is_finished:
            return batch
        counts = batch.request_counts
        with ExitStack() as stack:
            output, errors = (
                stack.enter_context(
                    self._files.draft(
                        self._records(batch_id, is_error),
                        f"{batch_id}_{'error' if is_error else 'output'}.jsonl",
                        "batch_output",
                        batch.output_lifetime_s,
                    )
                )
                if count
                else None
                for is_error, count in ((False, counts.completed), (True, counts.failed))
            )
            connection, batch = stack.enter_context(self._editing(batch_id))
            connection.execute("DELETE FROM results WHERE batch_id = ?", [batch_id])
            for file in filter(None, (output, errors)):
                self._files.publish(connection, file)
            batch.output_file_id = output.id if output else None
            batch.error_file_id = errors.id if errors else None
            if batch.status == "cancelling":
                batch.status, batch.cancelled_at = "cancelled", now()
            elif failure:
                batch.status, batch.failed_at = "failed", now()
                batch.errors.insert(0, failure)
            else:
                batch.status, batch.completed_at = "completed", now()
        self._files.purge()
        return batch

    def _records(self, batch_id: str, is_error: bool) -> Iterator[bytes]:
        """In the input's order. Short transactions leave the store to others meanwhile."""
        query = """SELECT line, record FROM results
            WHERE batch_id = ? AND is_error = ? AND line > ? ORDER BY line LIMIT ?"""
        line = 0
        while True:
            with self._folder.transaction() as connection:
                values = [batch_id, is_error, line, _RESULTS_PER_READ]
                rows = connection.execute(query, values).fetchall()
            if not rows:
                return
            line = rows[-1][0]
            yield from (record for _, record in rows)

    @contextmanager
    def _editing(self, batch_id: str) -> Iterator[tuple[Connection, Batch]]:
        with self._folder.transaction() as connection:
            batch = _find(connection, batch_id)
            yield connection, batch
            encoded = msgspec.json.encode(batch)
            connection.execute(
                "UPDATE batches SET batch = ?, num_bytes = ?, is_finished = ? WHERE id = ?",
                [encoded, len(encoded), batch.is_finished, batch_id],
            )


def _find(connection: Connection, batch_id: str) -> Batch:
    if row := connection.execute("SELECT batch FROM batches WHERE id = ?", [batch_id]).fetchone():
        return _decode(row[0])
    raise NotFoundError("batch", batch_id)
