"""Talks to a ready worker on behalf of any number of threads and event loops."""

import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from sapwood.engine.inputs.job import BACKGROUND
from sapwood.engine.outputs.choice import Choice
from sapwood.engine.outputs.generation import Waiter, wake
from sapwood.engine.replicas.observer import Observer
from sapwood.engine.replicas.process import WorkerProcess
from sapwood.engine.replicas.throughput import Throughput
from sapwood.protocol.errors import WorkerError
from sapwood.protocol.messages import Abort, Call, Command, Event, Events, Failed, Reply, Submit

logger = logging.getLogger(__name__)

_MAX_REPORTS_PER_WAKE = 32
_REPORT = Events | Reply | Failed


class WorkerClient:
    """One thread writes, since the worker reads only between steps. Another never stops reading."""

    def __init__(
        self,
        process: WorkerProcess,
        replica: int,
        label: str,
        weight_version: Callable[[], str],
        observers: Sequence[Observer],
        on_loss: Callable[[int, list[Choice], str], None],
    ) -> None:
        """`on_loss` takes over what the worker leaves unfinished."""
        self.failure: str | None = None
        self.throughput = Throughput()
        self.num_reports = 0
        self.label = label  # for the log
        self._weight_version = weight_version  # which changes between two events
        self._replica = replica
        self._observers = observers
        self._on_loss = on_loss
        self._process = process
        self._has_sent_vocabulary = False
        # Nothing is added to the next three once `failure` is set. A finalizer may fail the client
        # on a thread that holds the lock already.
        self._lock = threading.RLock()
        self._running: dict[int, Choice] = {}
        self.foreground: Counter[str] = Counter()  # of those, by tenant, but for `BACKGROUND`
        self._count_lock = threading.Lock()
        self._calls: deque[Future[Reply]] = deque()  # in the order of their commands
        self._commands: SimpleQueue[Command | None] = SimpleQueue()  # safe to fill in a finalizer
        self._writer = threading.Thread(target=self._write, name="sapwood-writer", daemon=True)
        self._writer.start()
        self._reader = threading.Thread(target=self._read, name="sapwood-reader", daemon=True)
        self._reader.start()

    @property
    def num_unfinished(self) -> int:
        return len(self._running)

    @property
    def num_foreground(self) -> int:
        return sum(list(self.foreground.values()))  # a copy, since another thread may add a tenant

    def num_ahead_of(self, choice: Choice) -> int:
        return self.num_unfinished if choice.request.priority == BACKGROUND else self.num_foreground

    def submit(self, choices: list[Choice]) -> bool:
        """Takes one job's, unless the worker has gone."""
        job, running = choices[0].job, {choice.request.id: choice for choice in choices}
        with self._lock:
            if self.failure:
                return False
            if not self._running:
                self.throughput.restart()
            for observer, choice in itertools.product(self._observers, choices):
                observer.began(choice.request.id, job, choice.index, self._replica)
            self._running.update(running)
            self._count(choices[0], len(choices))
            if job.vocabulary and not self._has_sent_vocabulary:
                self._commands.put(job.vocabulary)
                self._has_sent_vocabulary = True
            self._commands.put(Submit([choice.request for choice in choices]))
        return True

    def abort(self, request_ids: Iterable[int]) -> None:
        """Takes no lock: the collector may call it on any thread, at any point."""
        choices = list(filter(None, map(self._running.get, request_ids)))
        for choice in choices:
            choice.may_retry = False
        if choices:
            self._commands.put(Abort([choice.request.id for choice in choices]))

    @property
    def choices(self) -> list[Choice]:
        return list(self._running.copy().values())

    def ask(self, call: Call) -> Future[Reply]:
        """The future raises WorkerError if the worker goes before it answers."""
        future: Future[Reply] = Future()
        future.set_running_or_notify_cancel()  # the answer will come, wanted or not
        with self._lock:
            if self.failure:
                future.set_exception(WorkerError(self.failure))
            else:
                self._calls.append(future)
                self._commands.put(call)
        return future

    def close(self, reason: str) -> None:
        self._set_failure(reason)
        self._process.stop()

    def kill(self, reason: str) -> None:
        if self._set_failure(reason):
            logger.error("%s%s", self.label, reason)
        self._process.kill()

    def wait_until_gone(self, timeout_s: float | None = None) -> bool:
        """Returns whether the worker has ended, and everyone who waited on it has been told."""
        self._reader.join(timeout_s)
        return not self._reader.is_alive()

    def _count(self, choice: Choice, change: int) -> None:
        if choice.request.priority != BACKGROUND:
            with self._count_lock:
                self.foreground[choice.job.options.tenant] += change

    def _set_failure(self, reason: str) -> bool:
        """Returns whether this is the first."""
        with self._lock:
            is_first = self.failure is None
            self.failure = self.failure or reason
        return is_first

    def _write(self) -> None:
        try:
            while command := self._commands.get():
                self._process.channel.send_some(itertools.chain([command], self._queued()))
        except OSError:
            pass  # the reader finds out why
        except Exception:
            logger.exception("cannot send to the worker")
            self.close("the engine failed to send to its worker")

    def _queued(self) -> Iterator[Command]:
        while not self._commands.empty():
            if (command := self._commands.get()) is None:
                self._commands.put(None)  # for `_write`, which it ends
                return
            yield command

    def _read(self) -> None:
        try:
            reason = self._read_reports()
        except (EOFError, OSError):
            reason = self.failure or self._process.describe_exit()
        except Exception:
            logger.exception("cannot read from the worker")
            reason = "the engine failed to read from its worker"
        if self._set_failure(reason):
            logger.error("%s%s", self.label, reason)
        self._fail_everything(self.failure or reason)
        self._commands.put(None)
        self._process.stop()
        self._writer.join()
        self._process.channel.connection.close()

    def _read_reports(self) -> str:
        """Returns why the worker gave up."""
        channel = self._process.channel
        while True:
            waiters: list[Waiter] = []
            try:
                # When behind, catch up before waking anyone: callers then get fewer, longer deltas.
                for _ in range(_MAX_REPORTS_PER_WAKE):
                    report: Events | Reply | Failed = channel.receive(_REPORT)
                    self.num_reports += 1
                    if isinstance(report, Failed):
                        return f"the worker failed: {report.message}"
                    if isinstance(report, Events):
                        self._deliver(report.events, waiters)
                    else:
                        self._calls.popleft().set_result(report)
                    if not waiters or not channel.has_message():
                        break
            finally:
                wake(waiters)

    def _deliver(self, events: list[Event], waiters: list[Waiter]) -> None:
        self.throughput.count(sum([len(event.token_ids) for event in events]))
        taken: dict[int, list[Event]] = {}  # by request id: a draft gives one several
        version = self._weight_version()
        for event in events:
            choice = self._running.get(event.request_id)
            if choice is None:  # it ran on past a stop string
                continue
            mailbox = choice.mailbox
            choice.weight_version = version
            taken.setdefault(event.request_id, []).append(event)
            with mailbox.lock:
                if not choice.add(event):
                    continue
                if choice.finish:
                    del self._running[event.request_id]
                    self._count(choice, -1)
                    last = [taken.pop(event.request_id)]
                    for observer in self._observers:
                        observer.stepped(last)
                        observer.ended(event.request_id, choice.finish)
                    if not event.finish:  # queued before the caller can ask for a flush
                        self._commands.put(Abort([event.request_id]))
                if waiter := mailbox.post(choice):
                    waiters.append(waiter)
        for observer in self._observers:
            observer.stepped(taken.values())

    def _fail_everything(self, reason: str) -> None:
        choices = list(self._running.values())
        for observer, request_id in itertools.product(self._observers, self._running):
            observer.ended(request_id, "error")
        self._running.clear()
        self.foreground.clear()
        self._on_loss(self._replica, choices, reason)
        while self._calls:
            self._calls.popleft().set_exception(WorkerError(reason))
