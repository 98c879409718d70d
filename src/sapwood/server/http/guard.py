"""Decides, from a request's head alone, whether it may go on to its route."""

from collections.abc import Iterable
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.engine.core import Core
from sapwood.engine.replicas.supervisor import QueueFullError
from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.server.http.access import Access
from sapwood.server.http.description import Description, description_of
from sapwood.server.http.errors import Problem, is_anthropic
from sapwood.server.http.responses import json_response, problem_response

_CALLER = "sapwood.caller"
_UNKNOWN = Description("")  # so a key is needed, unless a route says otherwise
_FOREIGN_PAGE = (
    "another site's page may not use this route. If this is your own page, or your own name for "
    "this server, give its origin to --allowed-origins, or address the server by its IP"
)
_ONLY_A_TENANT = "with several keys, none may manage the server: start it with --admin-api-key"
_OTHER_MACHINE = (
    "only the server's own machine may manage it: start it with --admin-api-key, "
    "or with --allow-remote-management"
)


class Guard:
    """Goes by the path that the router will see, and by the router's own patterns."""

    def __init__(self, app: ASGIApp, core: Core, routes: Iterable[APIRoute]) -> None:
        self._app = app
        self._supervisor = core.supervisor
        self._settings = core.settings
        self._access = Access(core.settings)
        self._routes = [(route, description_of(route.endpoint) or _UNKNOWN) for route in routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, method = scope["path"], scope["method"]
        if method == "OPTIONS":  # which no route takes
            return None
        route, caller = self._describe(path, method), self._access.caller(scope)
        if caller is None and not route.keyless:
            return _unauthorized(path)
        caller = caller or Caller()
        has_key = caller.tenant != ANONYMOUS
        if caller.manages and self._access.is_foreign_page(scope, for_management=True):
            if route.management:
                return _forbidden(_FOREIGN_PAGE, path)
            caller = caller._replace(manages=False)
        if route.management and not (caller.manages or (has_key and route.self_service)):
            if self._settings.admin_api_key:
                return _unauthorized(path)
            return _forbidden(_ONLY_A_TENANT if has_key else _OTHER_MACHINE, path)
        is_exempt = has_key or route.inert  # no other site's page has a key
        if not is_exempt and self._access.is_foreign_page(scope, for_management=False):
            return _forbidden(_FOREIGN_PAGE, path)
        if route.events and method != "GET":  # it generates: spare it reading the body
            try:
                self._supervisor.check_room()
            except QueueFullError as error:
                return problem_response(Problem.of(error), path)
        scope[_CALLER] = caller
        return None

    def _describe(self, path: str, method: str) -> Description:
        for route, description in self._routes:
            if route.path_regex.match(path) and method in (route.methods or ()):
                return description
        return _UNKNOWN


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[_CALLER]
    return caller


def _unauthorized(path: str) -> Response:
    problem = Problem(HTTPStatus.UNAUTHORIZED, "Unauthorized")
    body = problem.body(path) if is_anthropic(path) else {"error": problem.message}
    return json_response(body, problem.status, {"WWW-Authenticate": "Bearer"})


def _forbidden(message: str, path: str) -> Response:
    return problem_response(Problem(HTTPStatus.FORBIDDEN, message), path)
