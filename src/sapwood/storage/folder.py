"""The folder and its database, and which of the servers that use them are alive.

store.sqlite3     all but the contents of files
files/<file id>
servers/<owner>   locked by a server for its life, so that even a SIGKILL shows at once
incoming/<owner>  what that server is still writing
"""

import fcntl
import os
import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path

from sapwood.storage.errors import StorageError
from sapwood.storage.schema import APPLICATION_ID, FORMAT_VERSION, SCHEMA

_BUSY_TIMEOUT_S = 60
_ID = re.compile(r"[a-z]+[-_][0-9a-f]{40}")


def new_id(prefix: str) -> str:
    """Ids sort by age, so a listing can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(12)}"


def first_id_at(prefix: str, time_s: int) -> str:
    return f"{prefix}{time_s * 10**9:016x}"


def now() -> int:
    return int(time.time())


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"--file-storage-path: cannot use the folder ({reason})") from error


class Folder:
    """Nothing is made on disk until something is stored."""

    def __init__(self, path: Path | str) -> None:
        path = Path(path).expanduser().absolute()
        self.owner = new_id("server-")
        self.files = path / "files"
        self.incoming = path / "incoming" / self.owner
        self._path = path
        self._database = path / "store.sqlite3"
        self._servers = path / "servers"
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def transaction(self, *, creates: bool = False) -> Iterator[sqlite3.Connection]:
        """Excludes every other thread and server. A store that is yet to be made reads as empty."""
        with self._lock, storage_errors():
            if self._connection and not (self._servers / self.owner).exists():
                self.close()  # the operator has emptied the folder
            if self._connection is None and (creates or self._database.exists()):
                self._connection = self._open()
            with self._connection or self._empty as connection:
                connection.execute("BEGIN IMMEDIATE")
                _check_format(connection)  # a newer server may have upgraded it meanwhile
                yield connection

    def is_alive(self, owner: str | None) -> bool:
        """Call within a transaction."""
        if owner is None:
            return False
        try:
            with (self._servers / owner).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def close(self) -> None:
        with self._lock:
            self._connection = None
            self._cleanup.close()

    @cached_property
    def _empty(self) -> sqlite3.Connection:
        connection = _connect(":memory:")
        connection.executescript(SCHEMA)
        return connection

    def _open(self) -> sqlite3.Connection:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as cleanup, descriptor_of(self._path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # one server at a time makes or sweeps a store
            if not self._database.exists():
                self._database.touch(0o600)  # it holds prompts, and SQLite's default is public
            connection = cleanup.enter_context(closing(_connect(self._database)))
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                connection.executescript(SCHEMA)
            _check_format(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            # A commit survives a kill. A power cut may undo the last few, but nothing by halves.
            connection.execute("PRAGMA synchronous = NORMAL")

            for each in (self.files, self._servers, self.incoming.parent, self.incoming):
                each.mkdir(mode=0o700, exist_ok=True)
            life = cleanup.enter_context((self._servers / self.owner).open("wb"))
            fcntl.flock(life, fcntl.LOCK_EX)
            cleanup.callback(self._forget, self.owner)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._sweep(connection)
            self._cleanup = cleanup.pop_all()
        return connection

    def _sweep(self, connection: sqlite3.Connection) -> None:
        """Removes what killed servers left half done, and only ever names that are our own."""
        for owner in _ids_in(self._servers) | _ids_in(self.incoming.parent):
            if not self.is_alive(owner):
                self._forget(owner)
        listed = {file_id for (file_id,) in connection.execute("SELECT id FROM files")}
        for file_id in _ids_in(self.files) - listed:
            (self.files / file_id).unlink(missing_ok=True)

    def _forget(self, owner: str) -> None:
        shutil.rmtree(self.incoming.parent / owner, ignore_errors=True)
        (self._servers / owner).unlink(missing_ok=True)


def used_bytes(connection: sqlite3.Connection, budget: str) -> int:
    query = "SELECT num_bytes FROM usage WHERE budget = ?"
    return int(connection.execute(query, [budget]).fetchone()[0])


def _connect(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False)


def _check_format(connection: sqlite3.Connection) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise StorageError("--file-storage-path: holds another program's data: name another folder")
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise StorageError(
            f"--file-storage-path: the folder has format version {version}, but this Sapwood "
            f"reads up to {FORMAT_VERSION}: upgrade Sapwood, or name another folder"
        )


def _ids_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if _ID.fullmatch(path.name)}


@contextmanager
def descriptor_of(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
