"""Names the weights by their contents, without holding up the start.

Each file is hashed once, in the background. The stores remember the result under what the system
says of the file, so a later start reads almost nothing.
"""

import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from sapwood.models.checkpoint import Checkpoint
from sapwood.protocol.errors import StartupError
from sapwood.protocol.transfers import derived_key
from sapwood.worker.tiers.store import CHECK_BYTES, CheckedStore

logger = logging.getLogger(__name__)

Source = tuple[Checkpoint, str]  # with its stamp from before it was loaded

_FIRST_WAIT_S = 2.0  # that the first searches may wait for it
_REMEMBERED_S = 30 * 24 * 3600
_NUM_SAMPLES, _SAMPLE_BYTES = 16, 4096


class Identity:
    """Of all that shapes one rank's pages, beside the request. It is part of every stored key."""

    def __init__(
        self, setup: str, sources: list[Source] | None, stores: list[CheckedStore], rank: int
    ) -> None:
        """Weights that come from no files, so that `sources` is None, are like no others."""
        self._digest = Future[bytes]()
        self._due_s = time.monotonic() + _FIRST_WAIT_S
        self._stores = stores
        arguments = setup, sources, rank
        threading.Thread(target=self._find, args=arguments, daemon=True).start()

    def is_known(self) -> bool:
        with suppress(TimeoutError):
            self._digest.result(max(0.0, self._due_s - time.monotonic()))
        return self._digest.done()

    def scoped(self, keys: Iterable[bytes]) -> list[bytes]:
        """Waits until it is known."""
        digest = self._digest.result()
        return [derived_key(key, digest) for key in keys]

    def _find(self, setup: str, sources: list[Source] | None, rank: int) -> None:
        weights = secrets.token_bytes()
        try:
            if sources is not None:
                weights = b"".join(self._of_checkpoint(*source, rank) for source in sources)
        except (OSError, StartupError) as error:
            logger.warning("No other process will find this one's stored prefixes: %s", error)
        finally:
            self._digest.set_result(hashlib.sha256(f"{setup}/{rank}/".encode() + weights).digest())

    def _of_checkpoint(self, checkpoint: Checkpoint, stamp: str, rank: int) -> bytes:
        if checkpoint.load_format == "dummy":
            return b"random, and the same at every start"
        files = checkpoint.weight_files()
        first = rank % len(files)  # ranks start at different files, and learn the rest from others
        digests = {file: self._of_file(file) for file in files[first:] + files[:first]}
        if checkpoint.stamp() != stamp:
            raise StartupError("the weights' files have changed since they were loaded")
        return b"".join(digests[file] for file in files)

    def _of_file(self, path: Path) -> bytes:
        key, buffer = _fingerprint(path), memoryview(bytearray(32 + CHECK_BYTES))
        if not any(store.read(key, buffer) for store in self._stores):
            with path.open("rb") as file:
                buffer[:32] = hashlib.file_digest(file, "sha256").digest()
            if _fingerprint(path) != key:
                raise StartupError(f"{path} changed while it was read")
        times = time.time(), time.time() + _REMEMBERED_S
        for store in self._stores:
            if store.lacks([(key, *times)])[0]:
                store.write(key, buffer, *times)
        return bytes(buffer[:32])


def _fingerprint(path: Path) -> bytes:
    """No write leaves a file's change time as it was. The samples are for systems that lack one."""
    status = path.stat()
    facts = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    digest = hashlib.sha256(repr(facts).encode())
    with path.open("rb", buffering=0) as file:
        for index in range(_NUM_SAMPLES):
            file.seek(status.st_size * index // _NUM_SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
