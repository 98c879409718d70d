"""Gathers the routes into an ASGI application."""

import asyncio

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from sapwood.engine.core import Core
from sapwood.server.admin import adapters, control, health, profiling, weights
from sapwood.server.admin.request_log import RequestLog
from sapwood.server.anthropic import messages
from sapwood.server.http import manual
from sapwood.server.http.errors import ANSWERED_ERRORS, Problem
from sapwood.server.http.guard import Guard
from sapwood.server.http.intake import Intake
from sapwood.server.http.responses import problem_response, with_direct_send
from sapwood.server.native import generate as native
from sapwood.server.native import info, sessions
from sapwood.server.openai import chat, completions, models, parsing, pooling, score, tokens
from sapwood.server.page import routes as page
from sapwood.server.stored.service import Stored

_CLIENT_CLOSED_REQUEST = 499
# Any copy of a server can answer these, since no request depends on an earlier one.
_STATELESS = (
    native,
    completions,
    chat,
    models,
    tokens,
    score,
    parsing,
    messages,
    pooling,
    health,
    info,
)
_STATEFUL = (sessions, adapters, weights, control, profiling, page)


class Application:
    def __init__(self, core: Core, *, is_stateless: bool = False) -> None:
        """One of a cluster's servers `is_stateless`: the next request may go to another."""
        settings = core.settings
        self._intake = Intake(settings.max_body_mb)
        self._stored = None if is_stateless else Stored(core)
        self._routes: list[APIRoute] = []
        # The routes parse their own bodies, so FastAPI's own schema would say nothing. Redirects
        # are off because Starlette builds them from the Host header.
        self._app = FastAPI(openapi_url=None, redirect_slashes=False)
        self._app.state.intake = self._intake
        for kind in ANSWERED_ERRORS:
            self._app.add_exception_handler(kind, _answer_error)
        self._app.add_exception_handler(ClientDisconnect, _answer_nobody)
        self._app.add_exception_handler(Exception, _answer_fault)

        request_log = RequestLog(core)
        core.supervisor.observers.append(request_log)
        routers = [module.routes(core) for module in _STATELESS]
        if self._stored:
            routers += [module.routes(core) for module in _STATEFUL]
            routers += [*self._stored.routers(), request_log.routes()]
        for router in routers:
            self._include(router)
        self._include(self._alias("/invocations", "/v1/chat/completions"))  # SageMaker's name
        self._include(manual.routes(settings, self._routes))

        app: ASGIApp = self._app
        if settings.enable_metrics:
            from sapwood.server.admin.metrics import Metrics  # its library takes time and memory

            metrics = Metrics(core)
            self._include(metrics.routes())
            core.supervisor.observers.append(metrics)
            app = metrics.timing(app)
        app = Guard(app, core, self._routes)
        if origins := settings.allowed_origins:  # never with credentials: keys travel in headers
            anything = ["*"]
            app = CORSMiddleware(app, origins, anything, anything, expose_headers=["Retry-After"])
        self.asgi = with_direct_send(app)

    async def start(self) -> None:
        asyncio.get_running_loop().set_default_executor(self._intake)
        if self._stored:
            await self._stored.start()

    async def stop(self) -> None:
        """Ends the work that no client waits for."""
        if self._stored:
            await self._stored.stop()

    async def close(self) -> None:
        """Call once no request runs."""
        if self._stored:
            await self._stored.close()

    def _include(self, router: APIRouter) -> None:
        self._app.include_router(router)
        for route in router.routes:
            assert isinstance(route, APIRoute), "the guard and the manual must see every route"
            self._routes.append(route)

    def _alias(self, path: str, original_path: str) -> APIRouter:
        router = APIRouter()
        for route in self._routes:
            if route.path == original_path:
                router.add_api_route(path, route.endpoint, methods=list(route.methods or ()))
        return router


async def _answer_error(request: Request, error: Exception) -> Response:
    problem = Problem.of(error)
    if problem.message == problem.status.phrase:  # all that the router says of a wrong route
        route = f"{request.method} {request.scope['path']:.100}"
        problem = Problem(problem.status, f"{route}: this server has no such route")
    response = problem_response(problem, request.scope["path"])
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


async def _answer_fault(request: Request, error: Exception) -> Response:
    """Starlette raises the error again afterwards, so that the log has it."""
    return problem_response(Problem.fault(), request.scope["path"])


async def _answer_nobody(request: Request, error: Exception) -> Response:
    return Response(status_code=_CLIENT_CLOSED_REQUEST)
