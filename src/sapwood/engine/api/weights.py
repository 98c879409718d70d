"""Changes the weights of every replica, and releases and resumes their memory.

    stage and check | close the barrier, wait for earlier requests | write | open the barrier

Only writing changes anything, and a worker undoes a write that fails. So a refused update leaves
the old weights serving.
"""

import copy
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sapwood.engine.api.given_tensors import MAX_NAME_CHARACTERS, Piece, announced
from sapwood.engine.api.successor import check_successor
from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.replicas.replay_log import Unrepeatable
from sapwood.models.checkpoint import TOKENIZER_FILES, Checkpoint
from sapwood.models.recipe import RECIPE_FILES
from sapwood.protocol.errors import RequestError, StartupError, WorkerError
from sapwood.protocol.messages import Call

DEFAULT_GROUP = "weight_update_group"
LOAD_FORMATS = ("auto", "safetensors", "pt")
BACKENDS = ("nccl", "gloo")
MEMORY_TAGS = ("weights", "kv_cache", "cuda_graph")
MAX_PATH_CHARACTERS = 4096
UPDATED = "The weights are updated."

_POLL_S = 0.005
_MAX_WORLD_SIZE = 1 << 16
_FROM_TENSORS = Unrepeatable("its weights were updated from tensors, of which there is no file")
_RELEASED = Unrepeatable("its memory is released")

Options = Mapping[str, Any]  # a request's fields, unchecked


class _Terms(NamedTuple):
    version: str | None
    aborts: bool


