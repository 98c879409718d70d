"""Uploaded files, and those that batches write."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from sqlite3 import Connection
from typing import BinaryIO

from msgspec import Struct

from sapwood.protocol.tenants import Caller
from sapwood.storage.errors import NotFoundError
from sapwood.storage.folder import Folder, descriptor_of, new_id, now
from sapwood.storage.quota import Quota
from sapwood.storage.rows import insert, padded
from sapwood.storage.schema import SEEN

# To delete a file is to let it expire. Its content stays for as long as a batch still reads it.
_VISIBLE = f"""
SELECT id, created_at, expires_at, CAST(filename AS TEXT), purpose, content_bytes FROM files
WHERE {SEEN} AND (expires_at IS NULL OR expires_at > :now)
"""
_UNNEEDED = """
SELECT id FROM files WHERE expires_at <= ?
AND id NOT IN (SELECT input_file_id FROM batches WHERE NOT is_finished)
"""


class File(Struct, frozen=True):
    id: str
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    num_bytes: int


class Files:
    def __init__(self, folder: Folder, quota: Quota) -> None:
        self._folder = folder
        self._quota = quota

    def check_room(self, tenant: str) -> None:
        """Refuses before an upload what `add` would be sure to refuse after it."""
        with self._folder.transaction() as connection:
            self._quota.check(connection, tenant, 0)

    def add(
        self,
        tenant: str,
        chunks: Iterable[bytes],
        filename: str,
        purpose: str,
        lifetime_s: int | None = None,
    ) -> File:
        self.purge()
        with (
            self.draft(chunks, filename, purpose, lifetime_s) as file,
            self._folder.transaction() as connection,
        ):
            self._quota.check(connection, tenant, file.num_bytes)
            self.publish(connection, tenant, file)
        return file

    def get(self, caller: Caller, file_id: str) -> File:
        with self._folder.transaction() as connection:
            return self.find(connection, caller, file_id)

    def page(
        self, caller: Caller, after: str | None, limit: int, ascends: bool, purpose: str | None
    ) -> list[File]:
        query = f"""{_VISIBLE} AND (:purpose IS NULL OR purpose = :purpose)
            AND (:after IS NULL OR id {">" if ascends else "<"} :after)
            ORDER BY id {"ASC" if ascends else "DESC"} LIMIT :limit"""
        values = {"now": now(), "purpose": purpose, "after": after, "limit": limit}
        with self._folder.transaction() as connection:
            return [File(*row) for row in connection.execute(query, caller._asdict() | values)]

    def open(self, caller: Caller, file_id: str) -> BinaryIO:
        """What has been opened can be read to its end, even if it is deleted meanwhile."""
        with self._folder.transaction() as connection:
            try:
                return (self._folder.files / self.find(connection, caller, file_id).id).open("rb")
            except FileNotFoundError:  # a deletion was cut short
                raise NotFoundError("file", file_id) from None

    def delete(self, caller: Caller, file_id: str) -> None:
        def expire(connection: Connection) -> None:
            self.find(connection, caller, file_id)
            connection.execute("UPDATE files SET expires_at = 0 WHERE id = ?", [file_id])
            self._erase_expired(connection)

        self._folder.erase(expire)

    def purge(self) -> None:
        self._folder.erase(self._erase_expired)

    def _erase_expired(self, connection: Connection) -> None:
        """The contents go first, which on a full disk makes room for the commit."""
        gone = connection.execute(_UNNEEDED, [now()]).fetchall()
        for (file_id,) in gone:
            (self._folder.files / file_id).unlink(missing_ok=True)
        connection.executemany("DELETE FROM files WHERE id = ?", gone)

    # The rest lets a batch make files a part of its own transactions.

    def find(self, connection: Connection, caller: Caller, file_id: str) -> File:
        values = caller._asdict() | {"now": now(), "id": file_id}
        if row := connection.execute(f"{_VISIBLE} AND id = :id", values).fetchone():
            return File(*row)
        raise NotFoundError("file", file_id)

    @contextmanager
    def draft(
        self, chunks: Iterable[bytes], filename: str, purpose: str, lifetime_s: int | None
    ) -> Iterator[File]:
        """Writes the content, and drops it again unless `publish` is committed within."""
        file_id = new_id("file-")
        with self._folder.transaction(creates=True):
            path = self._folder.incoming / file_id
        with self._folder.errors():
            try:
                with path.open("wb") as content:
                    num_bytes = sum(map(content.write, chunks))
                    content.flush()
                    os.fsync(content.fileno())
                expires_at = lifetime_s and now() + lifetime_s
                yield File(file_id, now(), expires_at, filename, purpose, num_bytes)
            except BaseException:
                (self._folder.files / file_id).unlink(missing_ok=True)
                raise
            finally:
                path.unlink(missing_ok=True)

    def publish(self, connection: Connection, tenant: str, file: File) -> None:
        row = padded(connection, filename=file.filename.encode())
        row["num_bytes"] += file.num_bytes
        row |= {
            "id": file.id,
            "tenant": tenant,
            "created_at": file.created_at,
            "expires_at": file.expires_at,
            "purpose": file.purpose,
            "content_bytes": file.num_bytes,
        }
        insert(connection, "files", row)
        (self._folder.incoming / file.id).rename(self._folder.files / file.id)
        with descriptor_of(self._folder.files) as descriptor:
            os.fsync(descriptor)  # or a power cut could keep the row and undo the rename
