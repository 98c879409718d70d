"""Which adapter each of the device's slots holds."""

from collections import Counter, OrderedDict
from collections.abc import Set

from sapwood.protocol.request import Request

# Once so many have gone before a request that waits for a slot, the adapters that run are let end.
MAX_OVERTAKES = 64


class AdapterSlots:
    """A slot is taken while a sequence of its adapter runs. The base model, adapter 0, needs none.

    The device runs steps in order, so a slot may be given away while its last step is in flight.
    """

    def __init__(self, count: int) -> None:
        self.pinned: Set[int] = frozenset()  # never swapped out; fewer than the slots
        self._count = count
        self._slots: OrderedDict[int, int] = OrderedDict()  # by adapter, least recently used first
        self._num_running: Counter[int] = Counter()  # by adapter; none is 0
        self._stalled: Request | None = None  # the first that found no slot, while it waits
        self._num_overtakes = 0

    def in_use(self) -> dict[int, int]:
        """Slot -> the adapter that running sequences expect in it."""
        return {self._slots[adapter]: adapter for adapter in self._num_running}

    def has_room(self, adapter: int) -> bool:
        if not adapter or adapter in self._slots or len(self._slots) < self._count:
            return True
        return self._idlest() is not None

    def may_admit(self, request: Request) -> bool:
        """For waiting requests, in their order. Adapters in endless demand keep none out."""
        if not request.adapter:
            return True
        stalled = self._stalled
        if not self.has_room(request.adapter):
            if stalled is None or request.priority > stalled.priority:
                self._stalled, self._num_overtakes = request, 0
            return False
        return (
            stalled is None
            or self._num_overtakes < MAX_OVERTAKES
            or request.priority > stalled.priority
            or request.adapter not in self._num_running
        )

    def forget(self, request: Request) -> None:
        """It has ended."""
        if request is self._stalled:
            self._stalled = None

    def take(self, adapter: int) -> int:
        """For one more running sequence, if `has_room`. The base model's slot is -1."""
        self._num_overtakes += 1
        if self._stalled and self._stalled.adapter == adapter:
            self._stalled = None
        if not adapter:
            return -1
        if adapter not in self._slots:
            idlest = self._idlest() if len(self._slots) == self._count else None
            self._slots[adapter] = len(self._slots) if idlest is None else self._slots.pop(idlest)
        self._num_running[adapter] += 1
        return self._slots[adapter]

    def give_back(self, adapter: int) -> None:
        if not adapter:
            return
        self._num_running[adapter] -= 1
        if not self._num_running[adapter]:
            del self._num_running[adapter]
            self._slots.move_to_end(adapter)

    def _idlest(self) -> int | None:
        for adapter in self._slots:
            if adapter not in self._num_running and adapter not in self.pinned:
                return adapter
        return None
