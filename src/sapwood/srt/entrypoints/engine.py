from sapwood.engine.api.offline import Engine

__all__ = ["Engine"]
