"""Tells probes whether the server can answer."""

import asyncio

from fastapi import APIRouter, Response

from sapwood.engine.core import Core
from sapwood.protocol.errors import WorkerError
from sapwood.server.trial import check_trial, trial_job

_STALL_S = 20
_POLL_S = 1


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.get("/ping")
    @router.get("/ready")
    async def health() -> Response:
        if core.failure:
            raise WorkerError(core.failure)
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        try:
            await asyncio.wait_for(_see_progress(core), _STALL_S)
        except TimeoutError:
            raise WorkerError(f"the worker has made no progress for {_STALL_S} s") from None
        return Response()

    return router


async def _see_progress(core: Core) -> None:
    """Waits for one token. Behind a long queue, others' steps are proof enough."""
    before = await asyncio.to_thread(core.load)
    with core.submit(trial_job(core, num_tokens=1)) as generation:
        while True:
            try:
                return check_trial(await asyncio.wait_for(anext(generation), _POLL_S))
            except TimeoutError:
                if (await asyncio.to_thread(core.load)).num_steps > before.num_steps:
                    return None
