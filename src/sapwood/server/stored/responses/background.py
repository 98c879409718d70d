"""Responses that go on without their client."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial

from sapwood.engine.outputs.generation import Generation
from sapwood.protocol.tenants import Caller
from sapwood.server.stored.access import in_store
from sapwood.server.stored.responses.output import ResponseBuilder
from sapwood.storage.errors import StorageError
from sapwood.storage.responses import Responses

_POLL_S = 0.5  # for the end of a response that another server generates
_STOP_GRACE_S = 2.0  # for those that have ended to be written


class Background:
    def __init__(self, responses: Responses, wake: Callable[[], None]) -> None:
        """`wake` asks for an early call of `look`."""
        self.wake = wake
        self._responses = responses
        self._running: dict[str, _Running] = {}

    async def start(self, tenant: str, output: ResponseBuilder, generation: Generation) -> None:
        """Returns once the response is stored as in progress, and before it has changed."""
        try:
            await in_store(
                self._responses.add, tenant, output.response, output.input_items, output.job.stream
            )
        except BaseException:
            generation.close()
            raise
        response_id = output.response["id"]
        running = self._running[response_id] = _Running(output, generation, self._responses)
        running.task.add_done_callback(lambda _: self._running.pop(response_id))

    async def events(
        self, caller: Caller, response_id: str, first: int
    ) -> AsyncGenerator[bytes, None]:
        """Those of a response that was made with `stream`, from the sequence number `first`."""
        if running := self._running.get(response_id):
            async for event in running.follow(first):
                yield event
            return
        read = partial(asyncio.to_thread, self._responses.events, caller, response_id)
        with suppress(StorageError):  # deleted meanwhile: the stream just ends, as on a cancel
            while (stored := await read()) == b"":
                await asyncio.sleep(_POLL_S)
            for event in (stored or b"").split(b"\n\n")[first:-1]:
                yield event + b"\n\n"

    async def look(self) -> None:
        """Stops those that were cancelled or deleted, here or on another server."""
        if running := dict(self._running):
            wanted = await asyncio.to_thread(self._responses.unfinished, list(running))
            for response_id in running.keys() - wanted:
                running[response_id].cancel()

    async def stop(self) -> None:
        if tasks := [running.task for running in self._running.values()]:
            await asyncio.wait(tasks, timeout=_STOP_GRACE_S)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


class _Running:
    def __init__(
        self, output: ResponseBuilder, generation: Generation, responses: Responses
    ) -> None:
        self._output = output
        self._responses = responses
        self._events: list[bytes] = []
        self._has_news = asyncio.Event()
        self._is_ending = False
        self._is_kept = False
        self.task = asyncio.create_task(self._run(generation))
        self.task.add_done_callback(lambda _: generation.close())
        self.task.add_done_callback(lambda _: self._announce())

    def cancel(self) -> None:
        if not self._is_ending:  # or it is by our own hand that the row is no longer unfinished
            self.task.cancel()

    async def follow(self, first: int) -> AsyncGenerator[bytes, None]:
        place = first
        while place < len(self._events) or not self.task.done():
            if place < len(self._events):
                yield self._events[place]
                place += 1
            else:
                await self._has_news.wait()

    async def _run(self, generation: Generation) -> None:
        async for event in self._output.events(generation, self._keep):
            if self._output.job.stream:
                self._events.append(event)
                self._announce()
        if not self._is_kept:  # so it has failed, and its last event says why
            self._responses.hold(self._output.response, b"".join(self._events) or None)

    async def _keep(self, last_event: bytes) -> None:
        self._is_ending = True
        events = b"".join([*self._events, last_event]) if self._output.job.stream else None
        await in_store(self._responses.finish, self._output.response, events)
        self._is_kept = True

    def _announce(self) -> None:
        self._has_news.set()
        self._has_news.clear()
