"""The adapters that requests may name."""

import itertools
from collections.abc import KeysView
from typing import Annotated, Any
from weakref import WeakSet

from msgspec import Meta, Struct

from sapwood.engine.replicas.supervisor import Supervisor
from sapwood.models.adapters.config import find_adapter, named_paths
from sapwood.protocol.adapters import Adapter
from sapwood.protocol.errors import RequestError, StartupError, shown
from sapwood.protocol.messages import Call
from sapwood.protocol.schema import convert, doc, is_set
from sapwood.protocol.settings import ModelSettings

MAX_LOADED = 1024  # unless --max-loaded-loras says otherwise

UNNAMED = ("", "default")  # what clients send as `model` when they have no name to give
LATEST = ":latest"  # the tag that Ollama's clients add to a name
_MAX_LISTED = 8
_NO_ROOM = "needs the flag --lora-paths or --enable-lora"


_Name = Annotated[str, Meta(min_length=1, max_length=4096)]  # a path may serve as a name


class UnloadAdapter(Struct):
    lora_name: _Name


class LoadAdapter(UnloadAdapter):
    lora_path: Annotated[_Name, doc("A PEFT folder or GGUF file on the server, or a hub id.")]
    pinned: Annotated[bool, doc("Once on the device, it is never swapped out.")] = False


