"""Each API key is a tenant, and tenants share nothing."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

ANONYMOUS = ""  # the tenant of those who need no key, and of the offline engine
_ROUNDS = 10_000


class Caller(NamedTuple):
    """Who sent a request."""

    tenant: str = ANONYMOUS
    sees_all: bool = False  # it holds --admin-api-key
    manages: bool = False  # it may call the management routes


@lru_cache(maxsize=4096)
def tenant_of(key: str) -> str:
    """The name under which a key's data is stored, so it must be the same in every release.

    It is slow to compute, so that a copy of the store is of little use in guessing keys.
    """
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"sapwood tenant", _ROUNDS, 16).hex()
