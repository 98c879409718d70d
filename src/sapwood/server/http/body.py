"""From a request's bytes to the Struct that its route declares."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Self, TypeVar

from msgspec import Struct

from sapwood.engine.inputs.generate_input import MAX_CHOICES
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import checked_fields, convert
from sapwood.server.http import json_pieces

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Struct)


class Respelled(Struct):
    """A body that clients write in several ways. `read` brings them all to the declared one."""

    @classmethod
    def read(cls, given: Json) -> Self:
        raise NotImplementedError


def parse(raw: bytes | bytearray) -> Json:
    """The result holds only finite numbers and valid Unicode: a lone surrogate is U+FFFD."""
    try:
        body = json_pieces.decode(raw)
    except ValueError as error:
        raise RequestError("body", str(error)) from None
    if not isinstance(body, dict):
        raise RequestError("body", "must be a JSON object")
    return body


def typed(given: Json, kind: type[S]) -> S:
    # Checking a list holds the GIL. The longest that a body needs has a value for each prompt.
    for name in checked_fields(kind) & given.keys():
        if isinstance(value := given[name], list) and len(value) > MAX_CHOICES:
            raise RequestError(
                name, f"has {len(value)} items, but no list may have over {MAX_CHOICES}"
            )
    if issubclass(kind, Respelled):
        return kind.read(given)
    warn_of_unknown(given.keys() - kind.__struct_encode_fields__)
    body: S = convert(given, kind)
    return body


def warn_of_unknown(names: Iterable[str]) -> None:
    """Clients add fields for every server that they know, so a refusal would break them."""
    if unknown := sorted(islice(names, 256)):
        _warn_once(repr(unknown)[:200])


@lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("Passing over unknown request fields: %s", names)
