"""Runs the application on uvicorn."""

import gc
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from sapwood.engine.core import Core
from sapwood.protocol.errors import WorkerError
from sapwood.server.app import build_app
from sapwood.server.connection import Connection

# Longer than clients and load balancers keep an idle connection (commonly 60 s), so that they
# never send a request down one that is just being closed.
_KEEP_ALIVE_S = 75
_SHUTDOWN_GRACE_S = 5  # for clients to read their last events
_BACKLOG = 4096


def serve(core: Core, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serves until SIGINT or SIGTERM, which uvicorn raises again once it has stopped."""
    config = uvicorn.Config(
        build_app(core),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
    )
    _Server(config, core, on_ready).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, core: Core, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._core = core
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # or each full collection walks every imported module, and pauses all streams
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        with suppress(WorkerError):
            self._core.abort("")  # so that every client gets a well-formed end
        await super().shutdown(sockets)
