"""Runs the application on uvicorn."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn

from sapwood.protocol.errors import WorkerError
from sapwood.protocol.settings import ServerSettings
from sapwood.server.app import Application
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.listening import uvicorn_config
from sapwood.server.lobby import Lobby

_LAST_WORDS_S = 2  # for the worker to confirm aborts, and again for clients to read them
_POLL_S = 0.05


def serve(
    settings: ServerSettings,
    catalog: Catalog,
    listener: socket.socket,
    lobby: Lobby,
    on_ready: Callable[[], None],
) -> None:
    """Serves until SIGINT or SIGTERM, which uvicorn raises again once it has stopped.

    Raises WorkerError if no worker of its only model can be kept alive.
    """
    server = _Uvicorn(settings, catalog, lobby, on_ready)
    catalog.residency.on_give_up = server.give_up if catalog.is_lone else lambda _: None
    lobby.runner.run(server.serve([listener]))
    if server.failure:
        raise WorkerError(server.failure)


class _Uvicorn(uvicorn.Server):
    def __init__(
        self, settings: ServerSettings, catalog: Catalog, lobby: Lobby, on_ready: Callable[[], None]
    ) -> None:
        self.failure: str | None = None
        self._catalog = catalog
        self._lobby = lobby
        self._grace_s = settings.shutdown_timeout
        self._on_ready = on_ready
        self._application = Application(settings, catalog)
        self._is_hurried = False
        asgi = self._application.asgi
        super().__init__(uvicorn_config(settings, asgi, recorder=asgi))
        self.server_state = lobby.server_state  # so that stopping covers those who came early

    def give_up(self, reason: str) -> None:
        self.failure, self.should_exit, self._is_hurried = reason, True, True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only a first SIGTERM waits for requests."""
        self._is_hurried = self.should_exit or sig != signal.SIGTERM
        super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._application.start()
        await super().startup(sockets)
        self._lobby.admit_to(self._application.asgi)
        gc.freeze()  # or each full collection walks every imported module, and pauses all streams
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn closes the port and the idle connections, and waits for the others."""
        ending = asyncio.create_task(self._end_requests())
        await asyncio.gather(self._application.stop(), super().shutdown(sockets))
        while self._has_requests and not self.force_exit:  # with no connection
            await asyncio.sleep(_POLL_S)
        ending.cancel()
        await self._application.close()
        self._catalog.shutdown()  # frees any thread that waits on it, and so holds up the loop

    @property
    def _has_requests(self) -> bool:
        return any(core.supervisor.num_unfinished for core in self._catalog.cores)

    async def _end_requests(self) -> None:
        """Each means is harsher than the one before."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace_s):
                while not self._is_hurried:  # set by a signal's handler, which cannot wake the loop
                    await asyncio.sleep(_POLL_S)
        for core in self._catalog.cores:
            with suppress(WorkerError):
                core.supervisor.dispatcher.turn_away("the server is shutting down: try again")
                core.abort()  # so that every client gets a well-formed end
        await asyncio.sleep(_LAST_WORDS_S)
        await asyncio.to_thread(self._catalog.shutdown)
        await asyncio.sleep(_LAST_WORDS_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(_LAST_WORDS_S)
        self.force_exit = True
