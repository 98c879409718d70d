"""One request and its reply, as logs, metrics and traces see them."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.server.http.errors import Problem

ID_HEADER = b"x-request-id"
CLIENT_LEFT = 499  # as nginx has it
MAX_ID_CHARACTERS = 128
UNMATCHED = "unmatched"

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_INVISIBLE = re.compile(rb"[^!-~]")

_current: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


@dataclass(slots=True, eq=False)
class Exchange:
    scope: Scope
    id: str
    began_s: float = field(default_factory=time.perf_counter)
    latency_s: float | None = None  # once it is over
    status: int = CLIENT_LEFT  # of the head, or of whatever then cut the reply short
    reason: str | None = None  # of a refusal or a failure. It may quote the client.

    @property
    def method(self) -> str:
        """Clients can make up neither more of these, nor more routes."""
        method: str = self.scope.get("method", "")
        return method if method in _METHODS else "_OTHER"

    @property
    def route(self) -> str:
        """Its pattern."""
        return route.path if (route := self.scope.get("route")) else UNMATCHED

    def end(self, problem: Problem | None = None) -> None:
        self.latency_s = time.perf_counter() - self.began_s
        if problem:
            self.status, self.reason = int(problem.status), problem.message


Watcher = Callable[[Exchange], None]


def current_exchange() -> Exchange | None:
    """In a request's tasks and threads. Work that outlasts the reply has none."""
    exchange = _current.get()
    return exchange if exchange and exchange.latency_s is None else None


def note_failure(status: int, reason: str | None = None) -> None:
    if exchange := current_exchange():
        exchange.status, exchange.reason = int(status), reason


class ExchangeRecorder:
    """The outermost layer. It gives each request an id, and tells watchers how each ended."""

    def __init__(self, app: ASGIApp, watchers: Sequence[Watcher], *, echoes: bool = True) -> None:
        """Behind a proxy that sends the id back itself, nothing `echoes` it here."""
        self._app = app
        self._watchers = watchers
        self._echoes = echoes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, id_of(scope))

        def noting(message: Message) -> Awaitable[None]:  # no coroutine: every token passes here
            if message["type"] == "http.response.start":
                if exchange.reason is None:
                    exchange.status = int(message["status"])
                if self._echoes:
                    message["headers"] = [*message["headers"], (ID_HEADER, exchange.id.encode())]
            return send(message)

        _current.set(exchange)  # a request has a task, and so a context, to itself
        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:  # as in a cluster, whose front has lost its client
            note_failure(CLIENT_LEFT)
            raise
        except Exception:
            note_failure(Problem.fault().status, Problem.fault().message)
            raise
        finally:
            self._end(exchange)

    def refused(self, client: tuple[str, int] | None, problem: Problem) -> str:
        """Records a request whose head could not be read, and gives its id."""
        scope: Scope = {"client": client, "headers": []}
        self._end(exchange := Exchange(scope, id_of(scope)), problem)
        return exchange.id

    def _end(self, exchange: Exchange, problem: Problem | None = None) -> None:
        exchange.end(problem)
        for watch in self._watchers:
            watch(exchange)


def id_of(scope: Scope) -> str:
    """A client's own becomes one word of visible ASCII, which can forge no header and no line."""
    for name, value in scope["headers"]:
        if name == ID_HEADER and value:
            return _INVISIBLE.sub(b"_", value[:MAX_ID_CHARACTERS]).decode()
    return secrets.token_hex(16)
