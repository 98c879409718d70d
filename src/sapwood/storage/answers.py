"""The output of `sapwood generate` for a table, and the answers that it is made from.

Answers go into an SQLite file beside the output as they come, under keys that stand for all that
decides them. The output is only ever replaced whole, and never if someone else has changed it.
"""

import hashlib
import os
import shutil
import sqlite3
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sapwood.protocol.errors import StartupError

_SUFFIX = ".answers"
_APPLICATION_ID = int.from_bytes(b"Sapw")
_SCHEMA = f"""
    BEGIN EXCLUSIVE;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = 1;
    CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, text TEXT, is_cut INTEGER);
    CREATE TABLE IF NOT EXISTS outputs (digest BLOB PRIMARY KEY);
    COMMIT;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
"""


class RowAnswer(NamedTuple):
    text: str
    is_cut: bool


class TableOutput:
    def __init__(self, path: Path | None, connection: sqlite3.Connection, pipe: Path) -> None:
        self._path, self._connection, self._pipe = path, connection, pipe
        self._replaceable = {None, hashlib.sha256().digest()}  # digests: of no file, an empty one

    def start_afresh(self) -> None:
        self._connection.execute("DELETE FROM answers")
        self._note_as_ours(self._path)

    def check_unchanged(self) -> None:
        digest = _digest(self._path)
        found = self._connection.execute("SELECT 1 FROM outputs WHERE digest = ?", [digest])
        if not found.fetchall() and digest not in self._replaceable:
            raise StartupError(
                "--output: has been edited, or is not a table that this command wrote: rename it "
                "and run again, which keeps the answers so far, or pass --overwrite"
            )

    def get(self, key: bytes) -> RowAnswer | None:
        query = "SELECT text, is_cut FROM answers WHERE key = ?"
        row = self._connection.execute(query, [key]).fetchone()
        return RowAnswer(row[0], bool(row[1])) if row else None

    def add(self, key: bytes, answer: RowAnswer) -> None:
        self._connection.execute("REPLACE INTO answers VALUES (?, ?, ?)", [key, *answer])

    def replace(self, write: Callable[[BinaryIO], None]) -> None:
        if self._path is None:
            with self._pipe.open("wb") as file:
                write(file)
            return
        draft = self._path.with_name(f".{self._path.name}.sapwood")
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as file:
                if self._path.exists():
                    shutil.copymode(self._path, draft)
                write(file)
                file.flush()
                os.fsync(file.fileno())
            self._note_as_ours(draft)  # first, so that a kill leaves a known file either way
            self.check_unchanged()
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _note_as_ours(self, path: Path | None) -> None:
        if digest := _digest(path):
            self._connection.execute("REPLACE INTO outputs VALUES (?)", [digest])


@contextmanager
def table_output(target: Path, overwrites: bool) -> Iterator[TableOutput]:
    """Raises StartupError rather than lose anything. For a pipe, no answer outlasts the run."""
    if target.is_dir():
        raise StartupError("--output: is a folder: name a file")
    path = target.resolve() if target.is_file() or not target.exists() else None
    store = path and path.with_name(path.name + _SUFFIX)
    if path and store:
        store.touch(stat.S_IMODE(path.stat().st_mode) | 0o600 if path.exists() else 0o666)
    try:
        with closing(sqlite3.connect(store or "", timeout=0, isolation_level=None)) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            query = "SELECT * FROM pragma_application_id, pragma_user_version, pragma_page_count"
            *mark, num_pages = connection.execute(query).fetchone()
            if num_pages and mark != [_APPLICATION_ID, 1]:
                raise sqlite3.DatabaseError("is another program's, or a later Sapwood's")
            connection.executescript(_SCHEMA)
            output = TableOutput(path, connection, target)
            if overwrites:
                output.start_afresh()
            output.check_unchanged()
            yield output
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise StartupError("--output: another `sapwood generate` is writing it") from None
        raise StartupError(f"--output: {store}, which keeps its answers: {error}") from None


def _digest(path: Path | None) -> bytes | None:
    if path is None or not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
