"""The transfers that have been decided on, and that the tiers have yet to hear of."""

from sapwood.protocol.transfers import Entry, Transfers

_NOTHING = Transfers()


class Outbox:
    def __init__(self) -> None:
        self.transfers = Transfers()
        # The keys of its demotions. A search on another thread may keep it, so it is never emptied.
        self.leaving: set[bytes] = set()

    def demote(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.key not in self.leaving:
                self.leaving.add(entry.key)
                self.transfers.demoted.append(entry)

    def take(self) -> Transfers | None:
        if self.transfers == _NOTHING:
            return None
        taken, self.transfers, self.leaving = self.transfers, Transfers(), set()
        return taken
