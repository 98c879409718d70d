"""What a route is given beside its body: who called, and the server that they called."""

from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from msgspec import Struct
from starlette.requests import Request

from sapwood.engine.core import Core
from sapwood.protocol.settings import ServerSettings
from sapwood.protocol.tenants import Caller
from sapwood.server.http.body import parse, typed
from sapwood.server.http.intake import Intake, Slow

T = TypeVar("T")
S = TypeVar("S", bound=Struct)

# Such a body is decoded within a millisecond, for which a thread would hold the GIL too.
_QUICK_BYTES, _QUICK_PARTS = 64 << 10, 96


class ServerState:
    def __init__(self, settings: ServerSettings, core: Core) -> None:
        self.settings = settings  # a management route may put others in their place
        self.intake = Intake(settings.max_body_mb, len(settings.api_key))
        self._core = core

    def model(self, name: str | None = None) -> Core:
        """The one that a request's `model` asks for. Its adapters judge the name."""
        return self._core


class HttpCall:
    def __init__(self, request: Request, server: ServerState, caller: Caller) -> None:
        self.request, self.server, self.caller = request, server, caller
        self.tenant = caller.tenant
        self.model = server.model
        self._is_quick = True

    async def body(self, kind: type[S], *, may_be_empty: bool) -> S:
        raw = bytearray()
        async for chunk in self.chunks():
            raw += chunk
        self._is_quick = len(raw) <= _QUICK_BYTES and sum(map(raw.count, b":[{")) <= _QUICK_PARTS
        return await self.read(lambda: typed({} if may_be_empty and not raw else parse(raw), kind))

    def chunks(self) -> AsyncGenerator[bytes, None]:
        return self.server.intake.chunks(self.request, self.tenant)

    async def run(self, work: Callable[..., T], *arguments: Any, slow: Slow | None = None) -> T:
        return await self.server.intake.run(work, *arguments, slow=slow, tenant=self.tenant)

    async def read(self, work: Callable[..., T], *arguments: Any) -> T:
        """`run`, for work that takes only as long as the body is large."""
        return work(*arguments) if self._is_quick else await self.run(work, *arguments)
