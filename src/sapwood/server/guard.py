"""Decides, from a request's head alone, whether it may go on to its route."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from http import HTTPStatus

from fastapi import Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.engine.core import Core
from sapwood.engine.supervisor import QueueFullError
from sapwood.protocol.settings import Settings
from sapwood.server.description import Description, description_of
from sapwood.server.errors import Problem, is_anthropic
from sapwood.server.folders import is_loopback
from sapwood.server.responses import json_response, problem_response

_UNKNOWN = Description("")  # so a key is needed, unless a route says otherwise


class Guard:
    """Goes by the path that the router will see, and by the router's own patterns."""

    def __init__(self, app: ASGIApp, core: Core, routes: Iterable[APIRoute]) -> None:
        settings = core.settings
        self._app = app
        self._supervisor = core.supervisor
        self._origins = settings.allowed_origins
        self._routes = [(route, description_of(route.endpoint) or _UNKNOWN) for route in routes]
        self._admin_digests = _admin_digests(settings)
        self._is_local_only = is_loopback(settings.host) and not self._admin_digests
        self._client_digests = []
        if settings.api_key:
            self._client_digests = [_digest(settings.api_key), *self._admin_digests]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, method, headers = scope["path"], scope["method"], Headers(scope=scope)
        description = self._describe(path, method)
        if description.keyless or method == "OPTIONS":  # which no route takes
            return None
        digests = self._admin_digests if description.management else self._client_digests
        if digests and not _has_key(headers, digests):
            problem = Problem(HTTPStatus.UNAUTHORIZED, "Unauthorized")
            body = problem.body(path) if is_anthropic(path) else {"error": problem.message}
            return json_response(body, problem.status, {"WWW-Authenticate": "Bearer"})
        if description.management and self._is_foreign_page(headers):
            message = "another site's page may not manage this server (see --allowed-origins)"
            return problem_response(Problem(HTTPStatus.FORBIDDEN, message), path)
        if description.events and method != "GET":  # it generates: spare it reading the body
            try:
                self._supervisor.check_room()
            except QueueFullError as error:
                return problem_response(Problem.of(error), path)
        return None

    def _describe(self, path: str, method: str) -> Description:
        for route, description in self._routes:
            if route.path_regex.match(path) and method in (route.methods or ()):
                return description
        return _UNKNOWN

    def _is_foreign_page(self, headers: Headers) -> bool:
        """Without CORS a browser hides the reply from such a page, but still sends its request."""
        origin, host = headers.get("origin"), headers.get("host", "")
        if "*" in self._origins or origin in self._origins:
            return False
        if site := headers.get("sec-fetch-site"):  # sent only to https and to localhost
            return site in ("cross-site", "same-site")
        if origin is None:
            return False
        # A site can point its own name at this machine, and so pass for the server's own page.
        is_rebound = self._is_local_only and not is_loopback(re.sub(r"\[|\]|:\d+$", "", host))
        return is_rebound or origin.partition("://")[2] != host


def is_administrator(settings: Settings, headers: Headers) -> bool:
    """As management routes judge it. On a server without keys, everybody is one."""
    digests = _admin_digests(settings)
    return not digests or _has_key(headers, digests)


def _admin_digests(settings: Settings) -> list[bytes]:
    key = settings.admin_api_key or settings.api_key
    return [_digest(key)] if key else []


def _has_key(headers: Headers, digests: list[bytes]) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(hmac.compare_digest(_digest(offer), each) for offer in offers for each in digests)


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not even tell a key's length."""
    return hashlib.sha256(key.encode()).digest()
