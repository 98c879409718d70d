"""What is cached beside the tree's own pages, and the order in which it is given up."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable


class Leftovers:
    """Window blocks and resume points that no running sequence holds.

    Each has a *haste*: how many times sooner than a page of the tree it goes stale. Age is counted
    in pages taken from the pool, so it grows with pressure, not with time. One with no haste goes
    only when nothing else is left.
    """

    def __init__(self) -> None:
        self.clock = 0
        self.num_pages = 0  # that dropping them all would free. Their owners keep the count.
        # By haste, of which there are few; oldest first. With each, its time and how to drop it.
        self._lines: dict[int, OrderedDict[Hashable, tuple[int, Callable[[], None]]]]
        self._lines = defaultdict(OrderedDict)
        self._hastes: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._hastes)

    def __contains__(self, item: Hashable) -> bool:
        return item in self._hastes

    def add(self, item: Hashable, haste: int, drop: Callable[[], None]) -> None:
        """Or renews it. `drop` must discard it."""
        self.discard(item)
        self._hastes[item] = haste
        self._lines[haste][item] = self.clock, drop

    def discard(self, item: Hashable) -> None:
        if (haste := self._hastes.pop(item, None)) is not None:
            del self._lines[haste][item]
            if not self._lines[haste]:
                del self._lines[haste]

    def drop_stalest(self, rival_age: int) -> bool:
        """Unless a page of that age is staler."""
        chosen, most = None, rival_age
        for haste, line in self._lines.items():
            since, drop = next(iter(line.values()))
            if (staleness := (self.clock - since + 1) * haste) >= most:
                chosen, most = drop, staleness
        if chosen:
            chosen()
        return chosen is not None
