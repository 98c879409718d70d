"""Answers the lines of a batch, for the server and for `sapwood generate` alike."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from sapwood.engine.core import Core
from sapwood.engine.outputs.generation import Generation
from sapwood.protocol.errors import WorkerError
from sapwood.protocol.footprint import Purpose
from sapwood.protocol.json import on_one_line
from sapwood.protocol.messages import ABORTED
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.catalog.model import HostedModel
from sapwood.server.common.running import Prepare
from sapwood.server.http.body import typed
from sapwood.server.http.errors import ANSWERED_ERRORS, OVERFLOW_CODE, Problem
from sapwood.server.http.responses import encode
from sapwood.server.stored.lines import Line
from sapwood.storage.provenance import Provenance

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_ATTEMPTS = 3  # fewer than the deaths of a worker that stop a server
_RETRY_S = 0.25

Endpoints = Mapping[str, tuple[Any, Prepare]]  # by path: the type of its body, and what takes that


@dataclass(frozen=True)
class LineResult:
    line: Line
    record: bytes  # a line of the output, with its newline
    problem: Problem | None = None  # its message names the line
    completion_tokens: int = 0


class BatchRunner:
    """All the files that it runs at once share a model's places."""

    def __init__(
        self,
        catalog: Catalog,
        endpoints: Endpoints,
        load_factor: float,
        made_with: Provenance | None = None,
    ) -> None:
        """A model has `load_factor` places for each request that it can run at once.

        Each answer's record repeats `made_with`, if that is given.
        """
        self._catalog = catalog
        self._endpoints = endpoints
        self._extras = {"made_with": made_with} if made_with else {}
        self._load_factor = load_factor

    def by_model(self, read: Callable[[], Iterator[Line]]) -> Iterator[Line]:
        """One model's lines after another's, or models that take turns would do so line by line."""
        models = self._catalog.models
        for model in models:
            for line in read():
                try:
                    own = self._model_of(line)
                except HTTPException:  # which will be its result
                    own = models[0]
                if own is model:
                    yield line

    def _model_of(self, line: Line) -> HostedModel:
        name = line.body.get("model")
        purpose: Purpose = "embed" if line.url == "/v1/embeddings" else "generate"
        return self._catalog.find(name if isinstance(name, str) else None, purpose)

    async def run(
        self, lines: Iterator[Line], tenant: str, keep: Callable[[LineResult], Awaitable[None]]
    ) -> None:
        """Calls `keep` once for each line, as it ends. Raises WorkerError if the engine is gone."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while line := await asyncio.to_thread(next, lines, None):
                    # One line is prepared at a time, and none far ahead of its turn.
                    has_begun = asyncio.Event()
                    tasks.create_task(self._settle(line, tenant, has_begun, keep))
                    await has_begun.wait()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _settle(
        self,
        line: Line,
        tenant: str,
        has_begun: asyncio.Event,
        keep: Callable[[LineResult], Awaitable[None]],
    ) -> None:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                # The last attempt runs alone, so that no other line can be what kills the worker.
                result = await self._answer(
                    line, tenant, has_begun, is_alone=attempt == MAX_ATTEMPTS
                )
                break
            except ANSWERED_ERRORS as error:
                if isinstance(error, WorkerError) and self._is_gone:
                    raise
                problem = Problem.of(error)
            except Exception:
                logger.exception("Failed on line %d of a batch", line.number)
                problem = Problem.fault()
            result = failure(line, problem)
            if problem.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                break
        await keep(result)
        has_begun.set()

    async def _answer(
        self, line: Line, tenant: str, has_begun: asyncio.Event, is_alone: bool
    ) -> LineResult:
        if line.error:
            raise line.error
        kind, prepare = self._endpoints[line.url]
        async with self._catalog.held(model := self._model_of(line)) as core:
            places = model.companion(self._places_for)
            preparing = partial(
                asyncio.to_thread, lambda: prepare(core, typed(line.body, kind), tenant)
            )
            prepared = await _when_taken(core, preparing)

            async def submit() -> Generation:
                return core.submit(prepared.job, background=True)

            async with places.held(places.total if is_alone else prepared.job.num_choices):
                has_begun.set()
                results = await (await _when_taken(core, submit)).async_results()
        for delta in results:
            if delta.finish in ABORTED:  # a cut reply is no result
                raise HTTPException(delta.status_code or 503, delta.error or "was aborted")
        record = await asyncio.to_thread(
            lambda: _record(line, HTTPStatus.OK, prepared.whole(results), **self._extras)
        )
        num_tokens = sum(delta.completion_tokens for delta in results)
        return LineResult(line, record, None, num_tokens)

    def _places_for(self, core: Core) -> "_Places":
        return _Places(max(1, int(self._load_factor * core.info.max_running_requests)))

    @property
    def _is_gone(self) -> bool:
        """One of several models that has failed fails its lines, and the server goes on."""
        return self._catalog.is_lone and any(x.supervisor.is_gone for x in self._catalog.cores)


async def _when_taken(core: Core, step: Callable[[], Awaitable[T]]) -> T:
    """Waits out a full queue or a worker's restart, neither of which is the line's fault."""
    while True:
        try:
            return await step()
        except WorkerError:
            if core.supervisor.is_gone:
                raise
        await asyncio.sleep(_RETRY_S)


def failure(line: Line, problem: Problem) -> LineResult:
    problem = dataclasses.replace(problem, message=f"line {line.number}: {problem.message}")
    error = {
        "code": error_code(problem),
        "message": problem.message,
        "param": problem.param,
        "line": line.number,
    }
    body = problem.body("/v1/batches")
    return LineResult(line, _record(line, problem.status, body, error), problem)


def error_code(problem: Problem) -> str:
    if problem.overflow:
        return OVERFLOW_CODE
    is_ours = problem.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return "server_error" if is_ours else "invalid_request"


def _record(
    line: Line, status: HTTPStatus, body: object, error: object = None, **extras: object
) -> bytes:
    response = {"status_code": status.value, "request_id": line.id, "body": body}
    record = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
    if line.given is not None:
        extras["input"] = line.given
    return on_one_line(encode(record | extras)) + b"\n"


class _Places:
    """A semaphore that is taken several places at a time, first come first served."""

    def __init__(self, total: int) -> None:
        self.total = self._num_free = total
        self._turn = asyncio.Lock()
        self._has_grown = asyncio.Event()

    @asynccontextmanager
    async def held(self, count: int) -> AsyncIterator[None]:
        count = min(count, self.total)
        async with self._turn:
            while self._num_free < count:
                self._has_grown.clear()
                await self._has_grown.wait()
            self._num_free -= count
        try:
            yield
        finally:
            self._num_free += count
            self._has_grown.set()
