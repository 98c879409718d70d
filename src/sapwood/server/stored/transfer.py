"""/transfer_storage, by which a key is rotated."""

from collections.abc import Callable, Collection
from typing import Annotated, Any

from msgspec import UNSET, Struct

from sapwood.protocol.errors import RequestError
from sapwood.protocol.schema import doc, shaped
from sapwood.protocol.tenants import ANONYMOUS, tenant_of
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.stored.access import in_store
from sapwood.storage.store import Store


class TransferBody(Struct):
    # Checked by hand, so that no message quotes a key.
    to_key: Annotated[Any, shaped(str), doc("One of this server's keys.")]
    from_key: Annotated[Any, shaped(str | None), doc("Null for what had no key.")] = UNSET


def routes(store: Store, tenants: Collection[str], wake: Callable[[], None]) -> Routes:
    """`tenants` are those whose keys the server has."""
    routes = Routes(management=True)

    @routes.add("POST", "/transfer_storage")
    async def transfer_storage(call: HttpCall, body: TransferBody) -> dict[str, int]:
        """Hands the files, batches and responses of one key to another, and counts them."""
        from_key, to_key = body.from_key, body.to_key
        if from_key == "" or not isinstance(from_key, str | None):
            raise RequestError("from_key", "must be a key, or null for what was stored without one")
        giver = ANONYMOUS if from_key is None else await call.run(tenant_of, from_key)
        taker = await call.run(tenant_of, to_key) if isinstance(to_key, str) else None
        if taker is None or taker not in tenants:
            raise RequestError("to_key", "must be one of this server's keys: add it to --api-key")
        counts = await in_store(store.transfer, giver, taker)
        wake()
        return counts

    return routes
