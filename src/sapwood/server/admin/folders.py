"""Which of the server's folders a request may have it load."""

from contextlib import suppress
from pathlib import Path

from sapwood.protocol.errors import RequestError
from sapwood.protocol.settings import ServerSettings
from sapwood.server.http.exposure import is_management_private


def permitted_path(settings: ServerSettings, field: str, text: str) -> str:
    """A folder or file within --load-dirs. Without that flag, any path or hub id, if only an
    administrator or this machine can ask."""
    if not settings.load_dirs:
        if is_management_private(settings):
            return text
        problem = "other machines reach this server, so it needs --load-dirs or --admin-api-key"
        raise RequestError(field, problem)
    # A relative path starts in one of them. Links are followed first, and so cannot lead out.
    roots = [Path(each).expanduser().resolve() for each in settings.load_dirs]
    for root in roots:
        with suppress(OSError, ValueError, RuntimeError):
            path = (root / text).resolve()
            if any(map(path.is_relative_to, roots)) and (path.is_dir() or path.is_file()):
                return str(path)
    raise RequestError(field, "is not a folder or file within --load-dirs")
