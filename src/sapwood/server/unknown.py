"""Tells the operator of request fields that mean nothing here."""

import logging
from collections.abc import Set
from functools import lru_cache

from sapwood.server.body import Body

logger = logging.getLogger(__name__)


def warn_of_unknown(body: Body, known: Set[str]) -> None:
    """Clients add fields for every server that they know, so a refusal would break them."""
    if unknown := body.keys() - known:
        _warn_once(repr(sorted(unknown))[:200])


@lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("Passing over unknown request fields: %s", names)
