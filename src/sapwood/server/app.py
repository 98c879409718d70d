"""Gathers the routes into an ASGI application."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from sapwood.engine.core import Core
from sapwood.server import control, health, native
from sapwood.server.errors import ANSWERED_ERRORS, Problem
from sapwood.server.openai import chat, completions, models
from sapwood.server.responses import json_response, with_direct_send

_CLIENT_CLOSED_REQUEST = 499


def build_app(core: Core) -> ASGIApp:
    # The routes parse their own bodies, so a generated schema would say nothing. Redirects are
    # off because Starlette builds them from the Host header.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.max_body_mb = core.settings.max_body_mb
    for module in (native, completions, chat, health, control, models):
        app.include_router(module.routes(core))
    for kind in ANSWERED_ERRORS:
        app.add_exception_handler(kind, _answer_error)
    app.add_exception_handler(ClientDisconnect, _answer_nobody)
    return with_direct_send(app)


async def _answer_error(request: Request, error: Exception) -> Response:
    problem = Problem.of(error)
    if problem.message == problem.status.phrase:  # all that the router says of a wrong route
        route = f"{request.method} {request.scope['path']:.100}"
        problem = Problem(problem.status, f"{route}: this version of Sapwood has no such route")
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(problem.body(request.scope["path"]), problem.status, headers)


async def _answer_nobody(request: Request, error: Exception) -> Response:
    return Response(status_code=_CLIENT_CLOSED_REQUEST)
