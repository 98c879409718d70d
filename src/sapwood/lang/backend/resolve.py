"""Turns whatever a user passes as a backend into one."""

from sapwood.global_config import global_config
from sapwood.lang.backend.base_backend import BaseBackend


def resolve_backend(given: object) -> BaseBackend:
    """None means the default backend."""
    given = global_config.default_backend if given is None else given
    if given is None:
        raise ValueError("backend: pass one, or call set_default_backend first")
    if isinstance(given, BaseBackend):
        return given

    # A client of a server or of a hosted API needs neither of these.
    from sapwood.lang.backend.engine import Engine, EngineBackend
    from sapwood.lang.backend.runtime import Runtime

    if isinstance(given, Runtime):
        return given.endpoint
    if isinstance(given, Engine):
        return EngineBackend(given)
    raise TypeError(f"backend: a {type(given).__name__} is not one; for a URL use RuntimeEndpoint")
