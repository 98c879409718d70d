"""Talks to a ready worker on behalf of any number of threads and event loops."""

import asyncio
import contextlib
import itertools
import logging
import random
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from sapwood.engine.choice import Choice
from sapwood.engine.delta import Finish
from sapwood.engine.generation import Generation, Mailbox, Waiter
from sapwood.engine.job import BACKGROUND, Job, Prompt
from sapwood.engine.observer import Observer
from sapwood.engine.process import WorkerProcess
from sapwood.engine.throughput import Throughput
from sapwood.protocol.errors import RequestError, WorkerError
from sapwood.protocol.messages import Abort, Call, Command, Event, Events, Failed, Reply, Submit
from sapwood.protocol.request import Request
from sapwood.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_REQUESTS_PER_SUBMIT = 512  # the worker starts on a large job while the rest is still being built
_MAX_REPORTS_PER_WAKE = 32
_REPORT = Events | Reply | Failed


class WorkerClient:
    """One thread writes, since the worker reads only between steps. Another never stops reading."""

    def __init__(
        self,
        process: WorkerProcess,
        tokenizer: Tokenizer | None,
        random_seed: int | None,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.failure: str | None = None
        self.throughput = Throughput()
        self.num_reports = 0
        self._observers = observers
        self._process = process
        self._tokenizer = tokenizer
        self._seeds = random.Random(None if random_seed is None else random_seed % 2**64)
        self._request_ids = itertools.count()
        self._has_sent_vocabulary = False
        # Nothing is added to the next three once `failure` is set. A finalizer may fail the client
        # on a thread that holds the lock already.
        self._lock = threading.RLock()
        self._running: dict[int, tuple[Choice, Mailbox]] = {}
        self._background: set[int] = set()  # those of them that give way to all others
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
    def num_background(self) -> int:
        return len(self._background)

    def submit(self, job: Job, owner: object) -> Generation:
        """The generation keeps `owner` alive."""
        self._check_alive()
        mailbox = Mailbox(job.num_choices)
        request_ids: list[int] = []
        generation = Generation(mailbox, lambda: self._abort(request_ids), owner)
        try:
            batch: list[tuple[Request, Choice]] = []
            for place, prompt in enumerate(job.prompts):
                choices = [Choice(job, place * job.n + j, self._tokenizer) for j in range(job.n)]
                if not choices[0].finish:
                    requests = self._requests(prompt)
                    request_ids += (request.id for request in requests)
                    batch += zip(requests, choices, strict=True)
                else:
                    _post_finished(choices, mailbox)
                if len(batch) >= _REQUESTS_PER_SUBMIT:
                    self._send(job, batch, mailbox)
                    batch = []
            if batch:
                self._send(job, batch, mailbox)
        except BaseException:  # such as Ctrl-C halfway through a large job
            generation.close()
            raise
        return generation

    def abort(self, rid_prefix: str) -> None:
        self._check_alive()
        with self._lock:  # or the abort could overtake a request that is being submitted
            running = self._running.copy().items()
        self._abort(id_ for id_, (choice, _) in running if choice.rid.startswith(rid_prefix))

    def ask(self, call: Call) -> Future[Reply]:
        future: Future[Reply] = Future()
        future.set_running_or_notify_cancel()  # the answer will come, wanted or not
        with self._lock:
            self._check_alive()
            self._calls.append(future)
            self._commands.put(call)
        return future

    def call(self, call: Call) -> Any:
        reply = self.ask(call).result()
        if reply.error is not None:  # asked at the wrong time: the worker is well
            raise RequestError(call.method, reply.error)
        return reply.value

    def close(self) -> None:
        if not self._process.is_inherited:
            self._set_failure("the engine has been shut down")
            self._process.stop()

    def kill(self, reason: str) -> None:
        if self._set_failure(reason):
            logger.error("%s", reason)
        self._process.kill()

    def wait_until_gone(self, timeout_s: float | None = None) -> bool:
        """Returns whether the worker has ended, and everyone who waited on it has been told."""
        self._reader.join(timeout_s)
        return not self._reader.is_alive()

    def _check_alive(self) -> None:
        if self.failure:
            raise WorkerError(self.failure)
        if self._process.is_inherited:
            raise WorkerError("an engine does not survive a fork: start one in this process")

    def _set_failure(self, reason: str) -> bool:
        """Returns whether this is the first."""
        with self._lock:
            is_first = self.failure is None
            self.failure = self.failure or reason
        return is_first

    def _requests(self, prompt: Prompt) -> list[Request]:
        seed = prompt.params.seed
        return prompt.requests(
            self._request_ids, self._seeds.getrandbits(63) if seed is None else seed
        )

    def _send(self, job: Job, batch: list[tuple[Request, Choice]], mailbox: Mailbox) -> None:
        with self._lock:
            self._check_alive()
            if not self._running:
                self.throughput.restart()
            for observer in self._observers:
                for request, choice in batch:
                    observer.began(request.id, job, choice.index)
            self._running.update({request.id: (choice, mailbox) for request, choice in batch})
            if job.prompts[0].priority == BACKGROUND:
                self._background.update(request.id for request, _ in batch)
            if job.vocabulary and not self._has_sent_vocabulary:
                self._commands.put(job.vocabulary)
                self._has_sent_vocabulary = True
            self._commands.put(Submit([request for request, _ in batch]))

    def _abort(self, request_ids: Iterable[int]) -> None:
        """Takes no lock: the collector may call it on any thread, at any point."""
        if running := [request_id for request_id in request_ids if request_id in self._running]:
            self._commands.put(Abort(running))

    def _write(self) -> None:
        try:
            while command := self._commands.get():
                self._process.channel.send(command)
        except OSError:
            pass  # the reader finds out why
        except Exception:
            logger.exception("cannot send to the worker")
            self._set_failure("the engine failed to send to its worker")
            self._process.stop()

    def _read(self) -> None:
        try:
            reason = self._read_reports()
        except (EOFError, OSError):
            reason = self.failure or self._process.describe_exit()
        except Exception:
            logger.exception("cannot read from the worker")
            reason = "the engine failed to read from its worker"
        if self._set_failure(reason):
            logger.error("%s", reason)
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
                _wake(waiters)

    def _deliver(self, events: list[Event], waiters: list[Waiter]) -> None:
        self.throughput.count(sum([len(event.token_ids) for event in events]))
        for observer in self._observers:
            observer.stepped(events)
        for event in events:
            entry = self._running.get(event.request_id)
            if entry is None:  # it ran on past a stop string
                continue
            choice, mailbox = entry
            with mailbox.lock:
                if not choice.add(event):
                    continue
                if choice.finish:
                    del self._running[event.request_id]
                    self._background.discard(event.request_id)
                    for observer in self._observers:
                        observer.ended(event.request_id, choice.finish)
                    if not event.finish:  # queued before the caller can ask for a flush
                        self._commands.put(Abort([event.request_id]))
                if waiter := mailbox.post(choice):
                    waiters.append(waiter)

    def _fail_everything(self, reason: str) -> None:
        mailboxes = {mailbox for _, mailbox in self._running.values()}
        for observer, request_id in itertools.product(self._observers, self._running):
            observer.ended(request_id, Finish("abort", message=reason, status_code=503))
        self._running.clear()
        self._background.clear()
        _wake([waiter for mailbox in mailboxes if (waiter := mailbox.fail(reason))])
        while self._calls:
            self._calls.popleft().set_exception(WorkerError(reason))


def _post_finished(choices: list[Choice], mailbox: Mailbox) -> None:
    with mailbox.lock:
        for choice in choices:
            mailbox.post(choice)


def _wake(waiters: list[Waiter]) -> None:
    """Crosses to each event loop once, however many of its streams have news."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        else:
            by_loop[waiter.get_loop()].append(waiter)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():  # else cancelled
            future.set_result(None)
