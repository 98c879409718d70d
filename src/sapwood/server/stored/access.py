"""What the routes share: calling the store, their common fields, and listing."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated, Any, Generic, Literal, ParamSpec, TypeVar

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from sapwood.protocol.schema import doc
from sapwood.storage.errors import DisabledError, FullError, NotFoundError, StorageError

P = ParamSpec("P")
T = TypeVar("T")

# OpenAI's limits.
_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]
Metadata = Annotated[dict[_Key, _Value], Meta(max_length=16)]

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


class Lifetime(Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=30 * 86400)]


class Deleted(Struct):
    id: str
    object: str
    deleted: bool = True


class Page(Struct, Generic[T]):
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool
    object: Literal["list"] = "list"


class PageQuery(Struct):
    after: Annotated[str, doc("The last id of the page before.")] = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"

    @property
    def wanted(self) -> tuple[str | None, int, bool]:
        """Where to start, how many to read so as to know of more, and whether they ascend."""
        return self.after or None, self.limit + 1, self.order == "asc"

    def page(self, items: list[Any]) -> Page[Any]:
        """Takes the items that follow `after`."""
        data = items[: self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return Page(data, first, last, len(items) > self.limit)
