from sapwood.engine.offline import Engine

__all__ = ["Engine"]
