"""Runs the stored batches: those made here, and those that a stopped server left unfinished."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

from sapwood.protocol.errors import StartupError, WorkerError
from sapwood.protocol.settings import ModelSettings
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.stored.lines import Line, read_lines, read_texts
from sapwood.server.stored.provenance import provenance_of
from sapwood.server.stored.runner import BatchRunner, Endpoints, LineResult, error_code
from sapwood.storage.batches import BatchError, Batches, StoredBatch
from sapwood.storage.errors import DiskFullError, StorageError
from sapwood.storage.provenance import Provenance, changes

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_REQUESTS = 50_000  # in a batch, as at OpenAI
MAX_LINES = 4 * MAX_REQUESTS  # blank ones included
MAX_BATCHES_AT_ONCE = 4
_RETRY_S = 10.0
_DISK_RETRY_S = 1.0


class BatchWork:
    def __init__(
        self,
        catalog: Catalog,
        endpoints: Endpoints,
        batches: Batches,
        tenants: Collection[str],
        max_line_mb: int,
        wake: Callable[[], None],
    ) -> None:
        """Runs the batches of `tenants` alone. `wake` asks for an early call of `look`."""
        self.wake = wake
        # A weight update may rename the model. Batches keep the name that a restart would have.
        self.model = ", ".join(sorted(each.settings.served_model_name for each in catalog.models))
        self._catalog = catalog
        self._max_characters = max_line_mb << 20
        self._tenants = tenants
        self._batches = batches
        # Clients go first anyway. With places left free, they seldom need to preempt a line.
        self._runner = BatchRunner(catalog, endpoints, load_factor=3 / 4)
        self._runs: dict[str, _Run] = {}

    def start(self) -> None:
        """Reads the models' files now, before they can change. No client waits for that."""
        models = [(each.core or each).settings for each in self._catalog.models]
        reading = asyncio.to_thread(_provenance_if_known, models)
        self._at_start = asyncio.create_task(reading)

    async def _made_with(self) -> Provenance | None:
        at_start = await asyncio.shield(self._at_start)
        logs = (core.supervisor.replay_log for core in self._catalog.cores)
        if at_start and any("weights" in log.changes for log in logs):
            return at_start | {"weights": "updated while serving"}
        return at_start

    async def look(self) -> None:
        """Starts what is ours to run, and stops what no longer is. Raises StorageError."""
        self._runs = {id_: run for id_, run in self._runs.items() if not run.task.done()}
        claimed = await asyncio.to_thread(
            self._batches.claim, self.model, self._tenants, MAX_BATCHES_AT_ONCE
        )
        tenants = {batch.id: batch.tenant for batch in claimed}
        for batch_id, run in self._runs.items():
            if tenants.get(batch_id) != run.tenant and not run.answering.done():  # transferred
                run.stop()
        for batch in claimed:
            if batch.id not in self._runs:
                run = _Run(
                    batch, self._batches, self._runner, self._max_characters, self._made_with
                )
                run.task.add_done_callback(lambda _: self.wake())
                self._runs[batch.id] = run
            if batch.status == "cancelling":
                self._runs[batch.id].answering.cancel()

    async def stop(self) -> None:
        """Leaves the batches unfinished, for the next server."""
        await asyncio.gather(*(run.stop() for run in self._runs.values()))


def _provenance_if_known(models: list[ModelSettings]) -> Provenance | None:
    """A loaded model's files are free to go, and those of one that has failed may never come."""
    found: Provenance = {}
    for settings in models:
        whose = f" of {settings.served_model_name}" * (len(models) > 1)
        with suppress(StartupError, OSError):
            found |= {name + whose: value for name, value in provenance_of(settings).items()}
    return found or None


class _Run:
    """One batch, from wherever it stands to its end."""

    def __init__(
        self,
        batch: StoredBatch,
        batches: Batches,
        runner: BatchRunner,
        max_characters: int,
        made_with: Callable[[], Awaitable[Provenance | None]],
    ) -> None:
        self.tenant = batch.tenant
        self._batch = batch
        self._made_with = made_with
        self._batches = batches
        self._runner = runner
        self._max_characters = max_characters
        # One thread keeps the end behind every result, and leaves the shared ones to clients.
        self._writer = ThreadPoolExecutor(1, "sapwood-batch")
        self.answering = asyncio.create_task(self._answer())
        self.task = asyncio.create_task(self._run())

    def stop(self) -> Awaitable[object]:
        self.task.cancel()
        self.answering.cancel()
        return asyncio.gather(self.task, self.answering, return_exceptions=True)

    async def _run(self) -> None:
        try:
            await asyncio.wait([self.answering])
            failure = None if self.answering.cancelled() else self.answering.result()
            batch = await self._finish(failure)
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

    async def _finish(self, failure: BatchError | None) -> StoredBatch:
        has_complained = False
        while True:
            try:
                return await self._write(self._batches.finish, self._batch.id, failure)
            except DiskFullError as error:
                if not has_complained:
                    logger.error("Batch %s cannot write its files yet: %s", self._batch.id, error)
                has_complained = True
            await asyncio.sleep(_DISK_RETRY_S)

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
                then, now = batch.made_with, await self._made_with()
                if answered and then and now and (changed := changes(then, now)):
                    message = f"it would resume under other settings ({changed})"
                    advice = "the results so far are kept: send the rest as a new batch"
                    return BatchError("settings_changed", f"{message}; {advice}")
                if answered:
                    logger.info("Batch %s resumes, with %d lines done", batch.id, len(answered))

                def left() -> Iterator[Line]:
                    lines = read_lines(file, self._max_characters, batch.id, batch.endpoint)
                    return (line for line in lines if line.number not in answered)

                await self._runner.run(self._runner.by_model(left), batch.tenant, self._keep)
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

    async def _keep(self, result: LineResult) -> None:
        number, problem = result.line.number, result.problem
        error = problem and BatchError(error_code(problem), problem.message, number, problem.param)
        if (made_with := await self._made_with()) and made_with != self._batch.made_with:
            await self._write(self._batches.set_provenance, self._batch.id, made_with)
            self._batch.made_with = made_with
        await self._write(self._batches.add_result, self._batch.id, number, result.record, error)

    async def _write(self, method: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._writer.submit(method, *args))
