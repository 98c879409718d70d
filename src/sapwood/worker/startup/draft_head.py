"""Decides whether a draft head runs. One that nobody asked for never stops a start."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from sapwood.models.draft_head_spec import DraftHeadSpec
from sapwood.models.heads.loading import StoredHead, read_head
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.startup.sizing import Sizes

logger = logging.getLogger(__name__)

_LEAST_POOL_SHARE = 0.75  # that such a head must leave of a pool that holds no whole context


class Allotment(NamedTuple):
    head: StoredHead | None
    cache_layout: CacheLayout
    sizes: Sizes


def allot_with_head(
    allot: Callable[[StoredHead | None], Allotment],
    spec: DraftHeadSpec | None,
    settings: ModelSettings,
    device: torch.device,
    dtype: torch.dtype,
) -> Allotment:
    plain = allot(None)  # first, so that a model too large is refused before it is fetched
    if spec is None:
        return plain
    if settings.needs_draft_head:
        return allot(read_head(spec, settings, device, dtype))
    try:
        drafting = allot(read_head(spec, settings, device, dtype))
    except StartupError as error:
        logger.warning("Running without an MTP head. With it, %s", error)
        return plain
    before, after = plain.sizes.pool_tokens, drafting.sizes.pool_tokens
    if after >= min(spec.config.context_length, _LEAST_POOL_SHARE * before):
        return drafting
    logger.warning(
        "Running without the MTP head, which would leave %d of the cache's %d tokens. "
        "--speculative-algorithm NEXTN runs it anyway.",
        *(after, before),
    )
    return plain