class AdapterOutcome(dict[str, Any]):
    """`success`, `error_message` and `loaded_adapters`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class AdapterRegistry:
    """Unloading takes a name away at once, and the weights only when no job needs them.

    A job holds its `Adapter`, from its check to its end. So nothing that was accepted is refused
    or changed later, and unloading never waits.
    """

    def __init__(self, settings: ModelSettings, supervisor: Supervisor) -> None:
        """Loads those of --lora-paths. Raises StartupError."""
        self._settings = settings
        self.base_name = settings.served_model_name
        self._base_names = {settings.served_model_name, settings.model_path}  # replaced whole
        self._supervisor = supervisor
        self._ids = itertools.count(1)
        self._by_name: dict[str, Adapter] = {}  # replaced whole, so that readers need no lock
        self._pinned: set[int] = set()
        self._held: WeakSet[Adapter] = WeakSet()  # by a name or by a job
        for name, path in named_paths(settings):
            try:
                self.load(convert({"lora_name": name, "lora_path": path}, LoadAdapter))
            except RequestError as error:
                raise StartupError(f"--lora-paths {name}: {error.problem}") from None

    @property
    def names(self) -> KeysView[str]:
        return self._by_name.keys()

    def listed(self) -> list[LoadAdapter]:
        """What would load each of them again."""
        named = self._by_name.items()
        return [LoadAdapter(name, each.path, each.id in self._pinned) for name, each in named]

    def outcome(self, error: RequestError | None = None) -> AdapterOutcome:
        """Of loading or unloading. As in SGLang, a refusal is in the reply."""
        paths = {name: adapter.path for name, adapter in self._by_name.items()}
        message = str(error or "")
        return AdapterOutcome(success=not error, error_message=message, loaded_adapters=paths)

    def find(self, field: str, name: str | None) -> Adapter | None:
        """None is the base model."""
        if not name:
            return None
        if adapter := self._by_name.get(name):
            return adapter
        hint = (
            "/v1/models lists those that are" if self._settings.has_adapters else f"it {_NO_ROOM}"
        )
        raise RequestError(field, f"no adapter called {shown(name)} is loaded: {hint}")

    def add_base_name(self, name: str) -> None:
        """The earlier names stay, since a client may have read one before a weight update."""
        self._base_names = self._base_names | {name}
        if self._settings.served_model_name == self._settings.model_path:  # so none was chosen
            self.base_name = name

    def name_of(self, model: str | None, lora_path: Any) -> str:
        """What a reply calls the model: the one that answers, whichever the request named."""
        adapter = self.named_in(model, lora_path)
        return adapter if adapter and isinstance(adapter, str) else self.base_name

    def named_in(self, model: str | None, given: Any = None) -> Any:
        """The `lora_path` of a request that has `given` one, but whose `model` may name one too."""
        bases = self._base_names
        if model is None:
            return given
        if not self._by_name.keys() & {model, LATEST[1:]} and model not in bases:
            model = model.removesuffix(LATEST)
        if model in self._by_name:
            name = model
        elif model in bases or model in UNNAMED:
            return given
        elif found := [each for each in bases if model.startswith(f"{each}:")]:
            name = model.removeprefix(f"{max(found, key=len)}:")
        elif not self._settings.has_adapters:  # so any name can only mean the base
            return given
        elif ":" in model:
            name = model.partition(":")[2]
        else:
            raise RequestError("model", f"{shown(model)} is not served: {self._choices()}")
        if self.find("model", name) is None:
            raise RequestError("model", "names no adapter after its colon")
        if is_set(given) and given != name:
            raise RequestError("lora_path", "differs from the adapter that model names: drop one")
        return name

    def load(self, asked: LoadAdapter) -> None:
        """A refusal leaves everything as it was."""
        if not self._settings.has_adapters:
            raise RequestError("lora_path", _NO_ROOM)
        name, pinned, path = asked.lora_name, asked.pinned, self._fetch(asked.lora_path)
        with self._supervisor.changing:
            self._check_room(name, pinned)
            adapter_id = next(self._ids)
            try:
                digest = self._supervisor.call(Call("load_adapter", (adapter_id, path)))
            except RequestError as error:
                self._publish()  # some replicas may have taken it
                raise RequestError("lora_path", error.problem) from None
            self._held.add(adapter := Adapter(adapter_id, path, digest))
            if pinned:
                self._pinned.add(adapter_id)
            self._by_name = self._by_name | {name: adapter}
            self._publish()

    def unload(self, asked: UnloadAdapter) -> None:
        name = asked.lora_name
        with self._supervisor.changing:
            self.find("lora_name", name)
            self._pinned.discard(self._by_name[name].id)
            self._by_name = {key: each for key, each in self._by_name.items() if key != name}
            self._publish()

    def _choices(self) -> str:
        names = [self.base_name, *self._by_name]
        rest = ", or another that /v1/models lists" if len(names) > _MAX_LISTED else ""
        return f"choose from {', '.join(f'{name!a:.200}' for name in names[:_MAX_LISTED])}{rest}"

    def _fetch(self, path: str) -> str:
        """Downloads here, where it holds up no step. Other machines must do so for themselves."""
        try:
            source = find_adapter(path, self._settings)
        except (StartupError, OSError, ValueError, RuntimeError) as error:  # also for an odd path
            raise RequestError("lora_path", f"{error!s:.300}") from None
        return path if self._settings.nnodes > 1 else str(source.absolute())

    def _check_room(self, name: str, pinned: bool) -> None:
        settings = self._settings
        if name == self.base_name:
            raise RequestError("lora_name", "is the model's own name: choose another")
        if name in self._by_name:
            raise RequestError("lora_name", "another adapter has that name: unload it first")
        if len(self._by_name) >= (limit := settings.max_loaded_loras or MAX_LOADED):
            raise RequestError("lora_name", f"--max-loaded-loras is {limit}: unload one first")
        if pinned and len(self._pinned) + 1 >= settings.max_loras_per_batch:
            problem = "one slot must be left to the other adapters: raise --max-loras-per-batch"
            raise RequestError("pinned", problem)

    def _publish(self) -> None:
        """Tells every worker, and any that replaces one, all that it must hold."""
        # Copies, since the call is kept, and must not keep an unloaded adapter alive.
        held = [Adapter(each.id, each.path, each.digest) for each in self._held]
        call = Call("keep_adapters", (held, sorted(self._pinned)))
        self._supervisor.change(call, "adapters", replay=call)
