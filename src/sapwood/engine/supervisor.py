"""Watches the worker. For a server it also replaces a lost one, and bounds the queue."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec

from sapwood.engine.client import WorkerClient
from sapwood.engine.generation import Generation
from sapwood.engine.job import Job
from sapwood.engine.observer import Observer
from sapwood.engine.process import WorkerProcess
from sapwood.engine.throughput import ThroughputLog
from sapwood.protocol.errors import StartupError, WorkerError
from sapwood.protocol.messages import Call, Load, Reply, WorkerInfo
from sapwood.protocol.settings import Settings
from sapwood.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 4
_STEADY_S = 300.0  # a worker that lasts this long ends a row of failures
_LOOK_S = 1.0
_START_MARGIN = 10  # a replacement has this many times as long as the first worker took


class QueueFullError(WorkerError):
    """Too many requests wait already. The same one may succeed later."""


class Supervisor:
    """Stands for whichever worker is the current one.

    A worker answers calls between steps, busy or paused. So it is asked for its load at every
    look, and counts as hung once it has neither answered nor reported for --watchdog-timeout.
    """

    def __init__(
        self,
        settings: Settings,
        process: WorkerProcess,
        info: WorkerInfo,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.info = info  # the current worker's
        self.num_restarts = 0
        self.observers: list[Observer] = []
        self.standing_calls: list[Call] = []  # a replacement gets these before any request
        self._latest_load: Load | None = None
        self._settings = settings
        self._tokenizer = tokenizer
        self._start_limit_s = max(settings.watchdog_timeout, _START_MARGIN * process.age_s, 60)
        self._on_give_up: Callable[[str], None] | None = None
        self._final_failure: str | None = None
        self._lock = threading.RLock()  # orders `close` and the start of a replacement
        self._process = process  # the client's, or one that is starting
        self._client = self._connect(process)
        threading.Thread(target=self._run, name="sapwood-supervisor", daemon=True).start()

    def keep_serving(self, on_give_up: Callable[[str], None]) -> None:
        """From now on a lost worker is replaced, and a full queue refuses jobs."""
        with self._lock:
            self._on_give_up = on_give_up
            if self._final_failure:
                on_give_up(self._final_failure)

    @property
    def failure(self) -> str | None:
        """Why no worker serves just now."""
        return self._final_failure or self._client.failure

    @property
    def is_gone(self) -> bool:
        """Whether no worker will ever serve again."""
        return bool(self._final_failure or (self._client.failure and not self._on_give_up))

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def tokens_per_s(self) -> float:
        return self._client.throughput.tokens_per_s

    @property
    def num_unfinished(self) -> int:
        return self._client.num_unfinished

    def check_room(self) -> None:
        """A job is taken whole if there is any room, so that no size of job is refused for ever."""
        max_queued = self._settings.max_queued_requests
        num_ahead = self._client.num_unfinished - self._client.num_background
        if self._on_give_up and num_ahead >= self.info.max_running_requests + max_queued:
            raise QueueFullError(
                f"the queue is full (--max-queued-requests is {max_queued}): try again shortly"
            )

    def submit(self, job: Job, owner: object) -> Generation:
        self.check_room()
        return self._client.submit(job, owner)

    def abort(self, rid_prefix: str) -> None:
        self._client.abort(rid_prefix)

    def call(self, call: Call) -> Any:
        return self._client.call(call)

    async def recent_load(self, wait_s: float) -> Load | None:
        """The load now. If the worker takes longer, the last one seen; None if it has gone."""
        with suppress(WorkerError, TimeoutError):
            answer = await asyncio.wait_for(
                asyncio.wrap_future(self._client.ask(Call("load"))), wait_s
            )
            return msgspec.convert(answer.value, Load)
        return self._latest_load

    def close(self) -> None:
        if self._process.is_inherited:
            return
        with self._lock:
            self._final_failure = self._final_failure or "the engine has been shut down"
        self._client.close()
        self._process.stop()

    def _connect(self, process: WorkerProcess) -> WorkerClient:
        return WorkerClient(process, self._tokenizer, self._settings.random_seed, self.observers)

    def _run(self) -> None:
        num_failures = 0
        while True:
            began_s = time.monotonic()
            with suppress(WorkerError):
                self._watch(self._client)
            self._client.wait_until_gone()  # and its memory is free again
            self._latest_load = None
            with self._lock:
                if self._final_failure or not self._on_give_up:
                    self._final_failure = self.failure
                    return
            num_failures = 1 + (num_failures if time.monotonic() - began_s < _STEADY_S else 0)
            reason = self._client.failure
            while num_failures < MAX_FAILURES_IN_A_ROW and (reason := self._replace()):
                if self._final_failure:
                    return
                logger.error("Cannot restart the worker: %s", reason)
                num_failures += 1
            if reason:
                self._final_failure = f"gave up after {num_failures} failures in a row: {reason}"
                self._on_give_up(self._final_failure)
                return

    def _watch(self, client: WorkerClient) -> None:
        """Returns, or raises WorkerError, once the client has failed."""
        timeout_s = self._settings.watchdog_timeout
        look_s = min(_LOOK_S, timeout_s / 4)
        log = ThroughputLog(self._settings.decode_log_interval)
        answer: Future[Reply] | None = None
        num_reports, num_silent_looks = 0, 0
        while not client.wait_until_gone(look_s):
            if answer and answer.done():
                self._latest_load = msgspec.convert(answer.result().value, Load)
                log.look(self._latest_load, client.throughput.num_tokens)
                answer = None
            # Looks are counted, not seconds: time in which we too were suspended is no hang.
            num_silent_looks = num_silent_looks + 1 if client.num_reports == num_reports else 0
            num_reports = client.num_reports
            if num_silent_looks * look_s > timeout_s:
                return client.kill(f"the worker hung for {timeout_s:g} s (--watchdog-timeout)")
            answer = answer or client.ask(Call("load"))
        return None

    def _replace(self) -> str | None:
        """Returns why that failed, if it did."""
        with self._lock:
            if self._final_failure:
                return self._final_failure
            logger.warning("Restarting the worker")
            try:
                process = self._process = WorkerProcess(self._settings)
            except OSError as error:
                return str(error)
        try:
            info = process.wait_until_ready(self._start_limit_s)
            _check_successor(self.info, info)
        except StartupError as error:
            process.stop()
            process.channel.connection.close()
            return str(error)
        with self._lock:
            client = self._connect(process)
            with suppress(WorkerError):  # the watch finds that out
                for call in self.standing_calls:
                    client.ask(call)
            self.info, self._client = info, client
            self.num_restarts += 1
        logger.warning("The worker is serving again after %.1f s", process.age_s)
        return None


def _check_successor(old: WorkerInfo, new: WorkerInfo) -> None:
    """Requests go on being checked against what the first worker said, and workers trust them."""
    if (new.architecture, new.vocab_size) != (old.architecture, old.vocab_size):
        raise StartupError("the model's files have changed")
    if new.max_request_tokens < old.max_request_tokens:
        raise StartupError(f"a request of {old.max_request_tokens} tokens would no longer fit")
