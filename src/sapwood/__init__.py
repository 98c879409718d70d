"""Sapwood: a serving engine for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sapwood.engine.offline import Engine
    from sapwood.protocol.settings import Settings as ServerArgs

__version__ = "0.1.0"
__all__ = ["Engine", "ServerArgs", "__version__"]

# Imported on first use, so that `import sapwood` costs nothing.
_HOMES = {
    "Engine": ("sapwood.engine.offline", "Engine"),
    "ServerArgs": ("sapwood.protocol.settings", "Settings"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(import_module(module), attribute)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
