"""One rank's part in an update. New tensors are staged and checked, and only then written."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import first_line
from sapwood.models.decoder import Decoder
from sapwood.models.linear import Linear, Stack
from sapwood.models.quantized.encoded import Stored
from sapwood.models.refill import Refill
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.ranks.agreement import agreed
from sapwood.worker.updates.trainer_group import TrainerGroup
from sapwood.worker.updates.undo import Undo

logger = logging.getLogger(__name__)

MAX_GROUPS = 16
_MAX_DEVICE_BYTES = 1 << 29  # of received tensors. Later ones wait in the host's memory.

_Source = tuple[Checkpoint, str]  # with its stamp


class HalfWrittenError(Exception):
    """No refusal, so it ends the worker: a mixture of old and new weights must not serve."""


class WeightUpdater:
    """The engine calls these in turn. During `apply` no request runs, and no KV is wanted."""

    def __init__(
        self, model: Decoder, settings: ModelSettings, pool: Sequence[Tensor] = ()
    ) -> None:
        """`apply` leaves any bits in the KV `pool`: attention ignores what no token has stored."""
        self._model = model
        self._settings = settings
        self._pool = pool
        # Learns where the weights now come from: None for tensors that were sent.
        self.on_change: Callable[[_Source | None], None] = lambda _: None
        self._groups: dict[str, TrainerGroup] = {}
        self._arrived: dict[str, Tensor] = {}
        self._staged: Stored | None = None
        self._source: _Source | None = None

    def calls(self) -> dict[str, Callable[..., object]]:
        return {
            "stage_checkpoint": self.stage_checkpoint,
            "take_piece": self.take_piece,
            "take_broadcasts": self.take_broadcasts,
            "stage_tensors": self.stage_tensors,
            "apply_weights": self.apply,
            "discard_weights": self.discard,
            "reload_checkpoint": self.reload_checkpoint,
            "read_weights": self.read,
            "join_group": self.join_group,
            "leave_group": self.leave_group,
        }

    def stage_checkpoint(self, path: str, load_format: str) -> str:
        """Returns a stamp, which changes when its files do."""
        stamp, stored = self._read_checkpoint(path, load_format)
        self._stage(stored, (Checkpoint(path, load_format=load_format), stamp))
        return stamp

    def take_piece(self, name: str, dtype: str, shape: list[int], start: int, data: bytes) -> None:
        """Some bytes of a tensor, in order."""
        if not start:
            self._arrived[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        raw = self._arrived[name].view(-1).view(torch.uint8).numpy()
        raw.data[start : start + len(data)] = data

    def take_broadcasts(self, group_name: str, tensors: list[tuple[str, str, list[int]]]) -> None:
        """Takes them all before any is judged, so that a bad one leaves no trainer waiting."""
        group, num_bytes = self._group(group_name), 0
        try:
            for name, dtype, shape in tensors:
                x = group.receive(shape, getattr(torch, dtype))
                num_bytes += x.nbytes
                self._arrived[name] = x if num_bytes <= _MAX_DEVICE_BYTES else x.cpu()
        except RuntimeError as error:
            self.leave_group(group_name)
            problem = f"a broadcast failed ({first_line(error):.200}), and the group with it"
            raise ValueError(f"{problem}: make a new one") from None

    def stage_tensors(self) -> None:
        arrived, self._arrived = self._arrived, {}
        with _refusing():
            stored = self._refill.named(arrived)
            self._refill.check(stored)
        self._stage(stored, None)

    @torch.inference_mode()
    def apply(self) -> None:
        with agreed(self._model):
            if self._staged is None:
                raise ValueError("the worker was replaced meanwhile: send the update again")
            _require_unchanged(self._source)
            undo = self._undo(self._staged)
        try:
            with agreed(self._model), _refusing("the update was rolled back: "):
                self._write(self._staged, self._source, undo.keep)
        except Exception:
            self._roll_back(undo)
            raise
        self._model.weights.are_updated = True
        self.on_change(self._source)
        self.discard()

    def discard(self) -> None:
        self._arrived, self._staged, self._source = {}, None, None

    @torch.inference_mode()
    def reload_checkpoint(self, path: str, load_format: str, stamp: str) -> None:
        """For a worker that replaces another. It is ended if it refuses, so it keeps no copy."""
        with agreed(self._model):
            own_stamp, stored = self._read_checkpoint(path, load_format)
            # Only rank 0 saw the files that made `stamp`.
            if own_stamp != stamp and self._model.weights.shard.rank == 0:
                raise ValueError(f"the files in {path} have changed since the weights were read")
        source = Checkpoint(path, load_format=load_format), own_stamp
        with agreed(self._model), _refusing():
            self._write(stored, source, lambda _: None)
        self._model.weights.are_updated = True
        self.on_change(source)

    @torch.inference_mode()
    def read(self, name: str, num_rows: int) -> Any:
        with agreed(self._model), _refusing():
            rows = self._refill.read(name, num_rows)
        collectives = self._model.collectives
        return (collectives.max(rows) if collectives else rows).tolist()

    def join_group(
        self, name: str, host: str, port: int, backend: str, first_rank: int, size: int
    ) -> None:
        self.leave_group(name)  # a trainer that starts again need not clear up first
        if len(self._groups) == MAX_GROUPS:
            raise ValueError(f"there are {MAX_GROUPS} groups already: destroy one")
        weights, settings = self._model.weights, self._settings
        # A trainer that stays away must not make the worker look hung.
        timeout_s = min(settings.dist_timeout, settings.watchdog_timeout / 3)
        place = first_rank + weights.shard.rank, size, weights.device
        try:
            self._groups[name] = TrainerGroup((host, port), name, backend, *place, timeout_s)
        except RuntimeError as error:
            problem = f"the group did not form ({first_line(error):.200})"
            raise ValueError(f"{problem}: have the trainer join at the same time") from None

    def leave_group(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    @cached_property
    def _refill(self) -> Refill:
        return Refill(self._model, self._settings)

    def _read_checkpoint(self, path: str, load_format: str) -> tuple[str, Stored]:
        # The model keeps its own context length, whatever this config states.
        settings = self._settings.replace(
            model_path=path, load_format=load_format, context_length=None
        )
        with _refusing():
            stamp, stored = Checkpoint(path).stamp(), self._refill.checkpoint(settings)
            self._refill.check(stored)
        return stamp, stored

    def _stage(self, stored: Stored, source: _Source | None) -> None:
        self._undo(stored).check_room()  # now, while one replica's refusal still stops them all
        self._staged, self._source = stored, source

    def _undo(self, stored: Stored) -> Undo:
        settings = self._settings
        num_on_host = settings.dp_size * settings.tp_size // settings.nnodes
        return Undo(self._refill.holders(stored), self._pool, num_on_host)

    def _write(
        self, stored: Stored, source: _Source | None, keep: Callable[[Linear | Stack], None]
    ) -> None:
        for holder, values in self._refill.replacements(stored):
            keep(holder)
            self._refill.write(holder, values)
            del values  # before the next are made
        self._wait_for_device()
        _require_unchanged(source)  # the files are mapped, and so were read again just now

    def _roll_back(self, undo: Undo) -> None:
        try:
            undo.restore()
            self._wait_for_device()
        except Exception as error:
            problem = f"an update failed, and so did rolling it back: {first_line(error)}"
            raise HalfWrittenError(problem) from error

    def _wait_for_device(self) -> None:
        """A GPU reports a failure only later."""
        if (device := self._model.weights.device).type == "cuda":
            torch.cuda.synchronize(device)

    def _group(self, name: str) -> TrainerGroup:
        if name not in self._groups:
            raise ValueError("there is no such group: call init_weights_update_group first")
        return self._groups[name]


@contextmanager
def _refusing(prefix: str = "") -> Iterator[None]:
    """Whatever odd files, names or a full device provoke is only a refusal."""
    try:
        yield
    except (StartupError, ValueError) as error:
        raise ValueError(f"{prefix}{error}") from None
    except Exception as error:
        logger.exception("An update was refused.")
        raise ValueError(f"{prefix}{type(error).__name__}: {first_line(error)}") from None


def _require_unchanged(source: _Source | None) -> None:
    if source and source[0].stamp() != source[1]:
        raise ValueError("its files changed while they were read: finish writing them")
