"""Space that is set aside, because SQLite must write before it can delete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CHUNK_BYTES = 1 << 16


class Reserve:
    """A file that holds nothing. To lack it is no reason to fail."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def grow_to(self, num_bytes: int) -> None:
        """Takes no more than half of what is free."""
        with suppress(OSError):
            if (size := self._size()) < num_bytes:
                self._fill(min(num_bytes, size + shutil.disk_usage(self._path.parent).free // 2))

    @contextmanager
    def given_up(self) -> Iterator[None]:
        num_bytes = self._size()
        with suppress(OSError):
            os.truncate(self._path, 0)
        try:
            yield
        finally:
            with suppress(OSError):
                self._fill(num_bytes)

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _fill(self, num_bytes: int) -> None:
        with self._path.open("ab", buffering=0) as file:
            while (lacking := num_bytes - file.tell()) > 0:
                file.write(os.urandom(min(lacking, _CHUNK_BYTES)))  # zeros may be compressed away
