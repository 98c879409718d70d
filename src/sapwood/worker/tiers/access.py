"""Lets other threads copy the pool's pages, without ever racing a step that reuses one."""

import ctypes
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.protocol.transfers import Entry
from sapwood.worker.tiers.lulls import Lulls


@dataclass(eq=False, slots=True)
class Ticket:
    """The right to copy an entry's pages once."""

    entry: Entry
    is_awaited: bool  # whether a step that needs the pages waits for the copy, or drops it
    earlier: "Collection[Ticket]" = ()  # copies out of its pages, which it must not overwrite
    is_open: bool = True
    is_copying: bool = False


class PoolAccess:
    def __init__(self, pages: Tensor, lulls: Lulls) -> None:
        self.lulls = lulls
        self.page_bytes = pages.shape[1]
        self.is_gpu = pages.is_cuda
        self._pages = pages
        self._tickets: dict[int, set[Ticket]] = {}  # by page
        self._changed = threading.Condition()
        # By whether they lead into the pool. A card copies both ways at once.
        self._streams = [torch.cuda.Stream(pages.device) for _ in range(2 * self.is_gpu)]

    def open(self, entries: Iterable[Entry], *, is_awaited: bool = False) -> list[Ticket]:
        tickets = [Ticket(entry, is_awaited) for entry in entries]
        with self._changed:
            for ticket in tickets:
                for page in ticket.entry.pages:
                    self._tickets.setdefault(page, set()).add(ticket)
        return tickets

    def open_to_write(self, entries: list[Entry]) -> list[Ticket]:
        earlier = [self.reclaim(entry.pages) for entry in entries]
        tickets = self.open(entries)
        for ticket, own in zip(tickets, earlier, strict=True):
            ticket.earlier = own
        return tickets

    def close(self, tickets: Iterable[Ticket]) -> None:
        """A copy that has begun goes on."""
        with self._changed:
            for ticket in tickets:
                ticket.is_open, ticket.earlier = False, ()
                if not ticket.is_copying:
                    self._remove(ticket)
            self._changed.notify_all()

    def reclaim(self, pages: Iterable[int]) -> set[Ticket]:
        """Drops the copies of these pages that may be dropped. Returns what to `wait` for."""
        with self._changed:
            tickets = {ticket for page in pages for ticket in self._tickets.get(page, ())}
            self.close([ticket for ticket in tickets if not ticket.is_awaited])
        return tickets

    def drop_all(self) -> None:
        with self._changed:
            self.close(tickets := set().union(*self._tickets.values()))
        self.wait(tickets)

    def wait(self, tickets: Collection[Ticket], timeout_s: float | None = None) -> bool:
        """Whether their copies have ended."""
        left = list(tickets)

        def have_ended() -> bool:
            while left and not (left[-1].is_open or left[-1].is_copying):
                left.pop()
            return not left

        with self._changed:
            return self._changed.wait_for(have_ended, timeout_s)

    @contextmanager
    def copying(self, tickets: list[Ticket]) -> Iterator[list[Ticket]]:
        """Gives those that are still open, whose pages stay theirs meanwhile. It closes all."""
        self.wait([each for ticket in tickets for each in ticket.earlier])
        with self._changed:
            valid = [ticket for ticket in tickets if ticket.is_open]
            for ticket in valid:
                ticket.is_copying = True
        try:
            yield valid
        finally:
            with self._changed:
                for ticket in valid:
                    ticket.is_copying = False
                self.close(valid)

    def read(self, tickets: list[Ticket], targets: list[Tensor]) -> None:
        """Within `copying`, as is `write`. Both return once the copy is done."""
        self._copy(targets, self._rows(tickets), is_inward=False)

    def write(self, tickets: list[Ticket], sources: list[Tensor]) -> None:
        self._copy(self._rows(tickets), sources, is_inward=True)

    def after_launched_steps(self) -> torch.cuda.Event | None:
        """For the thread that launches them."""
        if not self.is_gpu:
            return None
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def enter_thread(self) -> None:
        if self.is_gpu:
            torch.cuda.set_device(self._pages.device)  # or it would make a context on GPU 0

    def _rows(self, tickets: list[Ticket]) -> list[Tensor]:
        return [self._pages[page] for ticket in tickets for page in ticket.entry.pages]

    def _remove(self, ticket: Ticket) -> None:
        for page in ticket.entry.pages:
            if here := self._tickets.get(page):
                here.discard(ticket)
                if not here:
                    del self._tickets[page]

    @torch.inference_mode()
    def _copy(self, targets: list[Tensor], sources: list[Tensor], *, is_inward: bool) -> None:
        if not (self.is_gpu and targets):
            return copy_on_host(targets, sources)
        # One call, which queues them all for the card's copy engines without the GIL.
        with torch.cuda.stream(self._streams[is_inward]):
            torch._foreach_copy_(targets, sources, non_blocking=True)
            done = torch.cuda.Event()
            done.record()
        return done.synchronize()


def copy_on_host(targets: list[Tensor], sources: list[Tensor]) -> None:
    """PyTorch's copy would start a team of threads, beside the one that computes."""
    for target, source in zip(targets, sources, strict=True):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
