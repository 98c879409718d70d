"""For commands that hold many connections."""

import resource
from contextlib import suppress

_OPEN_MAX = 10240  # macOS reports no limit, yet may refuse more than this


def allow_many_sockets() -> None:
    """Each request in flight holds one. Past the limit, requests fail and say why."""
    soft, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _OPEN_MAX) if most == resource.RLIM_INFINITY else most
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
