"""The replicas as one: sends them work and calls, keeps them alike, and bounds the queue."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec

from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.generation import Generation
from sapwood.engine.replicas.client import WorkerClient
from sapwood.engine.replicas.dispatch import Dispatcher
from sapwood.engine.replicas.observer import Observer
from sapwood.engine.replicas.process import WorkerProcess
from sapwood.engine.replicas.replay_log import ReplayLog, Unrepeatable
from sapwood.engine.replicas.replica import SHUT_DOWN, Replica
from sapwood.protocol.errors import RequestError, WorkerError
from sapwood.protocol.messages import Call, Load, Reply, WorkerInfo
from sapwood.protocol.settings import ModelSettings
from sapwood.text.tokenizer import Tokenizer

Calls = Call | Callable[[int], Call]  # one for all replicas, or one for each index


class QueueFullError(WorkerError):
    """Too many requests wait already. The same one may succeed later."""


def replica_settings(settings: ModelSettings, index: int) -> ModelSettings:
    step = settings.tp_size * settings.gpu_id_step
    return settings.replace(base_gpu_id=settings.base_gpu_id + index * step)


def total_load(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*map(msgspec.structs.astuple, loads), strict=True)))


class Supervisor:
    """A lost worker is replaced if there are several replicas, or after `keep_serving`."""

    def __init__(
        self,
        settings: ModelSettings,
        workers: list[tuple[WorkerProcess, WorkerInfo]],
        tokenizer: Tokenizer | None,
        num_tenants: int,
    ) -> None:
        self.info = min((info for _, info in workers), key=lambda info: info.max_total_tokens)
        self.observers: list[Observer] = []
        self.weight_version = settings.weight_version
        self.max_queued: int | None = None  # a server sets it
        self._num_tenants = max(1, num_tenants)
        self.replay_log = ReplayLog()
        self.changing = self.replay_log.lock  # within it no replacement joins, and nothing changes
        self.dispatcher = Dispatcher(
            settings, tokenizer, self.info.max_cached_tokens, self._serving
        )
        self.replicas: list[Replica] = []
        self._has_several = settings.dp_size > 1
        self._on_give_up: Callable[[str], None] | None = None
        self._final_failure: str | None = None
        self._lock = threading.RLock()
        for index, (process, info) in enumerate(workers):
            own = replica_settings(settings, index)
            self.replicas.append(Replica(self, index, own, process, info))
        for replica in self.replicas:
            replica.start_watching()

    def keep_serving(self, on_give_up: Callable[[str], None]) -> None:
        """From now on a lost worker is replaced. `on_give_up` learns when no replica is left."""
        with self._lock:
            self._on_give_up = on_give_up
            if self._final_failure:
                on_give_up(self._final_failure)

    @property
    def failure(self) -> str | None:
        """Why no worker serves just now."""
        failures = [replica.failure for replica in self.replicas]
        return self._final_failure or (failures[0] if all(failures) else None)

    @property
    def is_gone(self) -> bool:
        """Whether no worker will ever serve again."""
        return bool(self._final_failure or (self.failure and not self._restarts))

    @property
    def tokens_per_s(self) -> float:
        """Of the replicas that are busy, or else of the latest work of each."""
        clients = [replica.client for replica in self.replicas]
        busy = [client for client in clients if client.num_unfinished]
        return sum(client.throughput.tokens_per_s for client in busy or clients)

    @property
    def num_tokens(self) -> int:
        """Generated so far."""
        return sum(replica.num_tokens for replica in self.replicas)

    @property
    def num_unfinished(self) -> int:
        return sum(replica.client.num_unfinished for replica in self.replicas)

    def check_room(self, tenant: str) -> None:
        """A job is taken whole if there is any room, so that no size of job is refused for ever.

        Others cannot take a tenant's equal share of the room.
        """
        max_queued = self.max_queued
        serving = [replica for replica in self.replicas if not replica.failure]
        room = sum(each.info.max_running_requests - each.client.num_foreground for each in serving)
        if max_queued is None or not serving or room + max_queued > 0:
            return
        num_own = sum(each.client.foreground[tenant] for each in serving)
        if num_own >= max_queued // self._num_tenants:
            raise QueueFullError(
                f"the queue is full (--max-queued-requests is {max_queued}): try again shortly"
            )

    def submit(self, job: Job, owner: object) -> Generation:
        self.check_room(job.options.tenant)
        return self.dispatcher.submit(job, owner)

    def call(self, calls: Calls) -> Any:
        """Runs on every replica that serves, and gives the first one's value."""
        return next(iter(self.call_each(calls).values()))

    def call_each(self, calls: Calls) -> dict[int, Any]:
        """The values by replica. Raises RequestError if any refuses: its worker is well."""
        replies = self._ask(self._serving(), calls)
        for index, reply in replies.items():
            if reply.error is not None:
                raise RequestError(_call_for(index, calls).method, reply.error)
        return {index: reply.value for index, reply in replies.items()}

    def change(self, calls: Calls, key: str, *, replay: Call | Unrepeatable | None) -> Any:
        """`call`, for one that leaves a worker changed. Unless all refuse, all end up alike.

        A replacement catches up with `replay`, which supersedes the last one under that `key`.
        """
        with self.changing:
            clients = self._serving()
            replies = self._ask(clients, calls)
            values = [reply.value for reply in replies.values() if reply.error is None]
            if values:
                self.replay_log.record(key, replay)
            for index, reply in replies.items():
                if reply.error is None:
                    continue
                method = _call_for(index, calls).method
                if not values:
                    raise RequestError(method, reply.error)
                clients[index].kill(f"the worker failed at {method}, unlike others: {reply.error}")
        return values[0]

    def loads(self) -> dict[int, Load]:
        values = self.call_each(Call("load"))
        return {index: msgspec.convert(value, Load) for index, value in values.items()}

    async def recent_load(self, wait_s: float = 1.0) -> Load | None:
        """The total now, with the last seen of any worker that takes longer. None if all went."""

        async def of(replica: Replica) -> Load | None:
            with suppress(WorkerError, TimeoutError):
                answer = asyncio.wrap_future(replica.client.ask(Call("load")))
                return msgspec.convert((await asyncio.wait_for(answer, wait_s)).value, Load)
            return replica.latest_load

        loads = [load for load in await asyncio.gather(*map(of, self.replicas)) if load]
        return total_load(loads) if loads else None

    def close(self, reason: str = SHUT_DOWN) -> None:
        if self.replicas[0].process.is_inherited:
            return
        self._final_failure = self._final_failure or reason
        for replica in self.replicas:  # all first, or one would be given another's requests
            replica.end(reason)
        for replica in self.replicas:
            replica.stop()

    def connect(self, index: int, process: WorkerProcess) -> WorkerClient:
        label = f"Replica {index}: " * self._has_several
        return WorkerClient(
            process,
            index,
            label,
            lambda: self.weight_version,
            self.observers,
            self.dispatcher.rescue,
        )

    def review(self) -> None:
        """Gives up for good if no replica serves, and none can again."""
        with self._lock:
            if self._final_failure or not (reason := self.failure):
                return
            if self._restarts and (obstacle := self.replay_log.obstacle):
                reason += f", and cannot be replaced, since {obstacle}"
            elif self._restarts and not all(each.final_failure for each in self.replicas):
                return
            self._final_failure = reason
            if self._on_give_up:
                self._on_give_up(reason)
        self.close(reason)

    @property
    def _restarts(self) -> bool:
        return self._on_give_up is not None or len(self.replicas) > 1

    def _serving(self) -> dict[int, WorkerClient]:
        if self.replicas[0].process.is_inherited:
            raise WorkerError("an engine does not survive a fork: start one in this process")
        clients = {each.index: each.client for each in self.replicas if not each.failure}
        if not clients:
            raise WorkerError(self.failure or "the worker was lost")
        return clients

    def _ask(self, clients: dict[int, WorkerClient], calls: Calls) -> dict[int, Reply]:
        """All are asked before any is awaited, since they may wait for each other.

        Those that are lost meanwhile are left out, unless all are.
        """
        answers: dict[int, Future[Reply]] = {
            index: client.ask(_call_for(index, calls)) for index, client in clients.items()
        }
        answered = [index for index, answer in answers.items() if not answer.exception()]
        return {index: answers[index].result() for index in answered or answers}


def _call_for(index: int, calls: Calls) -> Call:
    return calls if isinstance(calls, Call) else calls(index)
