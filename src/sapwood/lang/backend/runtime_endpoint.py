"""SGLang's import path for the two backends that talk to a server."""

from sapwood.lang.backend.endpoint import RuntimeEndpoint
from sapwood.lang.backend.runtime import Runtime

__all__ = ["Runtime", "RuntimeEndpoint"]
