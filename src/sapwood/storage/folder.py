"""The folder and its database, and which of the servers that use them are alive.

store.sqlite3     all but the contents of files
files/<file id>
reserve           space that is given up to delete on a full disk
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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from sapwood.protocol.tenants import ANONYMOUS
from sapwood.storage import disk, upgrade
from sapwood.storage.errors import DisabledError, DiskFullError, StorageError
from sapwood.storage.reserve import Reserve
from sapwood.storage.schema import APPLICATION_ID, FORMAT_VERSION, SCHEMA

_BUSY_TIMEOUT_S = 60
_RETRY_S = 0.01
_LOG_PAGES = 1100  # SQLite lets its log reach 1,000, and all may be new to the database
_ID = re.compile(r"[a-z]+[-_][0-9a-f]{40}")

T = TypeVar("T")


def new_id(prefix: str) -> str:
    """Ids sort by age, so a listing can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(12)}"


def first_id_at(prefix: str, time_s: int) -> str:
    return f"{prefix}{time_s * 10**9:016x}"


def now() -> int:
    return int(time.time())


class Folder:
    """Nothing is made on disk until something is stored."""

    def __init__(self, path: Path | str, heir: str = ANONYMOUS, is_disabled: bool = False) -> None:
        """`heir` is the tenant that gets what was stored before there were tenants."""
        path = Path(path).expanduser().absolute()
        self.owner = new_id("server-")
        self.files = path / "files"
        self.incoming = path / "incoming" / self.owner
        self._path = path
        self._heir = heir
        self._is_disabled = is_disabled
        self._is_scrub_due = False
        self._database = path / "store.sqlite3"
        self._servers = path / "servers"
        self._reserve = Reserve(path / "reserve")
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def transaction(self, *, creates: bool = False) -> Iterator[sqlite3.Connection]:
        """Excludes every other thread and server. A store that is yet to be made reads as empty."""
        if self._is_disabled:
            raise DisabledError
        with self._lock, self.errors():
            if self._connection and not (self._servers / self.owner).exists():
                self.close()  # the operator has emptied the folder
            if self._connection is None and (creates or self._database.exists()):
                self._connection = self._open()
            with self._connection or self._empty as connection:
                connection.execute("BEGIN IMMEDIATE")
                _check_format(connection)  # a newer server may have upgraded it meanwhile
                yield connection

    def erase(self, delete: Callable[[sqlite3.Connection], T]) -> T:
        """Runs a transaction that deletes, and scrubs. It works on a full disk too."""

        def commit() -> T:
            with self.transaction() as connection:
                num_changes = connection.total_changes
                result = delete(connection)
                self._is_scrub_due |= connection.total_changes > num_changes
                return result

        with self._lock, ExitStack() as room:
            result = self._with_room(room, commit)
            self._with_room(room, lambda: self.scrub(only_if_due=True))
            return result

    def reserve(self, connection: sqlite3.Connection, num_bytes: int) -> None:
        """Sets aside the space that it takes to erase that much at once."""
        (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
        # The log gets the zeroed pages, and those that are moved into their place.
        self._reserve.grow_to(_LOG_PAGES * page_bytes + 3 * num_bytes)

    def scrub(self, *, only_if_due: bool = False) -> None:
        """Empties the log, which still has what was deleted. If that fails, it stays due."""
        with self._lock, self.errors():
            self._is_scrub_due |= not only_if_due
            deadline_s = time.monotonic() + _BUSY_TIMEOUT_S
            while self._connection and self._is_scrub_due:
                # SQLite waits for readers and writers, but not for another server's checkpoint.
                if not self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    self._is_scrub_due = False
                elif time.monotonic() < deadline_s:
                    time.sleep(_RETRY_S)
                else:
                    raise StorageError("--file-storage-path: another program holds the database")

    def errors(self) -> AbstractContextManager[None]:
        """Turns the system's and SQLite's errors into ours."""
        return disk.storage_errors(self._path)

    def check_space(self, num_bytes: int) -> None:
        with self.errors():
            disk.check_space(self._path, num_bytes)

    def check_writable(self) -> None:
        with self.errors():
            if not self._path.parent.is_dir():
                raise StorageError(
                    "--file-storage-path: the folder that should hold it does not exist: "
                    "make that first, or name another"
                )
            folders = [self._path, self.files, self._servers, self.incoming.parent]
            for folder in list(filter(os.path.lexists, folders)) or [self._path.parent]:
                disk.try_writing(folder)
            if self._database.exists() and not os.access(self._database, os.W_OK):
                raise StorageError("--file-storage-path: its database is read-only")

    def check_format(self) -> None:
        if os.access(self._database, os.F_OK):
            with self.errors(), closing(_connect(self._database)) as connection:
                if not _is_blank(connection):
                    _check_format(connection)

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

    def _with_room(self, room: ExitStack, step: Callable[[], T]) -> T:
        try:
            return step()
        except DiskFullError:
            room.enter_context(self._reserve.given_up())
            return step()

    def _open(self) -> sqlite3.Connection:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as cleanup, descriptor_of(self._path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # one server at a time makes or sweeps a store
            if not self._database.exists():
                self._database.touch(0o600)  # it holds prompts, and SQLite's default is public
            connection = cleanup.enter_context(closing(_connect(self._database)))
            if _is_blank(connection):
                connection.executescript(SCHEMA)
            _check_format(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            # A commit survives a kill. A power cut may undo the last few, but nothing by halves.
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA secure_delete = ON")

            for each in (self.files, self._servers, self.incoming.parent, self.incoming):
                each.mkdir(mode=0o700, exist_ok=True)
            life = cleanup.enter_context((self._servers / self.owner).open("wb"))
            fcntl.flock(life, fcntl.LOCK_EX)
            cleanup.callback(self._forget, self.owner)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._sweep(connection)
                if is_old := _check_format(connection) < FORMAT_VERSION:
                    self._upgrade(connection)
            query = "SELECT coalesce(max(num_bytes), 0) FROM responses"
            self.reserve(connection, connection.execute(query).fetchone()[0] if is_old else 0)
            self._cleanup = cleanup.pop_all()
        self._is_scrub_due = True  # a server may have been killed between a deletion and its scrub
        return connection

    def _upgrade(self, connection: sqlite3.Connection) -> None:
        """Waits for older servers to stop, since they could no longer store what they work on."""
        if _ids_in(self._servers) - {self.owner}:
            raise StorageError(
                "--file-storage-path: a server of an older Sapwood is using the folder: "
                "it will be upgraded as soon as that one stops"
            )
        self.check_space(upgrade.needed_bytes(connection))
        upgrade.upgrade(connection, self._heir)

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


def _connect(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False)


def _is_blank(connection: sqlite3.Connection) -> bool:
    return not connection.execute("SELECT 1 FROM sqlite_master").fetchone()


def _check_format(connection: sqlite3.Connection) -> int:
    """Returns the version."""
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise StorageError("--file-storage-path: holds another program's data: name another folder")
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise StorageError(
            f"--file-storage-path: the folder has format version {version}, but this Sapwood "
            f"reads up to {FORMAT_VERSION}: upgrade Sapwood, or name another folder"
        )
    return version


def _ids_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if _ID.fullmatch(path.name)}


@contextmanager
def descriptor_of(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
