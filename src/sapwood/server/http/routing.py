"""A route is a function. Its signature declares what it takes and gives, and its docstring why.

routes = Routes()

@routes.add("POST", "/plant/{grove}", example={"kind": "oak"})
async def plant(call: HttpCall, grove: str, body: Planting, query: Terms) -> Tree:
    '''Plants a tree.'''
"""

import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import convert
from sapwood.server.http.call import HttpCall
from sapwood.server.http.errors import ANSWERED_ERRORS, Problem
from sapwood.server.http.exchange import CLIENT_LEFT
from sapwood.server.http.responses import JSON, SSE, json_response, problem_response

logger = logging.getLogger(__name__)

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)

CALLER, SERVER = "sapwood.caller", "app"  # keys of the scope


@dataclass(frozen=True)
class Traits:
    """What a signature cannot say."""

    management: bool = False  # needs --admin-api-key, where there is one
    self_service: bool = False  # but any key may call it, and then reaches only its own tenant
    keyless: bool = False  # for probes and scrapers
    inert: bool = False  # it does no work and holds nobody's data, so any web page may call it
    loads: bool = False  # but for loading its model, if that is not loaded
    check: Callable[[HttpCall], None] | None = None  # may refuse before the body is read
    refusal: Callable[[HttpCall, RequestError], Json] | None = None  # more fields for a 400
    may_be_empty: bool = False  # the body
    example: Json | None = None  # a body that works
    upload: tuple[str, Any] | None = None  # the media type and shape of a body that is not JSON
    reply: Any = None  # its type, if the function makes a `Response` itself
    reply_type: str = JSON
    events: Any = None  # the type of each event, if it can stream
    events_type: str = SSE


class TypedRoute(Route):
    def __init__(self, path: str, methods: list[str], handler: Handler, traits: Traits) -> None:
        super().__init__(path, handler, methods=methods)
        self.methods: set[str] = set(methods)  # without the HEAD that Starlette adds
        self.app = self._serve  # nothing wraps `send`, which every token goes through
        self.traits = traits
        self.summary = " ".join((inspect.getdoc(handler) or "").partition("\n\n")[0].split())
        hints = handler.__annotations__
        self.body, self.query = hints.get("body"), hints.get("query")
        self.reply = traits.reply if hints["return"] is Response else hints["return"]

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = HttpCall(Request(scope, receive), scope[SERVER], scope[CALLER])
        with closing(call):  # a client that reads slowly, or never, keeps no model loaded
            response = await self._response(call)
        await response(scope, receive, send)

    async def _response(self, call: HttpCall) -> Response:
        path = call.request.scope["path"]
        try:
            return await self._answer(call)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        except ANSWERED_ERRORS as error:
            refusal = self.traits.refusal
            more = refusal(call, error) if refusal and isinstance(error, RequestError) else None
            return problem_response(Problem.of(error), path, more)
        except Exception:
            logger.exception("Failed on a request to %s", self.path)
            return problem_response(Problem.fault(), path)

    async def _answer(self, call: HttpCall) -> Response:
        if self.traits.check:
            self.traits.check(call)
        arguments = dict(call.request.path_params)
        if self.query:
            arguments["query"] = convert({**call.request.query_params}, self.query, strict=False)
        if self.body:
            arguments["body"] = await call.body(self.body, may_be_empty=self.traits.may_be_empty)
        result = await self.endpoint(call, **arguments)
        if isinstance(result, Response):
            return result
        if self.reply is None:
            return Response()
        media_type = self.traits.reply_type
        return (
            json_response(result) if media_type == JSON else Response(result, 200, None, media_type)
        )


class Routes(list[TypedRoute]):
    def __init__(self, **traits: Any) -> None:
        """`traits` are those that all of them have."""
        self._traits = traits

    def add(self, methods: str, *paths: str, **traits: Any) -> Callable[[H], H]:
        def register(handler: H) -> H:
            own = Traits(**self._traits | traits)
            self.extend(TypedRoute(path, methods.split(), handler, own) for path in paths)
            return handler

        return register
