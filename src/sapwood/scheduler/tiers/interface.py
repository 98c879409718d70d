"""What the scheduler needs to know of the lower tiers. All that it tells them is in `Transfers`."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from sapwood.protocol.transfers import Loaded, Tier
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.tiers.search import Found, Locate


class Tiers(Protocol):
    @property
    def num_host_pages(self) -> int:
        """The most that the host may hold."""

    @property
    def has_stores(self) -> bool: ...

    def namespace_of(self, sequence: Sequence) -> bytes:
        """As `BlockTable.namespace`, but of contents alone."""

    def search(self, find: Callable[[Locate], Found], worth_s: float) -> Future[Found]:
        """`worth_s` is the most that finding anything could save."""

    def loaded(self) -> list[Loaded]:
        """The loads that have ended on every rank since the last call."""

    def load_s(self, tier: Tier, num_pages: int) -> float: ...

    def copy_s(self, num_pages: int) -> float:
        """To the host, at best."""

    def compute_s(self, start: int, end: int) -> float:
        """Of these positions of a prompt."""

    def now_s(self) -> float:
        """By the wall clock."""
