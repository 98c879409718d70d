"""Gathers the routes into an ASGI application."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from sapwood.protocol.settings import ServerSettings
from sapwood.server.admin import adapters, control, health, profiling, request_log, weights
from sapwood.server.admin.collector import exporter_to
from sapwood.server.anthropic import messages
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.endpoints import ENDPOINTS
from sapwood.server.http import manual
from sapwood.server.http.access_log import log_exchange
from sapwood.server.http.call import ServerState
from sapwood.server.http.cors import with_cors
from sapwood.server.http.errors import Problem
from sapwood.server.http.exchange import ExchangeRecorder, Watcher
from sapwood.server.http.guard import Guard
from sapwood.server.http.intake import NUM_THREADS
from sapwood.server.http.responses import problem_response
from sapwood.server.http.routing import TypedRoute
from sapwood.server.native import generate, info, sessions
from sapwood.server.ollama import answering, describing, embedding
from sapwood.server.openai import chat, completions, models, parsing, pooling, reranking, tokens
from sapwood.server.page import routes as page
from sapwood.server.stored.service import Stored

# Any copy of a server can answer these, since no request depends on an earlier one.
_STATELESS = (
    *(generate, completions, chat, models, tokens, parsing, messages),
    *(pooling, reranking, health, info, answering, embedding, describing),
)
_STATEFUL = (sessions, adapters, weights, control, profiling, request_log)


class Application:
    def __init__(
        self, settings: ServerSettings, catalog: Catalog, *, is_stateless: bool = False
    ) -> None:
        """One of a cluster's servers `is_stateless`: the next request may go to another."""
        server = ServerState(settings, catalog)
        self._residency = catalog.residency
        self._stored = None if is_stateless else Stored(settings, catalog, ENDPOINTS)
        catalog.observe(lambda _, core: request_log.RequestLog(server, core))
        routes: list[TypedRoute] = [each for module in _STATELESS for each in module.routes]
        if self._stored:
            routes += [each for module in _STATEFUL for each in module.routes]
            routes += [*page.routes(catalog), *self._stored.routes()]
        routes += manual.routes(routes)

        watchers: list[Watcher] = [log_exchange]
        if settings.enable_metrics:
            from sapwood.server.admin.metrics import Exporter  # its library is slow to load

            metrics = Exporter(catalog)
            routes += metrics.routes()
            watchers.append(metrics.record)
        self._tracing = None
        if settings.has_traces:
            spans = exporter_to(settings.otlp_traces_endpoint)
            from sapwood.server.admin.tracing import Tracing  # its libraries are an extra

            self._tracing = Tracing(spans, catalog)
            watchers.append(self._tracing.record)
        # Redirects are off because Starlette builds them from the Host header.
        self._router = Router(routes, redirect_slashes=False)
        guarded = with_cors(Guard(self._route, server, routes), settings)
        # In a cluster, Ray's proxy sends the id back.
        self.asgi = ExchangeRecorder(guarded, watchers, echoes=not is_stateless)

    async def start(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(NUM_THREADS, "sapwood"))
        self._residency.start()
        if self._stored:
            await self._stored.start()

    async def stop(self) -> None:
        """Ends the work that no client waits for, and turns away those who wait for a load."""
        if self._stored:
            await self._stored.stop()
        await self._residency.stop()

    async def close(self) -> None:
        """Call once no request runs."""
        if self._stored:
            await self._stored.close()
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:  # the router's own: each route answers for itself
            message = f"{scope['method']} {scope['path']:.100}: this server has no such route"
            response = problem_response(
                Problem(HTTPStatus(error.status_code), message), scope["path"]
            )
            response.headers.update(error.headers or {})
            await response(scope, receive, send)
