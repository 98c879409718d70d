"""What all of Ollama's requests say of their model: its name, and how long to keep it loaded."""

import math
import re
import time
from typing import Annotated

from msgspec import Meta, Struct

from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import ModelName
from sapwood.protocol.errors import RequestError
from sapwood.protocol.footprint import Purpose
from sapwood.protocol.json import Json
from sapwood.protocol.schema import doc
from sapwood.server.http.call import HttpCall

_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_TERM = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS_S)})")
_FOR_EVER_S = 1e9

_Duration = float | Annotated[str, Meta(max_length=32)]


class ResidingBody(Struct, kw_only=True):
    model: ModelName | None = None
    options: Json | None = None
    keep_alive: Annotated[_Duration | None, doc("Seconds, or like 1h30m. Below 0: for ever.")] = (
        None
    )

    def idle_s(self) -> float | None:
        if (given := self.keep_alive) is None or given == "":
            return None
        if isinstance(given, str):
            if _TERM.sub("", given.removeprefix("-")) or given == "-":
                raise RequestError("keep_alive", "must be seconds, or a duration such as 5m")
            seconds = sum(float(count) * _UNITS_S[unit] for count, unit in _TERM.findall(given))
            given = -seconds if given.startswith("-") else seconds
        return given if 0 <= given < _FOR_EVER_S else math.inf


class Stay:
    """A request's time with its model. Durations are in nanoseconds."""

    def __init__(self, call: HttpCall, body: ResidingBody, purpose: Purpose) -> None:
        self._began_ns = self.loaded_ns = time.monotonic_ns()
        self._call, self._name, self._purpose = call, body.model, purpose
        self._model = call.served(body.model, purpose)
        self.name = body.model or self._model.name  # a reply repeats it
        idle_s = body.idle_s()
        # One tenant must not be able to unload a model under the others, or to hold its memory.
        self._idle_s = idle_s if call.caller.manages and not call.server.catalog.is_fixed else None

    async def core(self) -> Core:
        core = await self._call.model(self._name, self._purpose)
        self.loaded_ns = time.monotonic_ns()
        self._keep()
        return core

    async def without_prompt(self) -> str:
        """Such a request only loads or unloads. Gives its `done_reason`."""
        if self._idle_s == 0:
            self._keep()
            return "unload"
        await self.core()
        return "load"

    def durations(self) -> dict[str, int]:
        total_ns = time.monotonic_ns() - self._began_ns
        return {"total_duration": total_ns, "load_duration": self.loaded_ns - self._began_ns}

    def _keep(self) -> None:
        if self._idle_s is not None and self._model.core:
            self._model.idle_s = self._idle_s
