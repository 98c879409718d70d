"""The disk tier: a file for each entry, in a folder that any number of processes share.

A file appears whole, by a rename. Its access time is its last use, and its modification time is
that or the time until which it is kept. So there is no index that could disagree with the files.
"""

import errno
import fcntl
import os
import secrets
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sapwood.protocol.transfers import Tier, owner_of
from sapwood.worker.tiers.store import FORMAT, KEPT_SHARE

_BLOCK_BYTES = 4096
_SWEPT_SHARE = 0.1  # that a sweep frees, so that sweeps are rare
_MAX_MARGIN_BYTES = 1 << 30  # left free on the disk, or a twentieth of it
_UNFINISHED = ".part"
_ABANDONED_S = 60.0


class DiskStore:
    tier = Tier.DISK

    def __init__(self, folder: str, max_bytes: int) -> None:
        self.folder = Path(folder).expanduser().absolute() / f"prefixes-v{FORMAT}"
        self._max_bytes = max_bytes

    def prepare(self) -> None:
        """Makes the folder, or checks that it is this user's alone."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        if (status := self.folder.lstat()).st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.folder.chmod(0o700)

    def has(self, keys: list[bytes]) -> list[bool]:
        return [os.access(self._path(key), os.F_OK) for key in keys]

    def renew(self, uses: list[tuple[bytes, float, float]]) -> list[bool]:
        return [self._renew(self._path(key), *times) for key, *times in uses]

    def read(self, key: bytes, buffer: memoryview) -> bool:
        with suppress(FileNotFoundError), self._path(key).open("rb") as file:
            status = os.fstat(file.fileno())
            is_ours = status.st_uid in (os.geteuid(), self.folder.stat().st_uid)
            return is_ours and status.st_size == len(buffer) == file.readinto(buffer)
        return False

    def write(self, key: bytes, data: memoryview, used_s: float, kept_until_s: float) -> None:
        """Nothing is synced: what a power cut tears, its checksum gives away."""
        path = self._path(key)
        unfinished = path.with_name(secrets.token_hex(8) + _UNFINISHED)
        try:
            with self._making_room(len(data)):
                path.parent.mkdir(0o700, exist_ok=True)
                unfinished.touch(0o600, exist_ok=False)
                os.truncate(unfinished, len(data))  # so that any sweep counts all of it
            with unfinished.open("r+b") as file:
                file.write(data)
            os.utime(unfinished, (used_s, max(used_s, kept_until_s)))
            unfinished.replace(path)
        except FileNotFoundError:
            pass  # it was swept, or the folder was deleted
        finally:
            unfinished.unlink(missing_ok=True)

    def remove(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._path(key).unlink(missing_ok=True)

    def clear(self) -> None:
        with self._locked() as usage:
            _record(usage, self._sweep(0))

    def _path(self, key: bytes) -> Path:
        name = key.hex()
        return self.folder / name[:2] / name

    @staticmethod
    def _renew(path: Path, used_s: float, kept_until_s: float) -> bool:
        with suppress(FileNotFoundError):
            os.utime(path, (used_s, max(used_s, kept_until_s, path.stat().st_mtime)))
            return True
        return False

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The file that counts the folder's bytes. It errs only upwards, until the next sweep."""
        self.prepare()
        usage = os.open(self.folder / "usage", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    @contextmanager
    def _making_room(self, num_bytes: int) -> Iterator[None]:
        num_bytes = _in_blocks(num_bytes)
        with self._locked() as usage:
            written = os.pread(usage, 64, 0)
            used = int(written) if written.isdigit() else self._sweep(self._max_bytes)
            total, _, free = shutil.disk_usage(self.folder)
            limit = min(self._max_bytes, used + free - min(_MAX_MARGIN_BYTES, total // 20))
            if num_bytes > limit:
                raise OSError(errno.ENOSPC, "the disk is full, or --max-cache-gb is too small")
            if used + num_bytes > limit:
                used = self._sweep(int(limit * (1 - _SWEPT_SHARE)) - num_bytes)
            _record(usage, used + num_bytes)
            yield

    def _sweep(self, max_bytes: int) -> int:
        """Removes the least recently used until at most that much is left. Returns how much is."""
        now_s, files = time.time(), []
        for path in self.folder.glob("??/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_atime, status.st_mtime, _in_blocks(status.st_size), path))
        ranked, kept, by_owner = [], [], Counter[bytes]()
        for used_s, until_s, size, path in sorted(files, reverse=True):
            if path.suffix == _UNFINISHED:
                ranked.append((0.0 if until_s < now_s - _ABANDONED_S else now_s, size, path))
            elif until_s > now_s:
                by_owner[owner := _owner_of(path)] += size
                kept.append((by_owner[owner], used_s, until_s, size, path))
            else:
                ranked.append((until_s, size, path))
        room_bytes = KEPT_SHARE * self._max_bytes
        for _, used_s, until_s, size, path in sorted(kept):  # each tenant's latest, in turns
            room_bytes -= size
            ranked.append((until_s if room_bytes >= 0 else used_s, size, path))
        used = sum(size for _, size, _ in ranked)
        for rank, size, path in sorted(ranked):
            if rank and used <= max_bytes:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _owner_of(path: Path) -> bytes:
    with suppress(ValueError):  # a stray file
        return owner_of(bytes.fromhex(path.name))
    return b""


def _record(usage: int, num_bytes: int) -> None:
    os.ftruncate(usage, os.pwrite(usage, b"%020d" % num_bytes, 0))


def _in_blocks(num_bytes: int) -> int:
    return -(-num_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
