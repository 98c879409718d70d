"""Runs the stored batches: those made here, and those that a stopped server left unfinished."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from sapwood.engine.core import Core
from sapwood.protocol.errors import WorkerError
from sapwood.server.stored.lines import read_lines, read_texts
from sapwood.server.stored.runner import Result, Runner, error_code
from sapwood.storage.batches import Batch, BatchError, Batches
from sapwood.storage.errors import StorageError

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_REQUESTS = 50_000  # in a batch, as at OpenAI
MAX_LINES = 4 * MAX_REQUESTS  # blank ones included
MAX_BATCHES_AT_ONCE = 4
_RETRY_S = 10.0


class BatchWork:
    def __init__(self, core: Core, batches: Batches, wake: Callable[[], None]) -> None:
        """`wake` asks for an early call of `look`."""
        self.wake = wake
        # A weight update may rename the model. Batches keep the name that a restart would have.
        self.model = core.settings.served_model_name
        self._settings = core.settings
        self._batches = batches
        # Clients go first anyway. With places left free, they seldom need to preempt a line.
        self._runner = Runner(core, max(1, core.info.max_running_requests * 3 // 4))
        self._runs: dict[str, _Run] = {}

    async def look(self) -> None:
        """Starts what is ours to run, and stops what has been cancelled. Raises StorageError."""
        self._runs = {id_: run for id_, run in self._runs.items() if not run.task.done()}
        for batch in await asyncio.to_thread(self._batches.claim, self.model, MAX_BATCHES_AT_ONCE):
            if batch.id not in self._runs:
                max_characters = self._settings.max_body_mb << 20
                self._runs[batch.id] = _Run(batch, self._batches, self._runner, max_characters)
                self._runs[batch.id].task.add_done_callback(lambda _: self.wake())
            if batch.status == "cancelling":
                self._runs[batch.id].answering.cancel()

    async def stop(self) -> None:
        """Leaves the batches unfinished, for the next server."""
        tasks = [task for run in self._runs.values() for task in (run.task, run.answering)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Run:
    """One batch, from wherever it stands to its end."""

    def __init__(self, batch: Batch, batches: Batches, runner: Runner, max_characters: int) -> None:
        self._batch = batch
        self._batches = batches
        self._runner = runner
        self._max_characters = max_characters
        # One thread keeps the end behind every result, and leaves the shared ones to clients.
        self._writer = ThreadPoolExecutor(1, "sapwood-batch")
        self.answering = asyncio.create_task(self._answer())
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            await asyncio.wait([self.answering])
            failure = None if self.answering.cancelled() else self.answering.result()
            batch = await self._write(self._batches.finish, self._batch.id, failure)
        except Exception as error:
            is_known = isinstance(error, StorageError | WorkerError)
            logger.error("Batch %s must wait: %s", self._batch.id, error, exc_info=not is_known)
            await asyncio.sleep(_RETRY_S)
        else:
            counts = batch.request_counts
            outcome = f"{counts.completed} of {counts.total} answered, {counts.failed} failed"
            logger.info("Batch %s %s: %s", batch.id, batch.status, outcome)
        finally:
            self._writer.shutdown(wait=False)

    async def _answer(self) -> BatchError | None:
        """Returns why the batch as a whole has failed, if it has."""
        batch = self._batch
        try:
            with await self._write(self._batches.open_input, batch) as file:
                if batch.status == "validating" and (
                    failure := await self._write(self._begin, file)
                ):
                    return failure
                answered = await self._write(self._batches.answered_lines, batch.id)
                if answered:
                    logger.info("Batch %s resumes, with %d lines done", batch.id, len(answered))
                lines = read_lines(file, self._max_characters, batch.id, batch.endpoint)
                await self._runner.run((x for x in lines if x.number not in answered), self._keep)
        except StorageError as error:
            return BatchError("storage_error", str(error))
        return None

    def _begin(self, file: BinaryIO) -> BatchError | None:
        num_requests = 0
        for number, text in enumerate(read_texts(file, self._max_characters), 1):
            num_requests += bool(text)
            if num_requests > MAX_REQUESTS or number > MAX_LINES:
                limits = f"{MAX_REQUESTS} requests in {MAX_LINES} lines"
                message = f"line {number}: a batch has at most {limits}: split the file"
                return BatchError("too_many_requests", message, number)
        if not num_requests:
            return BatchError("empty_file", "the input file has no requests")
        self._batches.begin(self._batch.id, num_requests)
        return None

    async def _keep(self, result: Result) -> None:
        number, problem = result.line.number, result.problem
        error = problem and BatchError(error_code(problem), problem.message, number, problem.param)
        await self._write(self._batches.add_result, self._batch.id, number, result.record, error)

    async def _write(self, method: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._writer.submit(method, *args))
