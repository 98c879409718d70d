"""Copies between the pool and the cache's lower tiers, as keys and integers."""

from enum import IntEnum
from hashlib import sha256

from msgspec import Struct

WRITING_S = 15.0  # that a flush or a clean stop waits for the stores to take what is pending
_OWNER_BYTES = 4


def first_key(namespace: bytes, tenant: str) -> bytes:
    return derived_key(sha256(tenant.encode()).digest(), namespace)


def derived_key(key: bytes, contents: bytes) -> bytes:
    """A SHA-256 that ends with its owner, so that a tier needs no index to tell tenants apart."""
    return sha256(key + contents).digest()[:-_OWNER_BYTES] + owner_of(key)


def owner_of(key: bytes) -> bytes:
    return key[-_OWNER_BYTES:]


class Tier(IntEnum):
    """Nearest first."""

    HOST = 0
    DISK = 1
    REMOTE = 2


class Entry(Struct, array_like=True):
    """What a tier holds whole or not at all. One without pages is only a sign."""

    key: bytes
    pages: list[int]
    kept_until_s: float = 0.0  # by the wall clock


class Transfers(Struct, tag=True, omit_defaults=True):
    """Every rank takes these up in the order listed, between two steps.

    No step that has been launched has yet to write what a demoted entry stands for. Saves and
    loads wait for those steps.
    """

    demoted: list[Entry] = []  # for the host, which gives up the first of them first
    saved: list[list[Entry]] = []  # for the stores: prefixes, each from its start
    spoiled: list[bytes] = []  # keys that no tier may keep
    # By id. Each also waits for any demotion of its entries, and is answered by a `Loaded`.
    loads: dict[int, list[Entry]] = {}
    # The next step may write these pages. Any earlier copy of one is first finished or dropped.
    reused: list[int] = []
    num_pages_ahead: int | None = None  # for which the host should have room ready
    flushes: bool = False  # then the host forgets all, and no copy touches the pool any more


class Loaded(Struct, tag=True):
    id: int
    tiers: list[Tier]  # where each entry came from, up to the first that did not come
