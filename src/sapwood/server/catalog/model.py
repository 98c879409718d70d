"""One of a server's models, whether or not it is loaded. It belongs to the event loop."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from sapwood.engine.adapters import LoadAdapter, UnloadAdapter
from sapwood.engine.core import Core
from sapwood.engine.inputs.sessions import SessionsByTenant
from sapwood.models.adapters.config import named_paths
from sapwood.protocol.errors import RequestError, StartupError, WorkerError
from sapwood.protocol.footprint import Footprint, Outline, Share, purpose_of
from sapwood.protocol.settings import ModelSettings, ServerSettings
from sapwood.server.trial import warm_up

T = TypeVar("T")

State = Literal["unloaded", "downloading", "waiting", "loading", "loaded", "unloading", "failed"]


class Hold:
    """A caller's place in a model's line, and then its claim to the loaded model."""

    def __init__(self, model: "HostedModel", is_use: bool) -> None:
        self.core: asyncio.Future[Core] = asyncio.get_running_loop().create_future()
        self._model, self._is_use = model, is_use

    def close(self) -> None:
        self._model.line.pop(self, None)
        self._model.holds.discard(self)
        if self._is_use:
            self._model.used_s = time.monotonic()


class HostedModel:
    def __init__(self, settings: ModelSettings, server: ServerSettings, idle_s: float) -> None:
        self.settings = settings
        self.state: State = "unloaded"
        self.core: Core | None = None  # while it is loaded
        self.outline: Outline | None = None  # these three, once it has been surveyed
        self.footprint: Footprint | None = None
        self.share: Share | None = None
        self.devices: list[str] = []  # and these two, while it takes memory
        self.rank_bytes = 0
        self.line: dict[Hold, None] = {}  # oldest first
        self.holds: set[Hold] = set()
        self.is_closing = False  # it is to give way, so new callers join the line
        self.usual_idle_s = self.idle_s = idle_s  # after which it is unloaded
        self.used_s = self.loaded_s = self.load_time_s = 0.0
        self.num_loads = self.num_failures = 0  # the latter in a row
        self.failure, self.retry_s = "", 0.0
        self._warms_up = not server.skip_server_warmup
        self._num_tenants = len(server.api_key)
        # What callers have added outlasts the workers.
        self._sessions = SessionsByTenant(self._num_tenants)
        self._adapters: list[LoadAdapter] | None = None
        self._companions: dict[Callable[[Core], Any], Any] = {}

    @property
    def name(self) -> str:
        return self.core.adapters.base_name if self.core else self.settings.served_model_name

    @property
    def adapter_names(self) -> list[str]:
        if self.core:
            return [*self.core.adapters.names]
        if self._adapters is None:
            return [name for name, _ in named_paths(self.settings)]
        return [each.lora_name for each in self._adapters]

    @property
    def memory_bytes(self) -> int:
        """That it may take, on all its devices."""
        if self.core and not self.devices:
            return self.core.info.memory_bytes * self.settings.tp_size * self.settings.dp_size
        return self.rank_bytes * len(self.devices)

    @property
    def has_unheld_work(self) -> bool:
        """Streams and background responses outlast their holds."""
        return bool(self.core and not self.holds and self.core.supervisor.num_unfinished)

    @property
    def is_busy(self) -> bool:
        return bool(self.holds) or self.has_unheld_work

    @property
    def can_serve(self) -> bool:
        """Whether a request would be run, or at least have the model tried again."""
        return not self.core.failure if self.core else time.monotonic() >= self.retry_s

    @property
    def is_pinned(self) -> bool:
        """Whether an administrator has changed what a new worker would not have."""
        changes = self.core.supervisor.replay_log.changes if self.core else {}
        return self.is_updated or bool(changes.keys() - {"adapters"})

    @property
    def is_updated(self) -> bool:
        """Whether it is pinned for good, whereas a pause or a release ends."""
        if not self.core:
            return False
        is_relabelled = self.core.supervisor.weight_version != self.settings.weight_version
        return is_relabelled or "weights" in self.core.supervisor.replay_log.changes

    def companion(self, kind: Callable[[Core], T]) -> T:
        """The loaded model's one object of that kind, which goes when it is unloaded."""
        assert self.core is not None
        if kind not in self._companions:
            self._companions[kind] = kind(self.core)
        found: T = self._companions[kind]
        return found

    def hold(self, *, is_use: bool = True) -> Hold:
        """A probe is no use: it is let in even now that the model is closing, and must be brief."""
        self.line[hold := Hold(self, is_use)] = None
        if self.core and not (is_use and self.is_closing):
            self._grant(hold)
        return hold

    def admit(self) -> None:
        for hold in [*self.line]:
            self._grant(hold)

    def refuse(self, reason: str) -> None:
        line, self.line = self.line, {}
        for hold in line:
            if not hold.core.done():
                hold.core.set_exception(WorkerError(reason))

    def start(self) -> Core:
        """Blocks, on any thread. Raises StartupError."""
        core = Core(self.settings.replace(share=self.share), self._num_tenants, self._sessions)
        try:
            self._restore_adapters(core)
            if self._warms_up:
                warm_up(core)
        except BaseException:
            core.shutdown()
            raise
        return core

    def take(self, core: Core) -> None:
        info = core.info
        self.core, self.state = core, "loaded"
        self.outline = Outline(
            purpose_of(info.task, info.labels, info.recipe),
            info.model_type,
            info.num_parameters,
            info.hidden_size,
            info.recipe.longest(info.max_request_tokens),
            reads_images=core.media is not None,
            quantization=info.quantization,
        )
        self.used_s = self.loaded_s = time.monotonic()
        self.num_loads += 1

    def let_go(self) -> Core:
        """Its memory is free only once the core has been shut down."""
        core = self.core
        assert core is not None
        self._adapters = core.adapters.listed()
        self.core, self.state, self.is_closing = None, "unloading", False
        self.idle_s = self.usual_idle_s
        self._companions = {}
        return core

    def _grant(self, hold: Hold) -> None:
        assert self.core is not None
        del self.line[hold]
        if not hold.core.done():  # its caller may have been cancelled
            self.holds.add(hold)
            hold.core.set_result(self.core)

    def _restore_adapters(self, core: Core) -> None:
        if self._adapters is None:
            return
        at_start = core.adapters.listed()
        try:
            for each in (each for each in at_start if each not in self._adapters):
                core.adapters.unload(UnloadAdapter(each.lora_name))
            for each in (each for each in self._adapters if each not in at_start):
                core.adapters.load(each)
        except RequestError as error:
            self._adapters.remove(each)  # so that the next try can succeed
            raise StartupError(f"the adapter {each.lora_name} is lost: {error.problem}") from None
