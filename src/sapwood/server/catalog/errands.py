"""Has a process of its own look at models, or download them."""

import asyncio
import sys
from contextlib import suppress
from typing import Any

import msgspec

from sapwood.engine.environment import child_environment
from sapwood.protocol.errors import StartupError
from sapwood.protocol.footprint import ModelSurvey, Room
from sapwood.protocol.messages import Failed
from sapwood.protocol.settings import ModelSettings


async def survey(models: list[ModelSettings], room: Room) -> list[ModelSurvey | Failed]:
    return [
        Failed(each["message"]) if "message" in each else msgspec.convert(each, ModelSurvey)
        for each in await _run("survey", [(model, room) for model in models])
    ]


async def pull(model: ModelSettings) -> None:
    """Raises StartupError."""
    (failure,) = await _run("pull", [(model,)])
    if failure:
        raise StartupError(failure["message"])


async def _run(errand: str, calls: list[tuple[Any, ...]]) -> list[Any]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "sapwood.worker.errand", errand),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=child_environment(),
        start_new_session=True,  # Ctrl-C is the server's to handle
    )
    try:
        output, _ = await process.communicate(msgspec.msgpack.encode(calls))
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        raise
    if process.returncode:
        raise StartupError(f"the models' {errand} ended with status {process.returncode}")
    results: list[Any] = msgspec.msgpack.decode(output)
    return results
