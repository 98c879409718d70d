"""How uvicorn listens."""

from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from sapwood.protocol.settings import ServerSettings
from sapwood.server.http.connection import HttpConnection
from sapwood.server.http.exchange import ExchangeRecorder

# Longer than clients and load balancers keep an idle connection (commonly 60 s), so that they
# never send a request down one that is just being closed.
_KEEP_ALIVE_S = 75
BACKLOG = 4096


def uvicorn_config(
    settings: ServerSettings, app: ASGIApp, recorder: ExchangeRecorder
) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        http=cast(Any, partial(HttpConnection, recorder)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
