"""What the routes share: calling the store, reading their common fields, and listing."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import ParamSpec, TypeVar

from fastapi import HTTPException, Request

from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.http.description import Shape, noted
from sapwood.storage.errors import DisabledError, FullError, NotFoundError, StorageError

P = ParamSpec("P")
T = TypeVar("T")

# OpenAI's limits.
MAX_METADATA_KEYS, MAX_KEY_CHARACTERS, MAX_VALUE_CHARACTERS = 16, 64, 512
MIN_LIFETIME_S, MAX_LIFETIME_S = 3600, 30 * 86400

_STATUSES = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    FullError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    DisabledError: HTTPStatus.BAD_REQUEST,
}


async def in_store(method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a method of the store off the event loop. Its errors become HTTP's."""
    try:
        return await asyncio.to_thread(method, *args, **kwargs)
    except StorageError as error:
        status = _STATUSES.get(type(error), HTTPStatus.SERVICE_UNAVAILABLE)
        raise HTTPException(status, str(error)) from error


def metadata_of(value: object) -> dict[str, str] | None:
    if value is None:
        return None
    if not isinstance(value, dict) or len(value) > MAX_METADATA_KEYS:
        raise RequestError("metadata", f"must be an object of at most {MAX_METADATA_KEYS} strings")
    for key, each in value.items():
        fields.string("metadata", key, MAX_KEY_CHARACTERS)
        fields.string(f"metadata.{key}", each, MAX_VALUE_CHARACTERS)
    return value


def lifetime_s_of(name: str, value: object) -> int | None:
    match value:
        case None:
            return None
        case {"anchor": "created_at", "seconds": seconds}:
            return fields.integer(f"{name}.seconds", seconds, MIN_LIFETIME_S, MAX_LIFETIME_S)
    raise RequestError(name, 'must be {"anchor": "created_at", "seconds": N}')


def as_number(text: object) -> object:
    """Queries and forms hold only text. What spells no number is left for the check to refuse."""
    return int(text) if isinstance(text, str) and text.isdecimal() and len(text) < 19 else text


class Page:
    """One page of a list, as the query asks for it."""

    def __init__(self, request: Request, default_limit: int, max_limit: int) -> None:
        query = request.query_params
        self.after = query.get("after") or None
        self.limit = fields.integer(
            "limit", as_number(query.get("limit")), 1, max_limit, default_limit
        )
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise RequestError("order", f"must be asc or desc, not {fields.shown(order)}")
        self.ascends = order == "asc"

    def of(self, items: list[Json]) -> Json:
        """Takes the items that follow `after`: more than `limit`, if there are more."""
        data = items[: self.limit]
        return {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": len(items) > self.limit,
        }


def page_query(max_limit: int) -> dict[str, Shape]:
    limit = noted(int, minimum=1, maximum=max_limit)
    return {"after": noted(str, "The last id of the page before."), "limit": limit}


def page_shape(item: Shape) -> Shape:
    return {"object!": "list", "data!": [item], "first_id": str, "last_id": str, "has_more!": bool}
