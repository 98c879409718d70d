"""Limits on what is stored. Nothing is ever dropped to make room."""

from dataclasses import dataclass
from sqlite3 import Connection

from sapwood.storage.errors import FullError
from sapwood.storage.schema import ROW_BYTES

_USED = """SELECT total(num_bytes) FROM usage WHERE tenant = ? AND budget = ?"""
_WORDS = {
    "files": ("files and batches", "delete some files"),
    "responses": (
        "stored responses",
        "delete some, set store to false, use --response-lifetime-hours",
    ),
}


@dataclass(frozen=True)
class Quota:
    """Tenants have equal shares, so that none can use up another's room."""

    budget: str
    max_bytes: int
    num_tenants: int

    def check(self, connection: Connection, tenant: str, num_bytes: int) -> None:
        (used,) = connection.execute(_USED, [tenant, self.budget]).fetchone()
        if used + num_bytes + ROW_BYTES > (limit := self.max_bytes // self.num_tenants):
            what, advice = _WORDS[self.budget]
            raise FullError(
                f"{what} would pass their limit of {limit} bytes: "
                f"{advice}, or raise --max-storage-gb"
            )
