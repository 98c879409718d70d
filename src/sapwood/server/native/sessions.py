"""The routes that open and close continuations."""

from typing import Annotated, Any

from msgspec import Struct

from sapwood.engine.inputs.sessions import SessionId
from sapwood.protocol.schema import doc
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes

routes = Routes()


class OpenSession(Struct):
    session_id: SessionId | None = None
    capacity_of_str_len: Annotated[Any, doc("Has no effect.")] = None


class CloseSession(Struct):
    session_id: SessionId


@routes.add("GET POST", "/open_session", may_be_empty=True, example={})
async def open_session(call: HttpCall, body: OpenSession) -> str:
    """Opens a session for `session_params`, and gives its id."""
    return (await call.model()).sessions[call.tenant].open(body.session_id)


@routes.add("GET POST", "/close_session", example={"session_id": "oak"})
async def close_session(call: HttpCall, body: CloseSession) -> None:
    """Forgets a session."""
    (await call.model()).sessions[call.tenant].close(body.session_id)
