"""Takes each request from Ray's proxy, and relays the reply of whichever replica it is routed to.

A deployment of its own, since the proxy chooses a replica before it has read the prompt.
"""

import asyncio
from http import HTTPStatus
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sapwood.cluster.router import keys_of
from sapwood.protocol.settings import ServerSettings
from sapwood.server.http.access_log import configure_logging, log_exchange
from sapwood.server.http.errors import Problem
from sapwood.server.http.exchange import Exchange, id_of
from sapwood.server.http.intake import LARGE_BYTES, Intake
from sapwood.server.http.responses import last_events, problem_response

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "query_string", "headers")
_MAX_ATTEMPTS = 2  # it may be this request that kills replicas
_LOST = Problem(HTTPStatus.SERVICE_UNAVAILABLE, "the replica that ran this request was lost")
_DOWN = Problem(HTTPStatus.SERVICE_UNAVAILABLE, "no replica can start: Ray's log has the cause")
_FULL = Problem(
    HTTPStatus.TOO_MANY_REQUESTS, "the queue is full (max_queued_requests): try again shortly"
)


class Front:
    def __init__(self, replicas: Any, settings: ServerSettings) -> None:
        configure_logging(settings)
        self._replicas = replicas.options(stream=True)
        self._intake = Intake(settings.max_body_mb)

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope["root_path"].rstrip("/")) or "/"
        scope = {key: request.scope[key] for key in _SCOPE_KEYS} | {"path": path}
        exchange = Exchange(scope, id_of(scope))
        try:
            body = b"".join([chunk async for chunk in self._intake.chunks(request)])
        except HTTPException as error:
            return problem_response(_logged(exchange, Problem.of(error)), path)
        except ClientDisconnect:
            return Response()
        keys = keys_of(body) if len(body) <= LARGE_BYTES else await asyncio.to_thread(keys_of, body)
        return _Relay(lambda: self._replicas.answer.remote(scope, body, keys=keys), exchange)


def _logged(exchange: Exchange, problem: Problem) -> Problem:
    """Replicas log all other replies."""
    exchange.end(problem)
    log_exchange(exchange)
    return problem


class _Relay(Response):
    """Holds back the head until some of the body follows. Until then another replica can answer."""

    def __init__(self, ask: Any, exchange: Exchange) -> None:
        self._ask = ask
        self._exchange, self._path = exchange, exchange.scope["path"]
        self._has_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = _LOST
        for _ in range(_MAX_ATTEMPTS):
            try:
                return await self._relay(send)
            except RayActorError:
                if self._has_sent:  # so it is a stream: any other reply is one message
                    last = b"".join(last_events(_logged(self._exchange, _LOST), self._path))
                    return await send({"type": "http.response.body", "body": last})
            except (BackPressureError, DeploymentUnavailableError) as error:
                problem = _FULL if isinstance(error, BackPressureError) else _DOWN
                break
        return await problem_response(_logged(self._exchange, problem), self._path)(
            scope, receive, send
        )

    async def _relay(self, send: Send) -> None:
        held: list[Message] = []
        reply = self._ask()
        try:
            async for messages in reply:
                held += messages
                if self._has_sent or len(held) > 1:
                    self._has_sent = True
                    for message in held:
                        await send(message)
                    if not held[-1].get("more_body"):
                        return
                    held = []
        except BaseException:  # above all, the client has left
            reply.cancel()
            raise
