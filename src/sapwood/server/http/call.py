"""What a route is given beside its body: who called, and the server that they called."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct
from starlette.requests import Request

from sapwood.engine.core import Core
from sapwood.protocol.settings import ServerSettings
from sapwood.protocol.tenants import Caller
from sapwood.server.http.body import parse, typed
from sapwood.server.http.intake import Intake

T = TypeVar("T")
S = TypeVar("S", bound=Struct)

# Such a body is decoded in less time than a thread takes to answer.
_QUICK_BYTES, _QUICK_FIELDS = 4 << 10, 64


class ServerState:
    def __init__(self, settings: ServerSettings, core: Core) -> None:
        self.settings = settings  # a management route may put others in their place
        self.intake = Intake(settings.max_body_mb)
        self._core = core

    def model(self, name: str | None = None) -> Core:
        """The one that a request's `model` asks for. Its adapters judge the name."""
        return self._core


class HttpCall:
    def __init__(self, request: Request, server: ServerState, caller: Caller) -> None:
        self.request, self.server, self.caller = request, server, caller
        self.tenant = caller.tenant
        self.model = server.model
        self.run = server.intake.run
        self._is_quick = True

    async def body(self, kind: type[S], *, may_be_empty: bool) -> S:
        raw = bytearray()
        async for chunk in self.server.intake.chunks(self.request):
            raw += chunk
        self._is_quick = len(raw) <= _QUICK_BYTES and raw.count(b":") <= _QUICK_FIELDS
        return await self.read(lambda: typed({} if may_be_empty and not raw else parse(raw), kind))

    async def read(self, work: Callable[..., T], *arguments: Any) -> T:
        """`run`, for work that takes only as long as the body is large."""
        return work(*arguments) if self._is_quick else await self.run(work, *arguments)
