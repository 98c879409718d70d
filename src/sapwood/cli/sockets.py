"""For commands that hold many connections."""

import resource
from contextlib import suppress


def allow_many_sockets() -> None:
    """Each request in flight holds one. Past the limit, requests fail and say why."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
