"""One of the cluster's replicas: a whole server, but for the socket."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator

from starlette.types import Message, Scope

from sapwood.protocol.errors import WorkerError
from sapwood.protocol.settings import ModelSettings, ServerSettings
from sapwood.server.app import Application
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.http.access_log import configure_logging

logger = logging.getLogger(__name__)

_MAX_HELD_MESSAGES = 8  # beyond these a stream waits, and its tokens merge into longer events


class ClusterReplica:
    async def __init__(self, settings: ServerSettings, model: ModelSettings) -> None:  # type: ignore[misc]
        configure_logging(settings)
        catalog = Catalog(settings, [model])
        catalog.limit_queues(None)  # Ray keeps the queue
        await asyncio.to_thread(catalog.open)
        (self._core,) = catalog.cores
        self._application = Application(settings, catalog, is_stateless=True)
        await self._application.start()

    async def __del__(self) -> None:
        """Ray awaits it for a clean stop, in which traces and the cache's stores get their due."""
        if application := vars(self).get("_application"):  # unless it never started
            await application.close()
            self._core.shutdown()

    def check_health(self) -> None:
        if failure := self._core.failure:
            raise WorkerError(failure)

    def record_routing_stats(self) -> dict[str, int]:
        return {"cache_tokens": self._core.info.max_cached_tokens}

    async def answer(
        self, scope: Scope, body: bytes, keys: list[int]
    ) -> AsyncIterator[list[Message]]:
        """Yields the reply's ASGI messages. The `keys` were for the router."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        outbox: asyncio.Queue[Message | None] = asyncio.Queue(_MAX_HELD_MESSAGES)

        async def run() -> None:
            try:
                await self._application.asgi(scope, inbox.get, outbox.put)
            except Exception:  # for which the client has been sent a 500, if it could be
                logger.exception("Failed on a request")
            await outbox.put(None)

        running = asyncio.create_task(run())
        try:
            while True:
                messages = [await outbox.get()]
                messages += [outbox.get_nowait() for _ in range(outbox.qsize())]
                self._exit_without_worker()
                if sent := list(filter(None, messages)):
                    yield sent
                if messages[-1] is None:
                    return
        finally:
            running.cancel()  # which aborts its request, if the client has left

    def _exit_without_worker(self) -> None:
        """So that Ray sees one kind of loss, and at once sends nothing more this way."""
        if failure := self._core.failure:
            logger.error("This replica ends, since %s", failure)
            os._exit(1)
