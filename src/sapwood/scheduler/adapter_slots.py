"""Which adapter each of the device's slots holds."""

from collections import Counter, OrderedDict
from collections.abc import Set


class AdapterSlots:
    """A slot is taken while a sequence of its adapter runs. The base model, adapter 0, needs none.

    The device runs steps in order, so a slot may be given away while its last step is in flight.
    """

    def __init__(self, count: int) -> None:
        self.pinned: Set[int] = frozenset()  # never swapped out; fewer than the slots
        self._count = count
        self._slots: OrderedDict[int, int] = OrderedDict()  # by adapter, least recently used first
        self._num_running: Counter[int] = Counter()  # by adapter; none is 0

    def in_use(self) -> dict[int, int]:
        """Slot -> the adapter that running sequences expect in it."""
        return {self._slots[adapter]: adapter for adapter in self._num_running}

    def has_room(self, adapter: int) -> bool:
        if not adapter or adapter in self._slots or len(self._slots) < self._count:
            return True
        return self._idlest() is not None

    def take(self, adapter: int) -> int:
        """For one more running sequence, if `has_room`. The base model's slot is -1."""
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
