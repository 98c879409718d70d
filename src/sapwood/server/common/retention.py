"""How long the APIs ask for a prompt to stay cached."""

import re
from collections.abc import Iterable
from typing import Literal

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json

MAX_RETENTION_S = 24 * 3600
RetentionPolicy = Literal["in_memory", "in-memory", "24h"]

_TTL = re.compile(r"([0-9]{1,5})([smh])")
_UNITS_S = {"s": 1, "m": 60, "h": 3600}


def longest_ttl_s(field: str, options: Iterable[Json | None], default: str) -> int:
    """Of the options that are given. 0 without any."""
    given = (each.get("ttl") or default for each in options if each is not None)
    return max((_seconds(f"{field}.ttl", ttl) for ttl in given), default=0)


def _seconds(field: str, ttl: object) -> int:
    found = _TTL.fullmatch(ttl) if isinstance(ttl, str) else None
    if not found or (seconds := int(found[1]) * _UNITS_S[found[2]]) > MAX_RETENTION_S:
        raise RequestError(field, 'must be a time of up to "24h", such as "5m" or "1h"')
    return seconds
