"""Loads models as they are asked for, and unloads them. It belongs to the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from sapwood.engine.core import Core
from sapwood.protocol.errors import StartupError, WorkerError
from sapwood.protocol.footprint import Room
from sapwood.protocol.messages import Failed
from sapwood.server.catalog import errands
from sapwood.server.catalog.model import HostedModel
from sapwood.server.catalog.shares import shares_of
from sapwood.server.catalog.turns import moves_for

logger = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 5.0, 300.0  # the wait doubles with each failure in a row
_LOOK_S = 0.1
_STOPPING = "the server is shutting down: try again"
_GIB = 1 << 30


class Residency:
    def __init__(self, models: list[HostedModel], max_gb: float | None) -> None:
        self.on_load: list[Callable[[HostedModel, Core], None]] = []  # before any caller has it
        # Once this is set, a lost worker is replaced. It learns when that has failed for good.
        self.on_give_up: Callable[[str], None] | None = None
        self.capacity: dict[str, int] = {}  # by device, in bytes
        self._models = models
        self._max_bytes = int(max_gb * _GIB) if max_gb else None
        self._waiting: list[HostedModel] = []  # for memory, oldest first
        self._pulled: set[HostedModel] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False

    async def survey(self, models: list[HostedModel]) -> None:
        """Finds what they need, and so every model's share. One that cannot start has failed."""
        room = Room(self.capacity, self._max_bytes)
        surveys = await errands.survey([each.settings for each in models], room)
        for model, found in zip(models, surveys, strict=True):
            if isinstance(found, Failed):
                self._fail(model, found.message)
                continue
            model.outline, model.footprint = found.outline, found.footprint
            model.settings = model.settings.replace(
                context_length=found.context_length, commits=found.commits
            )
            self.capacity = found.capacity | self.capacity
        known = {each: each.footprint for each in self._models if each.footprint}
        for model, share in zip(known, shares_of([*known.values()], self.capacity), strict=True):
            model.share = share

    def start(self) -> None:
        for model in self._models:
            if model.core:
                self._welcome(model, model.core)
        self._spawn(self._keep_looking())

    async def stop(self) -> None:
        """Nothing loads or unloads from now on."""
        self._is_stopping = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.look()

    def look(self) -> None:
        """Moves every model on as far as it can go now."""
        now_s = time.monotonic()
        if self._is_stopping:
            for model in self._models:
                model.refuse(_STOPPING)
            return
        for model in self._models:
            self._review(model, now_s)
        moves = moves_for(self._waiting, self._models, self.capacity, now_s)
        for model in moves.refusals:
            model.refuse(
                f"{model.name} has no room: its memory is held by a model whose weights were "
                "updated, and which so cannot give way"
            )
        for model in moves.unloads:
            self._unload(model, "to make room")
        for model in moves.loads:
            assert model.footprint and model.share
            self._waiting.remove(model)
            model.state, model.loaded_s = "loading", now_s
            model.devices, model.rank_bytes = model.footprint.devices, model.share.own_bytes
            self._spawn(self._load(model))
        for model in self._models:
            model.is_closing = model in moves.closes
            if model.core and not model.is_closing:
                model.admit()

    def _review(self, model: HostedModel, now_s: float) -> None:
        match model.state:
            case "failed" if model.line and now_s < model.retry_s:
                model.refuse(_refusal(model))
            case "unloaded" | "failed" if model.line:
                model.state = "downloading"
                self._spawn(self._prepare(model))
            case "waiting" if not model.line:
                self._waiting.remove(model)
                model.state = "unloaded"
            case "loaded" if model.core and model.core.supervisor.is_gone:
                if len(self._models) > 1:  # or else the server ends
                    self._unload(model, "after its workers failed", model.core.failure)
            case "loaded" if model.has_unheld_work:
                model.used_s = now_s
            case "loaded" if not (model.holds or model.line or model.is_pinned):
                if now_s - model.used_s >= model.idle_s:
                    self._unload(model, "since it is idle")

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            self.look()

    async def _prepare(self, model: HostedModel) -> None:
        """No other model gives way until this one's files are here."""
        try:
            if model.footprint is None:
                await self.survey([model])
                if model.footprint is None:
                    return
            if model not in self._pulled:
                await errands.pull(model.settings)
                self._pulled.add(model)
        except (StartupError, OSError) as error:
            self._fail(model, str(error))
            return
        model.state = "waiting"
        self._waiting.append(model)
        self.look()

    async def _load(self, model: HostedModel) -> None:
        began_s = time.monotonic()
        logger.info("Loading %s, in %.1f GiB", model.name, model.memory_bytes / _GIB)
        try:
            core = await asyncio.wrap_future(_in_daemon(model.start))
        except Exception as error:
            if not isinstance(error, StartupError | WorkerError | OSError):
                logger.exception("Failed to load %s", model.name)
            model.devices = []
            self._pulled.discard(model)
            self._fail(model, str(error))
        else:
            model.take(core)
            model.load_time_s = model.loaded_s - began_s
            logger.info("Loaded %s after %.1f s", model.name, model.load_time_s)
            self._welcome(model, core)
            model.admit()
        self.look()

    def _welcome(self, model: HostedModel, core: Core) -> None:
        if self.on_give_up:
            core.supervisor.keep_serving(self.on_give_up)
        for notify in self.on_load:
            notify(model, core)

    def _unload(self, model: HostedModel, why: str, failure: str | None = None) -> None:
        logger.info("Unloading %s, %s", model.name, why)
        core = model.let_go()

        async def finish() -> None:
            await asyncio.to_thread(core.shutdown)  # in which the cache's stores get what is due
            model.state, model.devices = "unloaded", []
            if failure:
                self._fail(model, failure)
            else:
                model.num_failures = 0
            self.look()

        self._spawn(finish())

    def _fail(self, model: HostedModel, reason: str) -> None:
        wait_s = min(LAST_RETRY_S, FIRST_RETRY_S * 2 ** min(model.num_failures, 16))
        model.state, model.failure, model.retry_s = "failed", reason, time.monotonic() + wait_s
        model.num_failures += 1
        logger.error("Cannot serve %s: %s", model.name, reason)
        model.refuse(_refusal(model))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _refusal(model: HostedModel) -> str:
    wait_s = max(1, round(model.retry_s - time.monotonic()))
    return f"{model.name} has failed, and can be tried again in {wait_s} s: {model.failure}"


def _in_daemon(start: Callable[[], Core]) -> Future[Core]:
    """A server that stops does not wait for a load. Its worker ends with the process."""
    future: Future[Core] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(start())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="sapwood-load", daemon=True).start()
    return future
