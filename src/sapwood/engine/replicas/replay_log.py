"""What has been done to the workers since they started, which a replacement must catch up on."""

import threading
from dataclasses import dataclass

from sapwood.protocol.messages import Call


@dataclass(frozen=True)
class Unrepeatable:
    """A change of which the engine keeps no copy."""

    reason: str  # completes "a worker cannot be replaced, since ..."


class ReplayLog:
    """The latest change under each key, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while workers change, and while one catches up
        self.changes: dict[str, Call | Unrepeatable] = {}  # replaced whole, so safe to read

    @property
    def obstacle(self) -> str | None:
        """Why no replacement can catch up, if so."""
        changes = self.changes.values()
        return next((each.reason for each in changes if isinstance(each, Unrepeatable)), None)

    def record(self, key: str, change: Call | Unrepeatable | None) -> None:
        others = {name: each for name, each in self.changes.items() if name != key}
        self.changes = others if change is None else others | {key: change}
