"""A server's store: its routes, and the work that goes on between requests."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from sapwood.protocol.settings import ServerSettings
from sapwood.protocol.tenants import ANONYMOUS, tenant_of
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.http.routing import TypedRoute
from sapwood.server.stored import batches, files, transfer
from sapwood.server.stored.batch_work import BatchWork
from sapwood.server.stored.responses import routes as responses
from sapwood.server.stored.responses.background import Background
from sapwood.server.stored.runner import Endpoints
from sapwood.storage.errors import StorageError
from sapwood.storage.store import Store

logger = logging.getLogger(__name__)

_LOOK_S = 1.0  # how soon what another server on the folder did, or its death, is noticed


class Stored:
    def __init__(self, settings: ServerSettings, catalog: Catalog, endpoints: Endpoints) -> None:
        self._is_disabled = settings.disable_storage
        clients = [*dict.fromkeys(map(tenant_of, settings.api_key))] or [ANONYMOUS]
        admin_key, hours = settings.admin_api_key, settings.response_lifetime_hours
        self._tenants = {*clients, tenant_of(admin_key)} if admin_key else set(clients)
        self._store = Store(
            settings.file_storage_path,
            int(settings.max_storage_gb * 2**30),
            clients,
            hours and hours * 3600,
            is_disabled=settings.disable_storage,
        )
        self._complaints: set[str] = set()
        self._has_news = asyncio.Event()
        wake = self._has_news.set
        self._batches = BatchWork(
            catalog, endpoints, self._store.batches, self._tenants, settings.max_body_mb, wake
        )
        self._background = Background(self._store.responses, wake)
        self._looking: asyncio.Task[None] | None = None

    def routes(self) -> list[TypedRoute]:
        return [
            *files.routes(self._store.files),
            *batches.routes(self._store, self._batches),
            *responses.routes(self._store.responses, self._background),
            *transfer.routes(self._store, self._tenants, self._has_news.set),
        ]

    async def start(self) -> None:
        """Resumes unfinished batches. A store that cannot be used stops only its own routes."""
        if not self._is_disabled:
            self._batches.start()
            await self._look()
            self._looking = asyncio.create_task(self._keep_looking())

    async def stop(self) -> None:
        """Batches stop at once, to resume at the next start. The routes go on working."""
        if self._looking:
            self._looking.cancel()
            await asyncio.wait([self._looking])
        await self._batches.stop()

    async def close(self) -> None:
        """Call once no request is left."""
        await self._background.stop()
        self._store.close()

    async def _keep_looking(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_S):
                    await self._has_news.wait()
            self._has_news.clear()
            await self._look()

    async def _look(self) -> None:
        complaints = set()
        purge = partial(asyncio.to_thread, self._store.purge)
        for step in (self._batches.look, self._background.look, purge):
            try:
                await step()
            except StorageError as error:
                complaints.add(str(error))
        for complaint in complaints - self._complaints:
            logger.error("%s", complaint)
        self._complaints = complaints
