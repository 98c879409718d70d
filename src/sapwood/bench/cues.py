"""Sends each of a workload's prompts on its cue."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter

from sapwood.bench.workloads import Cue


async def follow(cues: list[Cue], send: Callable[[int, float], Awaitable[None]]) -> float:
    """`send` is given a prompt's index, and when it was due. Returns the seconds for them all."""
    tasks: list[asyncio.Task[None]] = []
    begin_s = perf_counter()

    async def on_cue(index: int, cue: Cue) -> None:
        due_s = begin_s + cue.wait_s
        if cue.after is not None:
            await tasks[cue.after]
            due_s = perf_counter() + cue.wait_s
        await asyncio.sleep(max(0, due_s - perf_counter()))
        await send(index, due_s)

    tasks += (asyncio.create_task(on_cue(*each)) for each in enumerate(cues))
    await asyncio.gather(*tasks)
    return perf_counter() - begin_s
