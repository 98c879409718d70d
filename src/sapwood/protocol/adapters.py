"""One load of a LoRA adapter, as the engine and its worker know it."""

from msgspec import Struct


class Adapter(Struct, frozen=True, weakref=True):
    id: int  # from 1, and never reused, so that the prefix cache tells two loads apart
    path: str
    digest: str  # of its files, which a restarted worker must find unchanged
