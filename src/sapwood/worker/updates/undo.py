"""Keeps the weights that an update overwrites, so that a failed one can be taken back.

They are copied as the backend holds them, packed and quantised. So nothing is rounded, and putting
them back takes no memory, whose lack may be why the update failed.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from sapwood.models.linear import Linear, Stack
from sapwood.models.weights import tensors_of
from sapwood.worker.device import memory_of, untouched_bytes

_HOST = torch.device("cpu")
_SPARE_BYTES = 256 << 20  # of the host's memory, which each process leaves free
_ALIGNMENT_BYTES = 256
_GIB = 1 << 30


class Undo:
    """Copies lie in `scratch` while it has room, and in the host's memory beyond that."""

    def __init__(
        self, holders: Iterable[Linear | Stack], scratch: Iterable[Tensor], num_sharing: int
    ) -> None:
        """Touches no memory yet. `num_sharing` processes of this host do the same at once."""
        self._num_sharing = num_sharing
        # A released tensor keeps its shape, but has no storage.
        self._free = [x.view(-1).view(torch.uint8) for x in scratch if x.untyped_storage().nbytes()]
        self._places = {each: [(x, self._place(x)) for x in tensors_of(each)] for each in holders}
        self._kept: list[tuple[Tensor, Tensor]] = []

    def check_room(self) -> None:
        self._require(sum(map(self._host_bytes, self._places)))

    def keep(self, holder: Linear | Stack) -> None:
        self._require(self._host_bytes(holder))  # a trainer may have taken it since the check
        for x, place in self._places[holder]:
            copy = torch.empty_like(x, device=_HOST) if place is None else place
            self._kept.append((x, copy.copy_(x)))

    def restore(self) -> None:
        while self._kept:  # the latest first, in case two holders share memory
            x, copy = self._kept.pop()
            x.copy_(copy)

    def _place(self, x: Tensor) -> Tensor | None:
        for index, free in enumerate(self._free):
            if x.nbytes <= len(free):
                self._free[index] = free[x.nbytes + -x.nbytes % _ALIGNMENT_BYTES :]
                return free[: x.nbytes].view(x.dtype).view(x.shape)
        return None

    def _host_bytes(self, holder: Linear | Stack) -> int:
        places = self._places[holder]
        return sum(x.nbytes if place is None else untouched_bytes(place) for x, place in places)

    def _require(self, num_bytes: int) -> None:
        """Asks first, since Linux grants memory that it lacks, and then kills whoever uses it."""
        if not num_bytes:
            return
        needed = (num_bytes + _SPARE_BYTES) * self._num_sharing
        if needed > (free := memory_of(_HOST).free_bytes):
            raise ValueError(
                f"keeping the old weights until the new are written needs {needed / _GIB:.2f} GiB "
                f"of the host's memory, but {free / _GIB:.2f} are free: free some, resume kv_cache "
                "if it is released, or send the tensors in several updates"
            )
