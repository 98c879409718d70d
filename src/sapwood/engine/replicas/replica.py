"""One copy of the model: watches its worker, and replaces a lost one."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

import msgspec

from sapwood.engine.replicas.client import WorkerClient
from sapwood.engine.replicas.process import WorkerProcess
from sapwood.engine.replicas.replay_log import ReplayLog
from sapwood.engine.replicas.throughput import ThroughputLog
from sapwood.protocol.errors import StartupError, WorkerError
from sapwood.protocol.messages import Call, Load, Reply, WorkerInfo
from sapwood.protocol.settings import ModelSettings
from sapwood.protocol.transfers import WRITING_S

logger = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 4
SHUT_DOWN = "the engine has been shut down"
_STEADY_S = 300.0  # a worker that lasts this long ends a row of failures
_LOOK_S = 1.0
_START_MARGIN = 10  # a replacement has this many times as long as the first worker took


class Keeper(Protocol):
    """What a replica needs of the one who has them all."""

    replay_log: ReplayLog
    info: WorkerInfo  # which requests are checked against

    def connect(self, index: int, process: WorkerProcess) -> WorkerClient: ...

    def review(self) -> None:
        """A replica has lost its worker, or has given up. May end any of them."""


class Replica:
    """Stands for whichever worker is the current one.

    A worker answers calls between steps, busy or paused. So it is asked for its load at every
    look, and counts as hung once it has neither answered nor reported for --watchdog-timeout.
    """

    def __init__(
        self,
        keeper: Keeper,
        index: int,
        settings: ModelSettings,
        process: WorkerProcess,
        info: WorkerInfo,
    ) -> None:
        self.index = index
        self.info = info  # the current worker's
        self.num_restarts = 0
        self.latest_load: Load | None = None
        self.final_failure: str | None = None
        self.process = process  # the client's, or one that is starting
        self.client = keeper.connect(index, process)
        self._num_earlier_tokens = 0  # of the workers that were lost
        self._keeper = keeper
        self._settings = settings
        self._start_limit_s = max(settings.watchdog_timeout, _START_MARGIN * process.age_s, 60)
        self._start_limit_s += settings.dist_timeout * (settings.nnodes > 1)  # they must rejoin
        self._lock = threading.RLock()  # orders `end` and the start of a replacement

    def start_watching(self) -> None:
        threading.Thread(target=self._run, name="sapwood-replica", daemon=True).start()

    @property
    def failure(self) -> str | None:
        """Why it does not serve just now."""
        return self.final_failure or self.client.failure

    @property
    def num_tokens(self) -> int:
        return self._num_earlier_tokens + self.client.throughput.num_tokens

    def end(self, reason: str) -> None:
        """From now on it takes no request, and starts no worker. `stop` must follow."""
        with self._lock:
            self.final_failure = self.final_failure or reason

    def stop(self) -> None:
        if self._settings.has_stores:
            with suppress(WorkerError, TimeoutError):
                self.client.ask(Call("finish_writes")).result(WRITING_S + _LOOK_S)
        self.client.close(self.final_failure or SHUT_DOWN)
        self.process.stop()

    def _run(self) -> None:
        num_failures = 0
        while not self.final_failure:
            began_s = time.monotonic()
            with suppress(WorkerError):
                self._watch(self.client)
            self.client.wait_until_gone()  # and its memory is free again
            self.latest_load = None
            self._keeper.review()
            num_failures = 1 + (num_failures if time.monotonic() - began_s < _STEADY_S else 0)
            reason = self.client.failure
            while num_failures < MAX_FAILURES_IN_A_ROW and (reason := self._replace()):
                if self.final_failure:
                    return
                logger.error("%sCannot restart the worker: %s", self.client.label, reason)
                num_failures += 1
            if reason:
                self.end(f"gave up after {num_failures} failures in a row: {reason}")
                if self.client.label:  # else the server says so as it exits
                    logger.error("%s%s", self.client.label, self.final_failure)
                self._keeper.review()

    def _watch(self, client: WorkerClient) -> None:
        """Returns, or raises WorkerError, once the client has failed."""
        timeout_s = self._settings.watchdog_timeout
        look_s = min(_LOOK_S, timeout_s / 4)
        log = ThroughputLog(self._settings.decode_log_interval, client.label)
        answer: Future[Reply] | None = None
        num_reports, num_silent_looks = 0, 0
        while not client.wait_until_gone(look_s):
            if answer and answer.done():
                self.latest_load = msgspec.convert(answer.result().value, Load)
                log.look(self.latest_load, client.throughput.num_tokens)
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
            if self.final_failure:
                return self.final_failure
            logger.warning("%sRestarting the worker", self.client.label)
            try:
                process = self.process = WorkerProcess(self._settings)
            except (OSError, StartupError) as error:
                return str(error)
        try:
            info = process.wait_until_ready(self._start_limit_s)
            _check_successor(self._keeper.info, info, "weights" in self._keeper.replay_log.changes)
        except StartupError as error:
            process.stop()
            process.channel.connection.close()
            return str(error)
        client = self._keeper.connect(self.index, process)
        try:
            self._join(client, info)
        except WorkerError as error:
            client.close(str(error))
            return str(error)
        logger.warning("%sThe worker is serving again after %.1f s", client.label, process.age_s)
        return None

    def _join(self, client: WorkerClient, info: WorkerInfo) -> None:
        """Brings a new worker to where the others are, and only then lets requests reach it."""
        replay_log, has_warned = self._keeper.replay_log, False
        while True:
            with replay_log.lock:
                if not (obstacle := replay_log.obstacle):
                    for call in replay_log.changes.values():
                        assert isinstance(call, Call)
                        self._repeat(client, call)
                    self._num_earlier_tokens = self.num_tokens
                    self.info, self.client = info, client
                    self.num_restarts += 1
                    return
            if not has_warned:
                logger.warning("%sThe new worker must wait, since %s", client.label, obstacle)
                has_warned = True
            self._keeper.review()
            if client.wait_until_gone(_LOOK_S):
                raise WorkerError(client.failure)

    def _repeat(self, client: WorkerClient, call: Call) -> None:
        try:
            error = client.ask(call).result(self._start_limit_s).error
        except TimeoutError:
            error = f"no answer in {self._start_limit_s:.0f} s"
        if error is not None:
            raise WorkerError(f"it could not repeat {call.method}: {error}")


def _check_successor(old: WorkerInfo, new: WorkerInfo, is_updated: bool) -> None:
    """Requests go on being checked against what the first worker said, and workers trust them."""
    if (new.architecture, new.vocab_size) != (old.architecture, old.vocab_size):
        raise StartupError("the model's files have changed")
    if new.weights_stamp != old.weights_stamp and not is_updated:  # an update will replace them
        raise StartupError("the model's weights have been written again: restart the server")
    if new.max_request_tokens < old.max_request_tokens:
        raise StartupError(f"a request of {old.max_request_tokens} tokens would no longer fit")
