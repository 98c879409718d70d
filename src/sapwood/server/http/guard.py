"""Decides, from a request's head alone, whether it may go on to its route."""

from collections.abc import Iterable
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.engine.replicas.supervisor import QueueFullError
from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.server.http.access import Access
from sapwood.server.http.call import ServerState
from sapwood.server.http.errors import Problem, is_anthropic
from sapwood.server.http.exchange import note_failure
from sapwood.server.http.responses import json_response, problem_response
from sapwood.server.http.routing import CALLER, SERVER, Traits, TypedRoute

_UNKNOWN = Traits()  # so a key is needed, unless a route says otherwise
_FOREIGN_PAGE = (
    "another site's page may not use this route. If this is your own page, or your own name for "
    "this server, give its origin to --allowed-origins, or address the server by its IP"
)
_NOT_THE_ADMIN = "this key may not manage the server: send the one that --admin-api-key names"
_ONLY_A_TENANT = "with several keys, none may manage the server: start it with --admin-api-key"
_OTHER_MACHINE = (
    "only the server's own machine may manage it: start it with --admin-api-key, "
    "or with --allow-remote-management"
)


class Guard:
    """Goes by the path that the router will see, and by the router's own patterns."""

    def __init__(self, app: ASGIApp, server: ServerState, routes: Iterable[TypedRoute]) -> None:
        self._app = app
        self._server = server
        self._access = Access(server.settings)
        self._routes = list(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVER] = self._server
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, method = scope["path"], scope["method"]
        if method == "OPTIONS":  # which no route takes
            return None
        route, caller = self._describe(scope), self._access.caller(scope)
        if caller is None and not route.keyless:
            return _unauthorized(path)
        caller = caller or Caller()
        has_key = caller.tenant != ANONYMOUS
        if caller.manages and self._access.is_foreign_page(scope, for_management=True):
            if route.management:
                return _forbidden(_FOREIGN_PAGE, path)
            caller = caller._replace(manages=False)
        if route.management and not (caller.manages or (has_key and route.self_service)):
            if self._server.settings.admin_api_key:
                return _forbidden(_NOT_THE_ADMIN, path) if has_key else _unauthorized(path)
            return _forbidden(_ONLY_A_TENANT if has_key else _OTHER_MACHINE, path)
        catalog = self._server.catalog
        is_inert = route.inert and (catalog.is_fixed or not route.loads)
        is_exempt = has_key or is_inert  # no other site's page has a key
        if not is_exempt and self._access.is_foreign_page(scope, for_management=False):
            return _forbidden(_FOREIGN_PAGE, path)
        # One that generates is spared reading its body, unless that must say which model it is for.
        if route.events and method != "GET" and catalog.is_fixed:
            try:
                catalog.cores[0].supervisor.check_room(caller.tenant)
            except QueueFullError as error:
                return problem_response(Problem.of(error), path)
        scope[CALLER] = caller
        return None

    def _describe(self, scope: Scope) -> Traits:
        path, method = scope["path"], scope["method"]
        for route in self._routes:
            if route.path_regex.match(path) and method in route.methods:
                scope["route"] = route  # so that a refusal is counted under it too
                return route.traits
        return _UNKNOWN


def _unauthorized(path: str) -> Response:
    problem = Problem(HTTPStatus.UNAUTHORIZED, "Unauthorized")
    note_failure(problem.status, "it has no key that this route takes")
    body = problem.body(path) if is_anthropic(path) else {"error": problem.message}
    return json_response(body, problem.status, {"WWW-Authenticate": "Bearer"})


def _forbidden(message: str, path: str) -> Response:
    return problem_response(Problem(HTTPStatus.FORBIDDEN, message), path)
