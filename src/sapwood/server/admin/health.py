"""Tells probes whether the server can answer. Being busy or paused is no fault."""

import asyncio
from contextlib import suppress

from sapwood.engine.core import Core
from sapwood.engine.replicas.supervisor import QueueFullError
from sapwood.protocol.errors import WorkerError
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.trial import check_trial, trial_job

_STALL_S = 20
_POLL_S = 1

routes = Routes(keyless=True)


@routes.add("GET", "/health", "/ping", "/ready", inert=True)
async def health(call: HttpCall) -> None:
    """200 while some model has a worker or can be loaded, and 503 while none does."""
    _check_models(call)


@routes.add("GET", "/health_generate")
async def health_generate(call: HttpCall) -> None:
    """Runs one token on each loaded model. 503 after 20 s without any progress."""
    _check_models(call)
    try:
        async with asyncio.timeout(_STALL_S):
            for core in (each for each in call.loaded() if not each.failure):
                await _see_progress(core)
    except TimeoutError:
        raise WorkerError(f"the worker has made no progress for {_STALL_S} s") from None


def _check_models(call: HttpCall) -> None:
    if not any(each.can_serve for each in call.chosen()):
        raise WorkerError("the worker is not running")


def _check_worker(core: Core) -> None:
    if core.failure:  # whose text is not for callers without a key
        raise WorkerError("the worker is not running")


async def _see_progress(core: Core) -> None:
    """Waits for one token. Behind a long queue, others' steps are proof enough."""
    before = await core.supervisor.recent_load(_STALL_S)

    async def others_advance() -> bool:
        _check_worker(core)
        load = await core.supervisor.recent_load(_STALL_S)
        return core.is_paused or bool(before and load and load.num_steps > before.num_steps)

    if core.is_paused:
        return
    with suppress(QueueFullError), core.submit(trial_job(core, num_tokens=1)) as generation:
        while True:
            with suppress(TimeoutError):
                check_trial(await asyncio.wait_for(anext(generation), _POLL_S))
                return
            if await others_advance():
                return
    while not await others_advance():
        await asyncio.sleep(_POLL_S / 10)
