"""What a route is given beside its body: who called, and the server that they called."""

import zlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from msgspec import Struct
from starlette.requests import Request

from sapwood.engine.core import Core
from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.generation import Generation
from sapwood.protocol.footprint import Purpose
from sapwood.protocol.settings import ServerSettings
from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.catalog.model import Hold, HostedModel
from sapwood.server.http.body import parse, typed
from sapwood.server.http.intake import Intake, Slow
from sapwood.server.http.responses import while_connected

T = TypeVar("T")
S = TypeVar("S", bound=Struct)

# Such a body is decoded within a millisecond, for which a thread would hold the GIL too.
_QUICK_BYTES, _QUICK_PARTS = 64 << 10, 96
_NUM_CLIENT_LINES = 256  # a step looks at each, so clients beyond that share them


class ServerState:
    def __init__(self, settings: ServerSettings, catalog: Catalog) -> None:
        self.settings = settings  # a management route may put others in their place
        self.intake = Intake(settings.max_body_mb, len(settings.api_key))
        self.catalog = catalog


class HttpCall:
    def __init__(self, request: Request, server: ServerState, caller: Caller) -> None:
        self.request, self.server, self.caller = request, server, caller
        self.tenant = caller.tenant
        self._holds: list[Hold] = []
        self._is_quick = True

    def served(self, name: str | None = None, purpose: Purpose = "generate") -> HostedModel:
        """The one that the body's `model` asks for, or else the URL's, or else the route's work."""
        return self.server.catalog.find(name or self._name_in_url, purpose)

    async def model(self, name: str | None = None, purpose: Purpose = "generate") -> Core:
        """That one, once it is loaded. It stays until the route returns and its jobs have ended.

        Call it after the body has been read, and once: two models might each wait for the other.
        """
        self._holds.append(hold := self.server.catalog.hold(self.served(name, purpose)))
        if hold.core.done():
            return hold.core.result()

        async def loaded() -> Core:
            return await hold.core

        return await while_connected(self.request.receive, loaded())

    async def companion(self, kind: Callable[[Core], T]) -> T:
        await self.model()
        return self.served().companion(kind)

    def chosen(self) -> list[HostedModel]:
        """All, or the one that the URL names. Who lacks a key learns nothing of their names."""
        is_stranger = self.server.settings.api_key and self.tenant == ANONYMOUS
        is_named = self._name_in_url and not is_stranger
        return [self.served()] if is_named else self.server.catalog.models

    def loaded(self) -> list[Core]:
        """Of those, the ones that are loaded."""
        holds = [each.hold(is_use=False) for each in self.chosen() if each.core]
        self._holds += holds
        return [hold.core.result() for hold in holds]

    def submit(self, core: Core, job: Job) -> Generation:
        """Clients without a key are told apart by their address and their program."""
        if self.tenant == ANONYMOUS:
            address, agent = self.request.client, self.request.headers.get("user-agent")
            line = zlib.crc32(f"{address and address.host} {agent}".encode()) % _NUM_CLIENT_LINES
            job.queue_as(f"client {line} without a key")
        return core.submit(job)

    def close(self) -> None:
        for hold in self._holds:
            hold.close()

    @property
    def _name_in_url(self) -> str | None:
        return self.request.query_params.get("model")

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
