"""The output file of `sapwood generate`, which is also its record of what has been done.

Results are appended as they come. The file is only ever replaced whole, by a rename, so a kill
costs at most a torn last line.
"""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec

from sapwood.protocol.errors import StartupError
from sapwood.protocol.saved_text import UNDECODABLE, open_text
from sapwood.storage.provenance import Provenance, changes

_RECORD_START = '{"id":"batch_req_'
_OR_ELSE = "name another file, or pass --overwrite"


class _Record(msgspec.Struct):
    id: str
    error: dict[str, object] | None
    made_with: Provenance | None = None  # the first release wrote none


class Output:
    """Raises StartupError rather than lose a result, or anything else that the file holds."""

    def __init__(
        self, path: Path, ids: list[str], overwrites: bool, made_with: Callable[[], Provenance]
    ) -> None:
        """`ids` are those of the input's lines, in order. `made_with` describes this run."""
        self.num_unchecked = 0  # of the kept results, those that do not say what made them
        self.num_unasked = 0  # results for lines that have since been edited or deleted
        self._made_with = made_with
        self._ids = ids
        self._spans: dict[str, tuple[int, int]] = {}  # of each record: its offset and length
        self._is_file = path.is_file() or not path.exists()  # or else a pipe, or a terminal
        if not self._is_file:
            self._file: BinaryIO = path.open("wb")
            return
        self._path = path.resolve()
        self._file = _locked(self._path)
        try:
            self._replace(() if overwrites else self._successes())
        except BaseException:
            self._file.close()
            raise

    @property
    def unasked_path(self) -> Path:
        return self._path.with_name(f"{self._path.name}.earlier")

    def __contains__(self, line_id: str) -> bool:
        return line_id in self._spans

    def __len__(self) -> int:
        return len(self._spans)

    def add(self, line_id: str, record: bytes) -> None:
        self._spans[line_id] = (self._file.tell() if self._is_file else 0, len(record))
        self._file.write(record)
        self._file.flush()

    def sort(self) -> None:
        """Puts the records in the input's order, once all are there."""
        if self._is_file:
            descriptor, spans = self._file.fileno(), self._spans
            self._replace((id_, os.pread(descriptor, *spans[id_][::-1])) for id_ in self._ids)

    def close(self) -> None:
        self._file.close()

    def _successes(self) -> Iterable[tuple[str, bytes]]:
        """Lines that failed run again, since they may have been mended."""
        wanted, is_related = set(self._ids), False
        unasked: dict[int, bytes] = {}  # by line
        text = open_text(self._file)
        try:
            for number, line in enumerate(text, 1):
                if record := _decode(line):
                    if record.error is None:
                        self._check(number, record, record.id in wanted)
                        encoded = line.strip().encode() + b"\n"
                        if record.id in wanted:
                            is_related = True
                            yield record.id, encoded
                        else:
                            unasked[number] = encoded
                elif line.strip() and not _is_torn(line):
                    raise StartupError(f"--output: line {number} is not a result: {_OR_ELSE}")
        finally:
            text.detach()
        if unasked and not is_related:
            problem = "answers another input or model"
            raise StartupError(f"--output: line {min(unasked)} {problem}: {_OR_ELSE}")
        if unasked:
            self._set_aside([*unasked.values()])

    def _set_aside(self, records: list[bytes]) -> None:
        self.num_unasked = len(records)
        self.unasked_path.touch(self._path.stat().st_mode & 0o777)
        with self.unasked_path.open("ab") as file:
            file.writelines(records)
            file.flush()
            os.fsync(file.fileno())

    def _check(self, number: int, record: _Record, is_wanted: bool) -> None:
        self.num_unchecked += is_wanted and record.made_with is None
        changed = record.made_with and changes(record.made_with, self._made_with())
        if changed and not is_wanted:
            problem = f"answers another input or model ({changed})"
            raise StartupError(f"--output: line {number} {problem}: {_OR_ELSE}")
        if changed:
            problem = f"was answered under other settings ({changed})"
            raise StartupError(f"--output: line {number} {problem}: restore them, {_OR_ELSE}")

    def _replace(self, records: Iterable[tuple[str, bytes]]) -> None:
        draft = self._path.with_name(f".{self._path.name}.sapwood")
        spans: dict[str, tuple[int, int]] = {}
        draft.unlink(missing_ok=True)
        file = _locked(draft)
        try:
            shutil.copymode(self._path, draft)
            for line_id, record in records:
                if line_id not in spans:
                    spans[line_id] = file.tell(), len(record)
                    file.write(record)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(self._path)
        except BaseException:
            draft.unlink(missing_ok=True)
            file.close()
            raise
        self._file.close()
        self._file, self._spans = file, spans


def has_records(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file, open_text(file) as text:
        return text.read(len(_RECORD_START)) == _RECORD_START


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BlockingIOError  # whoever held it has just replaced it
    except BlockingIOError:
        file.close()
        raise StartupError("--output: another `sapwood generate` is writing this file") from None
    return file


def _decode(line: str) -> _Record | None:
    try:
        return None if UNDECODABLE in line else msgspec.json.decode(line, type=_Record)
    except (msgspec.DecodeError, RecursionError):
        return None


def _is_torn(line: str) -> bool:
    """A power cut can leave zero bytes in place of what was not yet written."""
    start = line.strip("\0\n")[: len(_RECORD_START)]
    return _RECORD_START.startswith(start)
