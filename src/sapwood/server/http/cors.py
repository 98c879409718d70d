"""Lets the pages of --allowed-origins read replies."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from sapwood.protocol.settings import ServerSettings


def with_cors(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Never with credentials: keys travel in headers."""
    if not settings.allowed_origins:
        return app
    anything, exposed = ["*"], ["Retry-After", "X-Request-Id"]
    return CORSMiddleware(app, settings.allowed_origins, anything, anything, expose_headers=exposed)
