"""Decides, from a request's head alone, whether it may go on to its route."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.engine.core import Core
from sapwood.engine.supervisor import QueueFullError
from sapwood.protocol.settings import Settings
from sapwood.protocol.tenants import Caller, tenant_of
from sapwood.server.description import Description, description_of
from sapwood.server.errors import Problem, is_anthropic
from sapwood.server.exposure import is_loopback
from sapwood.server.responses import json_response, problem_response

_CALLER = "sapwood.caller"
_UNKNOWN = Description("")  # so a key is needed, unless a route says otherwise


class Guard:
    """Goes by the path that the router will see, and by the router's own patterns."""

    def __init__(self, app: ASGIApp, core: Core, routes: Iterable[APIRoute]) -> None:
        settings = core.settings
        self._app = app
        self._supervisor = core.supervisor
        self._settings = settings
        self._routes = [(route, description_of(route.endpoint) or _UNKNOWN) for route in routes]
        self._admin_digests = _admin_digests(settings)
        self._callers = {_digest(key): Caller(tenant_of(key)) for key in settings.api_key}
        if key := settings.admin_api_key:
            self._callers[_digest(key)] = Caller(tenant_of(key), sees_all=True)
        self._client_digests = []
        if settings.api_key:
            self._client_digests = [*map(_digest, settings.api_key), *self._admin_digests]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_CALLER] = self._caller(Headers(scope=scope))
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _caller(self, headers: Headers) -> Caller:
        known = (each for digest, each in self._callers.items() if _has_key(headers, [digest]))
        return next(known, Caller())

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
        if description.management and _is_foreign_page(self._settings, scope):
            message = (
                "another site's page may not manage this server (see --allowed-origins); if this "
                "is no such page, address the server as localhost or by its IP, or give it a key"
            )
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


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[_CALLER]
    return caller


def is_administrator(settings: Settings, scope: Scope) -> bool:
    """As management routes judge it. Without keys that is everybody but another site's page."""
    digests = _admin_digests(settings)
    is_admitted = not digests or _has_key(Headers(scope=scope), digests)
    return is_admitted and not _is_foreign_page(settings, scope)


def _is_foreign_page(settings: Settings, scope: Scope) -> bool:
    """Without CORS a browser hides the reply from such a page, but still sends its request."""
    headers, origins = Headers(scope=scope), settings.allowed_origins
    origin, host = headers.get("origin"), headers.get("host", "")
    is_keyless = not _admin_digests(settings)
    if origin in origins or ("*" in origins and not is_keyless):
        return False
    # Such a page's GET has no Origin. Beyond loopback it looks just like any other client's.
    may_be_page = origin is not None or (scope["method"] == "GET" and is_loopback(settings.host))
    if is_keyless and may_be_page and _can_be_rebound(host):
        return True
    if site := headers.get("sec-fetch-site"):  # sent only to https and to localhost
        return site in ("cross-site", "same-site")
    return origin is not None and origin.partition("://")[2] != host


def _can_be_rebound(host: str) -> bool:
    """A site can point its own name at this machine, and so pass for the server's own page."""
    name = re.sub(r"\[|\]|:\d+$", "", host).lower().removesuffix(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name != "localhost"
    return False


def _admin_digests(settings: Settings) -> list[bytes]:
    key = settings.admin_api_key or next(iter(settings.api_key), None)
    return [_digest(key)] if key else []


def _has_key(headers: Headers, digests: list[bytes]) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(hmac.compare_digest(_digest(offer), each) for offer in offers for each in digests)


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not even tell a key's length."""
    return hashlib.sha256(key.encode()).digest()
