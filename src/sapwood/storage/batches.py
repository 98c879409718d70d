"""Batches and their results.

A result is one row, keyed by its line and counted in the transaction that adds it, so a kill at
any moment neither loses nor doubles one. When the batch ends its rows become two files.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from sqlite3 import Connection
from typing import BinaryIO, Literal

import msgspec
from msgspec import Struct, field, structs

from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.storage.errors import DiskFullError, FullError, NotFoundError
from sapwood.storage.files import Files
from sapwood.storage.folder import Folder, first_id_at, now
from sapwood.storage.provenance import Provenance
from sapwood.storage.quota import Quota
from sapwood.storage.rows import Row, insert, padded, update
from sapwood.storage.schema import SEEN

MAX_UNFINISHED = 1000  # for each tenant
MAX_LISTED_ERRORS = 20  # the error file has them all
RETENTION_S = 30 * 86400  # of a finished batch's entry; its files stay until they are deleted
_RESULTS_PER_READ = 256
_SERVER = Caller(sees_all=True)

Status = Literal["validating", "in_progress", "cancelling", "completed", "failed", "cancelled"]


class BatchError(Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class StoredBatch(Struct, kw_only=True):
    """Stored as JSON, under the names that OpenAI gives these fields."""

    id: str
    tenant: str = ANONYMOUS  # stored in a column
    model: str  # only a server of this model may run it
    made_with: Provenance | None = None  # what its results so far came from, if that is known
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_lifetime_s: int | None = None
    status: Status = "validating"
    request_counts: RequestCounts = field(default_factory=RequestCounts)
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

    def end(self, failure: BatchError | None) -> None:
        if self.status == "cancelling":
            self.status, self.cancelled_at = "cancelled", now()
        elif failure:
            self.status, self.failed_at = "failed", now()
            self.errors.insert(0, failure)
        else:
            self.status, self.completed_at = "completed", now()


class Batches:
    def __init__(self, folder: Folder, files: Files, quota: Quota) -> None:
        self._folder = folder
        self._files = files
        self._quota = quota
        self._held: dict[str, StoredBatch] = {}  # ends that wait for the disk, served from memory

    def add(self, caller: Caller, batch: StoredBatch) -> None:
        with self._folder.transaction() as connection:
            self._files.find(connection, caller, batch.input_file_id)
            row = _row(connection, batch)
            self._quota.check(connection, caller.tenant, row["num_bytes"])
            query = "SELECT count(*) FROM batches WHERE NOT is_finished AND tenant = ?"
            if connection.execute(query, [caller.tenant]).fetchone()[0] >= MAX_UNFINISHED:
                raise FullError(f"{MAX_UNFINISHED} batches are unfinished: wait, or cancel some")
            row |= {"id": batch.id, "tenant": caller.tenant, "input_file_id": batch.input_file_id}
            insert(connection, "batches", row)

    def get(self, caller: Caller, batch_id: str) -> StoredBatch:
        with self._folder.transaction() as connection:
            return self._or_held(_find(connection, batch_id, caller))

    def page(
        self, caller: Caller, after: str | None, limit: int, ascends: bool
    ) -> list[StoredBatch]:
        query = f"""SELECT tenant, batch FROM batches
            WHERE {SEEN} AND (:after IS NULL OR id {">" if ascends else "<"} :after)
            ORDER BY id {"ASC" if ascends else "DESC"} LIMIT :limit"""
        with self._folder.transaction() as connection:
            rows = connection.execute(query, caller._asdict() | {"after": after, "limit": limit})
            return [self._or_held(_decode(*row)) for row in rows]

    def cancel(self, caller: Caller, batch_id: str) -> StoredBatch:
        """Asks whichever server runs the batch to finish it."""
        if (batch := self.get(caller, batch_id)).is_finished:
            return batch
        with self._editing(batch_id) as (_, batch):
            if batch.status in ("validating", "in_progress"):
                batch.status, batch.cancelling_at = "cancelling", now()
        return batch

    def purge(self) -> None:
        """Counts from the end, since a batch may have waited for weeks for its model's server."""
        oldest_at = now() - RETENTION_S
        query = "SELECT tenant, batch FROM batches WHERE is_finished AND id < ?"
        with self._folder.transaction() as connection:
            rows = connection.execute(query, [first_id_at("batch_", oldest_at)]).fetchall()
            batches = (_decode(*row) for row in rows)
            gone = [(batch.id,) for batch in batches if (batch.finished_at or 0) < oldest_at]
            connection.executemany("DELETE FROM batches WHERE id = ?", gone)
        if gone:
            self._folder.scrub()

    def claim(self, model: str, tenants: Collection[str], limit: int) -> list[StoredBatch]:
        """Takes batches whose server has gone, and returns all that are this server's.

        It holds at most `limit`, beside cancelled ones, which any server can finish, and one of
        each tenant. A free place goes to the oldest batch of the tenant that has the fewest.
        """
        query = "SELECT id, owner FROM batches WHERE NOT is_finished ORDER BY id"
        me = self._folder.owner
        with self._folder.transaction() as connection:
            rows = connection.execute(query).fetchall()
            alive = set(filter(self._folder.is_alive, {owner for _, owner in rows}))
            mine = [_find(connection, batch_id) for batch_id, owner in rows if owner == me]
            free = [_find(connection, batch_id) for batch_id, owner in rows if owner not in alive]
            taken = [batch for batch in free if batch.status == "cancelling"]
            waiting = [
                batch
                for batch in free
                if batch.status != "cancelling" and batch.model == model and batch.tenant in tenants
            ]
            for num_held in range(len(mine), len(mine) + len(waiting)):
                places = Counter(batch.tenant for batch in mine + taken)
                counts = [places[batch.tenant] for batch in waiting]
                if num_held >= limit and min(counts):
                    break
                taken.append(waiting.pop(counts.index(min(counts))))
            for batch in taken:
                update(connection, "batches", batch.id, {"owner": me})
        return mine + taken

    def _or_held(self, batch: StoredBatch) -> StoredBatch:
        return batch if batch.is_finished else self._held.get(batch.id, batch)

    # The rest is for the server that has claimed the batch.

    def open_input(self, batch: StoredBatch) -> BinaryIO:
        with self._folder.errors():
            return (self._folder.files / batch.input_file_id).open("rb")

    def begin(self, batch_id: str, num_requests: int) -> None:
        with self._editing(batch_id) as (_, batch):
            if batch.status == "validating":
                batch.status, batch.in_progress_at = "in_progress", now()
                batch.request_counts.total = num_requests

    def set_provenance(self, batch_id: str, made_with: Provenance) -> None:
        with self._editing(batch_id) as (_, batch):
            batch.made_with = made_with

    def answered_lines(self, batch_id: str) -> set[int]:
        with self._folder.transaction() as connection:
            rows = connection.execute("SELECT line FROM results WHERE batch_id = ?", [batch_id])
            return {line for (line,) in rows}

    def add_result(self, batch_id: str, line: int, record: bytes, error: BatchError | None) -> None:
        """Passes over a second result for the line, and one that comes after a cancellation."""
        with self._editing(batch_id) as (connection, batch):
            if batch.status != "in_progress":
                return
            query = "SELECT 1 FROM results WHERE batch_id = ? AND line = ?"
            if connection.execute(query, [batch_id, line]).fetchone():
                return
            row = padded(connection, record=record)
            self._quota.check(connection, batch.tenant, row["num_bytes"])
            row |= {"batch_id": batch_id, "line": line, "is_error": error is not None}
            insert(connection, "results", row | {"tenant": batch.tenant})
            if error is None:
                batch.request_counts.completed += 1
            else:
                batch.request_counts.failed += 1
                listed = sorted([*batch.errors, error], key=lambda each: each.line or 0)
                batch.errors = listed[:MAX_LISTED_ERRORS]

    def finish(self, batch_id: str, failure: BatchError | None = None) -> StoredBatch:
        """Turns the results so far into files. No call of `add_result` may be under way.

        After a DiskFullError clients see the batch as failed, and a later call makes its files.
        """
        with self._folder.transaction() as connection:
            batch = _find(connection, batch_id)
            query = "SELECT total(length(record)) FROM results WHERE batch_id = ?"
            (num_bytes,) = connection.execute(query, [batch_id]).fetchone()
        if not batch.is_finished:
            if (held := self._held.get(batch_id)) and held.status == "failed":
                failure = held.errors[0]
            try:
                self._folder.check_space(num_bytes)
                batch = self._write_end(batch, failure)
            except DiskFullError as error:
                batch.end(failure or BatchError("storage_error", str(error)))
                self._held.setdefault(batch_id, batch)
                raise
        self._held.pop(batch_id, None)
        self._files.purge()
        self._folder.scrub()
        return batch

    def _write_end(self, batch: StoredBatch, failure: BatchError | None) -> StoredBatch:
        batch_id = batch.id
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
            if batch.is_finished:  # by another server, after a transfer
                return batch
            connection.execute("DELETE FROM results WHERE batch_id = ?", [batch_id])
            for file in filter(None, (output, errors)):
                self._files.publish(connection, batch.tenant, file)
            batch.output_file_id = output.id if output else None
            batch.error_file_id = errors.id if errors else None
            batch.end(failure)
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
    def _editing(self, batch_id: str) -> Iterator[tuple[Connection, StoredBatch]]:
        with self._folder.transaction() as connection:
            batch = _find(connection, batch_id)
            yield connection, batch
            update(connection, "batches", batch_id, _row(connection, batch))


def _row(connection: Connection, batch: StoredBatch) -> Row:
    encoded = msgspec.json.encode(structs.replace(batch, tenant=ANONYMOUS))
    return padded(connection, batch=encoded) | {"is_finished": batch.is_finished}


def _decode(tenant: str, encoded: bytes) -> StoredBatch:
    return structs.replace(msgspec.json.decode(encoded, type=StoredBatch), tenant=tenant)


def _find(connection: Connection, batch_id: str, caller: Caller = _SERVER) -> StoredBatch:
    query = f"SELECT tenant, batch FROM batches WHERE id = :id AND {SEEN}"
    if row := connection.execute(query, caller._asdict() | {"id": batch_id}).fetchone():
        return _decode(*row)
    raise NotFoundError("batch", batch_id)
