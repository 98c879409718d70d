"""Prepares a job for a client, runs it, and sends the outcome in that client's API's shapes."""

from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from starlette.responses import Response

from sapwood.engine.core import Core
from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Generation
from sapwood.server.http.call import HttpCall
from sapwood.server.http.intake import Slow
from sapwood.server.http.responses import (
    DONE,
    EventStream,
    data_event,
    json_response,
    while_connected,
)

_MAX_QUICK_CHOICES = 256  # handing more to a worker takes long enough for other streams to notice


class Prepared(Protocol):
    @property
    def job(self) -> Job: ...

    def whole(self, results: list[Delta], /) -> object:
        """The reply of a job that does not stream."""


class Streamed(Prepared, Protocol):
    def events(self, delta: Delta) -> Iterable[bytes]:
        """The JSON that a stream sends for each delta, in the order received."""


class Unstreamed(NamedTuple):
    job: Job
    whole: Callable[[list[Delta]], object]


Prepare = Callable[[Core, Any, str], Prepared]  # from a body and its tenant. It blocks.


async def respond(
    call: HttpCall,
    core: Core,
    prepare: Prepare,
    asked: object,
    slow: Slow | None = None,
    *,
    is_plain: bool = False,
) -> Response:
    """What `is_plain` has nothing to tokenize or compile. In a burst, each such request reaches
    the worker before the next is looked at, where a thread's answer would wait for them all."""
    run = call.read if is_plain and not slow else partial(call.run, slow=slow)
    replies = await run(prepare, core, asked, call.tenant)
    is_large = replies.job.num_choices > _MAX_QUICK_CHOICES
    submit = partial(call.submit, core, replies.job)
    generation = await call.run(submit) if is_large else submit()
    if replies.job.stream:
        await first_news(call, generation)
        return EventStream(_events(generation, cast(Streamed, replies).events))
    results = await results_of(call, generation)
    if any(delta.logprobs or delta.prompt_logprobs or delta.states for delta in results):
        # Thousands of positions take long enough to shape that other streams would notice.
        return json_response(await call.run(replies.whole, results))
    return json_response(replies.whole(results))


async def first_news(call: HttpCall, generation: Generation) -> None:
    """A stream's 200 waits for this. Until then a failure has a status, on which clients retry."""
    try:
        await while_connected(call.request.receive, generation.has_next())
    except BaseException:
        generation.close()
        raise


async def results_of(call: HttpCall, generation: Generation) -> list[Delta]:
    """Waits for a job that does not stream. A client that leaves aborts it."""
    with generation:
        return await while_connected(call.request.receive, generation.async_results())


async def _events(
    generation: Generation, events_of: Callable[[Delta], Iterable[bytes]]
) -> AsyncGenerator[bytes, None]:
    with generation:
        async for delta in generation:
            for data in events_of(delta):
                yield data_event(data)
    yield DONE
