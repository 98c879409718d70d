"""Tells a full disk from a folder that cannot be used."""

import errno
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sapwood.storage.errors import DiskFullError, StorageError

_SPARE_BYTES = 64 << 10  # what SQLite needs to open a store and commit a small change
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def storage_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        if _is_for_lack_of_space(error, folder):
            raise DiskFullError from error
        reason = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"--file-storage-path: cannot use the folder ({reason})") from error


def check_space(folder: Path, num_bytes: int) -> None:
    """Spares work whose outcome could not be written."""
    if shutil.disk_usage(folder).free < num_bytes + _SPARE_BYTES:
        raise DiskFullError


def try_writing(folder: Path) -> None:
    """Raises OSError. Leaves nothing behind."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_SPARE_BYTES))


def _is_for_lack_of_space(error: OSError | sqlite3.DatabaseError, folder: Path) -> bool:
    if isinstance(error, OSError):
        return error.errno in _NO_SPACE
    code = getattr(error, "sqlite_errorcode", 0)  # the module's own errors have none
    if code & 0xFF in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        try:
            try_writing(folder)  # SQLite does not pass on the system's reason
        except OSError as cause:
            return cause.errno in _NO_SPACE
    return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
