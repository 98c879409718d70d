"""Who sent a request, judged from its head: which key it holds, and which machine or page it is."""

import hashlib
import ipaddress
import re
import socket
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.types import Scope

from sapwood.protocol.settings import ServerSettings
from sapwood.protocol.tenants import Caller, tenant_of
from sapwood.server.http.exposure import is_loopback

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-proto", "x-real-ip")
_UNREGISTRABLE = (".localhost", ".internal")


class Access:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        keys, admin_key = settings.api_key, settings.admin_api_key
        self.has_keys = bool(keys or admin_key)
        # One of several tenants must not be able to pause the others, or log their prompts.
        manages = len(keys) == 1 and not admin_key
        self._callers = {_digest(key): Caller(tenant_of(key), manages=manages) for key in keys}
        if admin_key:
            self._callers[_digest(admin_key)] = Caller(tenant_of(admin_key), True, True)

    def caller(self, scope: Scope) -> Caller | None:
        """None if it lacks a key that it needs."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for offer in bearer, headers.get("x-api-key", ""):
            if caller := self._callers.get(_digest(offer)):
                return caller
        if self._settings.api_key:
            return None
        is_near = self._settings.allow_remote_management or _is_this_machine(scope)
        return Caller(manages=is_near and not self.has_keys)

    def is_foreign_page(self, scope: Scope, *, for_management: bool) -> bool:
        """Without CORS a browser hides the reply from such a page, but still sends its request."""
        headers, origins = Headers(scope=scope), self._settings.allowed_origins
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin in origins or ("*" in origins and (self.has_keys or not for_management)):
            return False
        if origin and not (for_management or origin.startswith(("http:", "https:", "null"))):
            return False  # an extension or a desktop application, which the user installed
        if self._may_be_rebound(scope, for_management):
            return True
        if site := headers.get("sec-fetch-site"):  # sent only to https and to localhost
            return site in ("cross-site", "same-site")
        return origin is not None and origin.partition("://")[2] != host

    def _may_be_rebound(self, scope: Scope, for_management: bool) -> bool:
        """A site can point its own name at this machine, and so pass for the server's own page."""
        settings, headers = self._settings, Headers(scope=scope)
        host = headers.get("host", "").lower()
        if settings.api_key or (for_management and self.has_keys) or not _can_be_registered(host):
            return False
        if "origin" in headers:
            return True
        # Such a page's GET has no Origin. From another machine it looks like any other client's.
        is_near = is_loopback(settings.host) or _is_this_machine(scope)
        is_named = any(each.partition("://")[2] == host for each in settings.allowed_origins)
        return scope["method"] == "GET" and is_near and not is_named and _may_be_browser(headers)


def _may_be_browser(headers: Headers) -> bool:
    """A page can change Accept-Language but not remove it, and can set no Sec-Fetch header."""
    is_node = "sec-fetch-mode" in headers and "sec-fetch-site" not in headers
    return "accept-language" in headers and not is_node


def _is_this_machine(scope: Scope) -> bool:
    """Not so for what a proxy on this machine passes on."""
    client, server, headers = scope.get("client"), scope.get("server"), Headers(scope=scope)
    if not (client and server) or any(name in headers for name in _PROXY_HEADERS):
        return False
    return bool(client[0] == server[0] or is_loopback(client[0]))


@lru_cache(maxsize=16)  # parsing an address is a tenth of a small request's work
def _can_be_registered(host: str) -> bool:
    name = re.sub(r"\[|\]|:\d+$", "", host).removesuffix(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        is_ours = name.endswith(_UNREGISTRABLE) or name == socket.gethostname().lower()
        return "." in name and not is_ours
    return False


def _digest(key: str) -> bytes:
    """Digests are looked up, so that the time taken tells nothing of any key."""
    return hashlib.sha256(key.encode()).digest()
