"""Uploaded files, and those that batches write."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from sqlite3 import Connection
from typing import BinaryIO

from msgspec import Struct, structs

from sapwood.storage.errors import FullError, NotFoundError
from sapwood.storage.folder import Folder, descriptor_of, new_id, now, storage_errors, used_bytes
from sapwood.storage.schema import ROW_BYTES

# To delete a file is to let it expire. Its content stays for as long as a batch still reads it.
_VISIBLE = "SELECT * FROM files WHERE (expires_at IS NULL OR expires_at > :now)"
_UNNEEDED = """
SELECT id FROM files WHERE expires_at <= ?
AND id NOT IN (SELECT input_file_id FROM batches WHERE NOT is_finished)
"""


class File(Struct, frozen=True):
    """A row of the table."""

    id: str
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    num_bytes: int


class Files:
    def __init__(self, folder: Folder, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes

    def add(
        self, chunks: Iterable[bytes], filename: str, purpose: str, lifetime_s: int | None = None
    ) -> File:
        self.purge()
        with (
            self.draft(chunks, filename, purpose, lifetime_s) as file,
            self._folder.transaction() as connection,
        ):
            self.check_room(connection, file.num_bytes)
            self.publish(connection, file)
        return file

    def get(self, file_id: str) -> File:
        with self._folder.transaction() as connection:
            return self.find(connection, file_id)

    def page(self, after: str | None, limit: int, ascends: bool, purpose: str | None) -> list[File]:
        query = f"""{_VISIBLE} AND (:purpose IS NULL OR purpose = :purpose)
            AND (:after IS NULL OR id {">" if ascends else "<"} :after)
            ORDER BY id {"ASC" if ascends else "DESC"} LIMIT :limit"""
        values = {"now": now(), "purpose": purpose, "after": after, "limit": limit}
        with self._folder.transaction() as connection:
            return [File(*row) for row in connection.execute(query, values)]

    def open(self, file_id: str) -> BinaryIO:
        """What has been opened can be read to its end, even if it is deleted meanwhile."""
        with self._folder.transaction() as connection:
            return (self._folder.files / self.find(connection, file_id).id).open("rb")

    def delete(self, file_id: str) -> None:
        with self._folder.transaction() as connection:
            self.find(connection, file_id)
            connection.execute("UPDATE files SET expires_at = 0 WHERE id = ?", [file_id])
        self.purge()

    def purge(self) -> None:
        """Frees the space of expired files."""
        with self._folder.transaction() as connection:
            gone = connection.execute(_UNNEEDED, [now()]).fetchall()
            connection.executemany("DELETE FROM files WHERE id = ?", gone)
        with storage_errors():
            for (file_id,) in gone:
                (self._folder.files / file_id).unlink(missing_ok=True)

    # The rest lets a batch make files a part of its own transactions.

    def find(self, connection: Connection, file_id: str) -> File:
        values = {"now": now(), "id": file_id}
        if row := connection.execute(f"{_VISIBLE} AND id = :id", values).fetchone():
            return File(*row)
        raise NotFoundError("file", file_id)

    def check_room(self, connection: Connection, num_bytes: int) -> None:
        if used_bytes(connection, "files") + num_bytes + ROW_BYTES > self._max_bytes:
            raise FullError(
                f"files and batches would pass their limit of {self._max_bytes} bytes: "
                "delete some files, or raise --max-storage-gb"
            )

    @contextmanager
    def draft(
        self, chunks: Iterable[bytes], filename: str, purpose: str, lifetime_s: int | None
    ) -> Iterator[File]:
        """Writes the content, and drops it again unless `publish` is called within."""
        file_id = new_id("file-")
        with self._folder.transaction(creates=True):
            path = self._folder.incoming / file_id
        with storage_errors():
            try:
                with path.open("wb") as content:
                    num_bytes = sum(map(content.write, chunks))
                    content.flush()
                    os.fsync(content.fileno())
                expires_at = lifetime_s and now() + lifetime_s
                yield File(file_id, now(), expires_at, filename, purpose, num_bytes)
            finally:
                path.unlink(missing_ok=True)

    def publish(self, connection: Connection, file: File) -> None:
        connection.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", structs.astuple(file))
        (self._folder.incoming / file.id).rename(self._folder.files / file.id)
        with descriptor_of(self._folder.files) as descriptor:
            os.fsync(descriptor)  # or a power cut could keep the row and undo the rename
