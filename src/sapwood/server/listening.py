"""How uvicorn listens, and who answers until the model has loaded."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import uvicorn
from starlette.types import Receive, Scope, Send

from sapwood.protocol.settings import ServerSettings
from sapwood.server.http.access_log import log_exchange
from sapwood.server.http.connection import HttpConnection
from sapwood.server.http.cors import with_cors
from sapwood.server.http.errors import Problem
from sapwood.server.http.exchange import Exchange, ExchangeRecorder
from sapwood.server.http.responses import problem_response

# Longer than clients and load balancers keep an idle connection (commonly 60 s), so that they
# never send a request down one that is just being closed.
_KEEP_ALIVE_S = 75
_BACKLOG = 4096
_LINGER_S = 2  # for those who connected just before the model was ready
_STARTING = Problem(HTTPStatus.SERVICE_UNAVAILABLE, "the server is starting: try again shortly")


def uvicorn_config(settings: ServerSettings, app: ExchangeRecorder) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        http=cast(Any, partial(HttpConnection, app)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )


@contextmanager
def turning_away(settings: ServerSettings, listener: socket.socket) -> Iterator[None]:
    """Meanwhile a thread gives every request a 503. Later ones wait in the listener's backlog."""
    app = ExchangeRecorder(with_cors(_turn_away, settings), [_log_unless_probe])
    server = uvicorn.Server(uvicorn_config(settings, app))
    is_over: Future[None] = Future()
    has_let_go = threading.Event()

    async def answer(own: socket.socket) -> None:
        try:
            server.config.load()
            server.lifespan = server.config.lifespan_class(server.config)
            await server.startup([own])
            await asyncio.wrap_future(is_over)
            server.servers[0].close()
        finally:
            has_let_go.set()
        await asyncio.sleep(_LINGER_S)
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    threading.Thread(target=asyncio.run, args=[answer(listener.dup())], daemon=True).start()
    try:
        yield
    finally:
        is_over.set_result(None)
        has_let_go.wait()


async def _turn_away(scope: Scope, receive: Receive, send: Send) -> None:
    # A connection that closes on unread input is reset, and its client loses the reply.
    while (await receive()).get("more_body"):
        pass
    response = problem_response(_STARTING, scope["path"])
    response.headers["Connection"] = "close"  # so that the next try can reach the real server
    if scope["path"] == "/":
        response.headers["Refresh"] = "1"  # a browser gets to the live page by itself
    await response(scope, receive, send)


def _log_unless_probe(exchange: Exchange) -> None:
    """Those come many times a second, and would bury what the start has to say."""
    if exchange.method not in ("GET", "HEAD"):
        log_exchange(exchange)
