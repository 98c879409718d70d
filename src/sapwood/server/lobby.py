"""Who answers until the model has loaded."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from http import HTTPStatus

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.protocol.settings import ServerSettings
from sapwood.server.http.access_log import log_exchange
from sapwood.server.http.cors import with_cors
from sapwood.server.http.errors import Problem
from sapwood.server.http.exchange import Exchange, ExchangeRecorder
from sapwood.server.http.responses import problem_response
from sapwood.server.listening import BACKLOG, uvicorn_config

_POLLED = ("/health", "/ping", "/ready", "/health_generate", "/metrics", "/", "/page/state")
_LAST_WORDS_S = 2
_STARTING = Problem(HTTPStatus.SERVICE_UNAVAILABLE, "the server is starting: try again shortly")
_STOPPED = Problem(HTTPStatus.SERVICE_UNAVAILABLE, "the server stopped before it was ready")


class Lobby:
    """Probes get a 503 at once, and other requests wait for the application.

    Their connections belong to one event loop, which a thread runs until the server takes it over.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        recorder = ExchangeRecorder(with_cors(self._refuse, settings), [_log_unless_polled])
        self._app: ASGIApp = recorder
        self._server = uvicorn.Server(uvicorn_config(settings, self._answer, recorder))
        self.server_state = self._server.server_state  # its connections, and their tasks
        self._is_over = asyncio.Event()

    @contextmanager
    def attended(self, listener: socket.socket) -> Iterator[None]:
        """For a block that keeps this thread busy. Later clients wait in the listener's backlog."""
        is_done: Future[None] = Future()
        attending = self._attend(listener.dup(), is_done)
        thread = threading.Thread(target=self.runner.run, args=[attending], daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set_result(None)
            thread.join()

    def admit_to(self, app: ASGIApp) -> None:
        self._app = app
        self._is_over.set()

    def close(self) -> None:
        with self.runner:
            if not self._is_over.is_set():
                self.runner.run(self._dismiss())

    async def _attend(self, listener: socket.socket, is_done: Future[None]) -> None:
        server = self._server
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])
        await asyncio.wrap_future(is_done)
        server.servers[0].close()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _POLLED and len(self.server_state.tasks) <= BACKLOG:
            await self._is_over.wait()
        await self._app(scope, receive, send)

    async def _dismiss(self) -> None:
        self._is_over.set()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_WORDS_S)
        for connection in list(self.server_state.connections):
            connection.transport.close()

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A connection that closes on unread input is reset, and its client loses the reply.
        while (await receive()).get("more_body"):
            pass
        problem = _STOPPED if self._is_over.is_set() else _STARTING
        response = problem_response(problem, scope["path"])
        if scope["path"] == "/":
            response.headers["Refresh"] = "1"  # a browser gets to the live page by itself
        await response(scope, receive, send)


def _log_unless_polled(exchange: Exchange) -> None:
    """Those come many times a second, and would bury what the start has to say."""
    if exchange.scope.get("path") not in _POLLED:
        log_exchange(exchange)
