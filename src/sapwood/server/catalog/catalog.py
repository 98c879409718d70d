"""Finds the model that a request names, and holds it for that request."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from http import HTTPStatus

from starlette.exceptions import HTTPException

from sapwood.engine.adapters import LATEST, UNNAMED
from sapwood.engine.core import Core
from sapwood.engine.replicas.observer import Observer
from sapwood.engine.replicas.supervisor import QueueFullError
from sapwood.protocol.errors import RequestError, StartupError, shown
from sapwood.protocol.footprint import Purpose
from sapwood.protocol.settings import ModelSettings, ServerSettings
from sapwood.server.catalog.model import Hold, HostedModel
from sapwood.server.catalog.residency import Residency

logger = logging.getLogger(__name__)

MAX_MODELS = 64
USUAL_IDLE_S = 1800.0  # of one of several models
# What does a route's work, if the server has no model that is meant for it.
_STAND_INS: dict[Purpose, Purpose] = {"rerank": "embed", "classify": "rerank"}


class Catalog:
    """A server's only model is loaded at the start, and answers to any name."""

    def __init__(self, server: ServerSettings, models: Sequence[ModelSettings]) -> None:
        """Raises StartupError."""
        self.is_lone = len(models) == 1
        self.models = [HostedModel(each, server, self._idle_s(each)) for each in models]
        self.residency = Residency(self.models, server.max_memory_gb)
        self.residency.on_load.append(lambda *_: self.limit_queues(self._max_queued))
        self._max_queued: int | None = server.max_queued_requests
        if len(models) > MAX_MODELS:
            raise StartupError(f"a server takes at most {MAX_MODELS} models")
        if not self.is_lone and any(each.nnodes > 1 for each in models):
            raise StartupError("--nnodes: a model on several machines needs a server of its own")
        names = Counter(name for each in self.models for name in (each.name, *each.adapter_names))
        for name in (name for name, count in names.items() if count > 1 and not self.is_lone):
            raise StartupError(f"two models or adapters are called {name}: see served_model_name")
        # Whether its one model is loaded for as long as the server runs.
        self.is_fixed = self.is_lone and self.models[0].idle_s == math.inf
        self._is_measured = not self.is_fixed or bool(server.max_memory_gb)

    def open(self) -> None:
        """Blocks, outside any event loop. Raises StartupError if no model could serve."""
        if self._is_measured:
            logger.info("Measuring %s", ", ".join(each.name for each in self.models))
            asyncio.run(self.residency.survey(self.models))
            if all(each.state == "failed" for each in self.models):
                raise StartupError(self.models[0].failure)
        if self.is_lone:
            logger.info("Loading %s", self.models[0].settings.model_path)
            self.models[0].take(self.models[0].start())

    def shutdown(self) -> None:
        for core in self.cores:
            core.shutdown()

    @property
    def cores(self) -> list[Core]:
        """Of the models that are loaded."""
        return [each.core for each in self.models if each.core]

    def observe(self, observer_for: Callable[[HostedModel, Core], Observer]) -> None:
        """Gives each model an observer, whenever it is loaded."""
        self.residency.on_load.append(
            lambda model, core: core.supervisor.observers.append(observer_for(model, core))
        )

    def limit_queues(self, max_queued: int | None) -> None:
        self._max_queued = max_queued
        for core in self.cores:
            core.supervisor.max_queued = max_queued

    def find(self, name: str | None = None, purpose: Purpose = "generate") -> HostedModel:
        """Without a name, the first that is meant for that. The model's adapters judge the rest."""
        if self.is_lone:
            return self.models[0]
        if name is None or (name in UNNAMED and not any(self._called(name))):
            wanted = purpose, _STAND_INS.get(purpose)
            known = [(each, each.outline.purpose) for each in self.models if each.outline]
            suited = (each for kind in wanted for each, own in known if own == kind)
            return next(suited, self.models[0])
        for spelling in name, name.removesuffix(LATEST), name.rpartition(":")[0]:
            if found := next(self._called(spelling), None):
                _, colon, tag = name.removeprefix(spelling).partition(":")
                if not colon or colon + tag == LATEST or tag in found.adapter_names:
                    return found
        choices = ", ".join(f"{each.name!a:.200}" for each in self.models)
        problem = f"model: {shown(name)} is not served: choose from {choices}"
        raise HTTPException(HTTPStatus.NOT_FOUND, problem)

    def check_unused(self, name: str, asker: HostedModel) -> None:
        if other := next((each for each in self._called(name) if each is not asker), None):
            raise RequestError("lora_name", f"leads to the model {other.name}: choose another")

    def hold(self, model: HostedModel) -> Hold:
        """Its caller must close it. Raises QueueFullError."""
        if self._max_queued is not None and len(model.line) >= max(1, self._max_queued):
            raise QueueFullError(
                f"too many requests wait for {model.name} to load (--max-queued-requests is "
                f"{self._max_queued}): try again shortly"
            )
        hold = model.hold()
        if not hold.core.done():
            self.residency.look()
        return hold

    @asynccontextmanager
    async def held(self, model: HostedModel) -> AsyncIterator[Core]:
        """Waits until it is loaded. Raises WorkerError if it cannot be."""
        with closing(self.hold(model)) as hold:
            yield await hold.core

    def _called(self, name: str) -> Iterator[HostedModel]:
        yield from (each for each in self.models if name == each.name)
        yield from (each for each in self.models if name in each.adapter_names)
        for each in self.models:
            if name in (each.settings.served_model_name, each.settings.model_path):
                yield each

    def _idle_s(self, settings: ModelSettings) -> float:
        if settings.idle_timeout is None:
            return math.inf if self.is_lone else USUAL_IDLE_S
        return settings.idle_timeout or math.inf