class WeightUpdates:
    """One for each engine. Its methods block, take turns, and raise RequestError to refuse.

    The updates return how many requests they kept waiting.
    """

    def __init__(self, core: Core) -> None:
        self.released: frozenset[str] = frozenset()  # of `MEMORY_TAGS`
        self._core = core
        self._at_start = copy.copy(core.settings)  # an update changes the core's own
        self._workers = core.supervisor
        self._lock = threading.Lock()

    def from_disk(self, options: Options) -> int:
        settings, given = self._core.settings, options.get("model_path")
        path = fields.string(
            "model_path", str(given) if isinstance(given, Path) else given, MAX_PATH_CHARACTERS
        )
        default = "pt" if self._at_start.load_format == "pt" else "auto"
        load_format = _choice("load_format", options.get("load_format") or default, LOAD_FORMATS)
        located = self._locate(path, load_format)
        check_successor(self._core, self._at_start, Path(located))
        with self._updating("model_path", options) as terms:
            stamp = self._workers.call(Call("stage_checkpoint", (located, load_format)))
            num_waiting = self._apply(
                terms, Call("reload_checkpoint", (located, load_format, stamp))
            )
            self._core.adapters.add_base_name(path)
            if settings.served_model_name == settings.model_path:
                settings.served_model_name = path
            settings.model_path, settings.load_format = path, load_format
            return num_waiting

    def from_pieces(self, pieces: Iterable[Piece], field: str, options: Options) -> int:
        _require_plain_tensors(options)
        with self._updating(field, options) as terms:
            return self._from_tensors((Call("take_piece", tuple(each)) for each in pieces), terms)

    def from_group(self, options: Options) -> int:
        def either(name: str) -> Any:
            return options.get(name) if options.get(f"{name}s") is None else options[f"{name}s"]

        _require_plain_tensors(options)
        headers = announced(either("name"), either("dtype"), either("shape"))
        group = _group_name(options)
        with self._updating("names", options) as terms:
            return self._from_tensors([Call("take_broadcasts", (group, headers))], terms)

    def join_group(self, options: Options) -> None:
        """The ranks of each replica in turn follow `rank_offset`."""
        settings, name = self._core.settings, _group_name(options)
        host = fields.string("master_address", options.get("master_address"), 255)
        if not host:
            raise RequestError("master_address", "is empty: give the trainer's host")
        port = fields.integer("master_port", options.get("master_port"), 1, 65535)
        backend = _choice("backend", options.get("backend") or "nccl", BACKENDS)
        offset = fields.integer("rank_offset", options.get("rank_offset"), 1, _MAX_WORLD_SIZE)
        least = offset + settings.dp_size * settings.tp_size
        size = fields.integer("world_size", options.get("world_size"), least, _MAX_WORLD_SIZE)

        def join(replica: int) -> Call:
            first_rank = offset + replica * settings.tp_size
            return Call("join_group", (name, host, port, backend, first_rank, size))

        with self._lock, _blaming("group_name"):
            try:
                self._workers.call(join)
            except RequestError:
                self._workers.call(Call("leave_group", (name,)))  # some ranks may have joined
                raise

    def leave_group(self, options: Options) -> None:
        with self._lock:
            self._workers.call(Call("leave_group", (_group_name(options),)))

    def read(self, options: Options) -> Any:
        name = fields.string("name", options.get("name"), MAX_NAME_CHARACTERS)
        rows = fields.integer("truncate_size", options.get("truncate_size"), 1, 2**31, 100)
        with self._lock, _blaming("name"):
            self._require_weights("name")
            return self._workers.call(Call("read_weights", (name, rows)))

    def release_memory(self, options: Options) -> None:
        chosen = _tags(options.get("tags"))
        with self._lock, self._gate_closed(), _blaming("tags"):
            self.released |= chosen  # even if it fails halfway: only resuming makes it safe again
            call = Call("release_memory", (sorted(chosen - {"cuda_graph"}),))
            self._workers.change(call, "memory", replay=_RELEASED)

    def resume_memory(self, options: Options) -> None:
        chosen = _tags(options.get("tags"))
        with self._lock, _blaming("tags"):
            if not self.released:
                return
            # Graphs go with anything, and come back with the last.
            left = self.released - chosen - {"cuda_graph"}
            call = Call("resume_memory", (sorted(chosen - {"cuda_graph"}),))
            self._workers.call(call)  # so that a replica that is refused memory can try again
            self._workers.change(call, "memory", replay=_RELEASED if left else None)
            self.released = left
            self._open_gate()

    @contextmanager
    def _updating(self, field: str, options: Options) -> Iterator[_Terms]:
        if (version := options.get("weight_version")) is not None:
            version = fields.string("weight_version", version, 256)
        aborts = fields.flag("abort_all_requests", options.get("abort_all_requests"))
        fields.flag("flush_cache", options.get("flush_cache"))  # it is always flushed
        with self._lock, _blaming(field):
            self._require_weights(field)
            try:
                yield _Terms(version, aborts)
            except BaseException:
                with suppress(WorkerError):
                    self._workers.call(Call("discard_weights"))
                raise

    def _from_tensors(self, deliveries: Iterable[Call], terms: _Terms) -> int:
        with self._workers.changing:  # a replacement that joined halfway would lack some
            for call in deliveries:
                self._workers.call(call)
            self._workers.call(Call("stage_tensors"))
        return self._apply(terms, _FROM_TENSORS)

    def _apply(self, terms: _Terms, replay: Call | Unrepeatable) -> int:
        with self._gate_closed(aborts=terms.aborts):
            self._workers.change(Call("apply_weights"), "weights", replay=replay)
            if terms.version is not None:
                self._core.settings.weight_version = terms.version
            return self._core.load().num_waiting

    @contextmanager
    def _gate_closed(self, *, aborts: bool = False) -> Iterator[None]:
        """Within it no request runs, no KV is cached, and no replacement joins the workers."""
        try:
            if aborts:  # behind the barrier, or a client's retry could slip in and be waited for
                self._workers.call(Call("close_barrier"))
                self._core.abort()
            while True:
                # Not held while waiting, since a pause may be what ends the wait.
                with self._workers.changing:
                    is_empty = self._workers.call_each(Call("close_barrier"))
                    if all(is_empty.values()):
                        for index in is_empty:
                            self._workers.dispatcher.forget_cache(index)
                        yield
                        return
                time.sleep(_POLL_S)
        finally:
            self._open_gate()

    def _open_gate(self) -> None:
        if not self.released:
            with suppress(WorkerError):
                self._workers.call(Call("open_barrier"))

    def _require_weights(self, field: str) -> None:
        if "weights" in self.released:
            problem = 'the weights are released: resume_memory_occupation(tags=["weights"]) first'
            raise RequestError(field, problem)

    def _locate(self, path: str, load_format: str) -> str:
        """Downloads here, where that holds up no request and alarms no watchdog."""
        settings = self._at_start  # --revision is of that model, and of no other
        if not path:
            raise RequestError("model_path", "is empty: name a checkpoint's folder")
        weights = "pytorch_model*.bin*" if load_format == "pt" else "model*.safetensors*"
        revision = settings.revision if path == settings.model_path else None
        try:
            checkpoint = Checkpoint(path, revision, settings.download_dir)
            files = ["*config.json", *TOKENIZER_FILES, *RECIPE_FILES, weights, f"[0-9]_*/{weights}"]
            return str(checkpoint.fetch(files).resolve())
        except (StartupError, OSError, ValueError, RuntimeError) as error:
            raise RequestError("model_path", f"{error!s:.500}") from None


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    """A worker's refusal names its call, which means nothing to the caller."""
    try:
        yield
    except RequestError as error:
        raise RequestError(field, error.problem) from None


def _require_plain_tensors(options: Options) -> None:
    """SGLang's other formats send one flat tensor in place of those that are named."""
    if options.get("load_format") not in (None, "auto"):
        raise RequestError("load_format", "is not supported: give tensors by checkpoint name")


def _choice(field: str, value: object, known: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in known:
        raise RequestError(field, f"must be one of {', '.join(known)}, not {fields.shown(value)}")
    return value


def _tags(given: object) -> frozenset[str]:
    tags = fields.strings("tags", given, 8, 32) or MEMORY_TAGS
    return frozenset(_choice("tags", tag, MEMORY_TAGS) for tag in tags)


def _group_name(options: Options) -> str:
    return fields.string("group_name", options.get("group_name") or DEFAULT_GROUP, 256)
