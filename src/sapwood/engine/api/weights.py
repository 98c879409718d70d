"""Changes the weights of every replica, and releases and resumes their memory.

    stage and check | close the barrier, wait for earlier requests | write | open the barrier

Only writing changes anything, and a worker undoes a write that fails. So a refused update leaves
the old weights serving.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from sapwood.engine.api.given_tensors import Shape, TensorName, TensorPiece, announced
from sapwood.engine.api.successor import check_successor
from sapwood.engine.core import Core
from sapwood.engine.replicas.replay_log import Unrepeatable
from sapwood.models.checkpoint import TOKENIZER_FILES, Checkpoint
from sapwood.models.recipe import RECIPE_FILES
from sapwood.protocol.errors import RequestError, StartupError, WorkerError
from sapwood.protocol.messages import Call
from sapwood.protocol.schema import HIDDEN, doc, shaped

DEFAULT_GROUP = "weight_update_group"
UPDATED = "The weights are updated."

_POLL_S = 0.005
_FROM_TENSORS = Unrepeatable("its weights were updated from tensors, of which there is no file")
_RELEASED = Unrepeatable("its memory is released")

MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]
_Label = Annotated[str, Meta(max_length=256)]
_Rank = Annotated[int, Meta(ge=1, le=1 << 16)]


class UpdateTerms(Struct, kw_only=True):
    weight_version: Annotated[_Label, doc("The label that replies then carry.")] | None = None
    abort_all_requests: Annotated[bool, doc("Rather than wait for those that run.")] = False
    flush_cache: Annotated[bool, doc("Has no effect: the cache is always flushed.")] = True


class DiskUpdate(UpdateTerms, kw_only=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors", "pt"] | None = None


class TensorUpdate(UpdateTerms, kw_only=True):
    load_format: Annotated[Any, HIDDEN] = None

    def __post_init__(self) -> None:
        """SGLang's other formats send one flat tensor in place of those that are named."""
        if self.load_format not in (None, "auto"):
            raise RequestError("load_format", "is not supported: give tensors by checkpoint name")


class GroupUpdate(TensorUpdate, kw_only=True):
    """Give three lists, or one name with its dtype and its shape."""

    names: Annotated[Any, shaped(list[TensorName])] = None
    dtypes: Annotated[Any, shaped(list[str])] = None
    shapes: Annotated[Any, shaped(list[Shape])] = None
    name: Annotated[Any, shaped(TensorName)] = None
    dtype: Annotated[Any, shaped(str)] = None
    shape: Annotated[Any, shaped(Shape)] = None
    group_name: _Label = DEFAULT_GROUP


class LeaveGroup(Struct, kw_only=True):
    group_name: _Label = DEFAULT_GROUP


class JoinGroup(LeaveGroup, kw_only=True):
    master_address: Annotated[str, Meta(min_length=1, max_length=255)]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: _Rank
    world_size: _Rank
    backend: Literal["nccl", "gloo"] = "nccl"


class ReadWeights(Struct):
    name: TensorName
    truncate_size: Annotated[int, doc("How many rows.", ge=1, le=2**31)] = 100


class MemoryTags(Struct):
    tags: Annotated[MemoryTag | list[MemoryTag] | None, doc("By default, all.")] = None

    def chosen(self) -> frozenset[str]:
        tags = self.tags or get_args(MemoryTag)
        return frozenset([tags] if isinstance(tags, str) else tags)


class WeightUpdates:
    """One for each engine. Its methods block, take turns, and raise RequestError to refuse.

    The updates return how many requests they kept waiting.
    """

    def __init__(self, core: Core) -> None:
        self.released: frozenset[str] = frozenset()  # of `MemoryTag`
        self._core = core
        self._workers = core.supervisor
        self._lock = threading.Lock()

    def from_disk(self, update: DiskUpdate) -> int:
        settings, path = self._core.settings, update.model_path
        load_format = update.load_format or ("pt" if settings.load_format == "pt" else "auto")
        located = self._locate(path, load_format)
        check_successor(self._core, settings, Path(located))
        with self._updating("model_path"):
            stamp = self._workers.call(Call("stage_checkpoint", (located, load_format)))
            replay = Call("reload_checkpoint", (located, load_format, stamp))
            num_waiting = self._apply(update, replay)
            self._core.adapters.add_base_name(path)
            self._core.checkpoint = path, load_format
            return num_waiting

    def from_pieces(self, update: TensorUpdate, pieces: Iterable[TensorPiece], field: str) -> int:
        with self._updating(field):
            return self._from_tensors((Call("take_piece", tuple(each)) for each in pieces), update)

    def from_group(self, update: GroupUpdate) -> int:
        headers = announced(
            update.name if update.names is None else update.names,
            update.dtype if update.dtypes is None else update.dtypes,
            update.shape if update.shapes is None else update.shapes,
        )
        call = Call("take_broadcasts", (update.group_name or DEFAULT_GROUP, headers))
        with self._updating("names"):
            return self._from_tensors([call], update)

    def join_group(self, group: JoinGroup) -> None:
        """The ranks of each replica in turn follow `rank_offset`."""
        settings, name = self._core.settings, group.group_name or DEFAULT_GROUP
        if group.world_size < (least := group.rank_offset + settings.dp_size * settings.tp_size):
            raise RequestError("world_size", f"must be at least {least}, to hold every rank")
        meeting = group.master_address, group.master_port, group.backend

        def join(replica: int) -> Call:
            first_rank = group.rank_offset + replica * settings.tp_size
            return Call("join_group", (name, *meeting, first_rank, group.world_size))

        with self._lock, _blaming("group_name"):
            try:
                self._workers.call(join)
            except RequestError:
                self._workers.call(Call("leave_group", (name,)))  # some ranks may have joined
                raise

    def leave_group(self, group: LeaveGroup) -> None:
        with self._lock:
            self._workers.call(Call("leave_group", (group.group_name or DEFAULT_GROUP,)))

    def read(self, asked: ReadWeights) -> Any:
        with self._lock, _blaming("name"):
            self._require_weights("name")
            return self._workers.call(Call("read_weights", (asked.name, asked.truncate_size)))

    def release_memory(self, tags: MemoryTags) -> None:
        chosen = tags.chosen()
        with self._lock, self._barrier_closed(), _blaming("tags"):
            self.released |= chosen  # even if it fails halfway: only resuming makes it safe again
            call = Call("release_memory", (sorted(chosen - {"cuda_graph"}),))
            self._workers.change(call, "memory", replay=_RELEASED)

    def resume_memory(self, tags: MemoryTags) -> None:
        chosen = tags.chosen()
        with self._lock, _blaming("tags"):
            if not self.released:
                return
            # Graphs go with anything, and come back with the last.
            left = self.released - chosen - {"cuda_graph"}
            call = Call("resume_memory", (sorted(chosen - {"cuda_graph"}),))
            self._workers.call(call)  # so that a replica that is refused memory can try again
            self._workers.change(call, "memory", replay=_RELEASED if left else None)
            self.released = left
            self._open_barrier()

    @contextmanager
    def _updating(self, field: str) -> Iterator[None]:
        with self._lock, _blaming(field):
            self._require_weights(field)
            try:
                yield
            except BaseException:
                with suppress(WorkerError):
                    self._workers.call(Call("discard_weights"))
                raise

    def _from_tensors(self, deliveries: Iterable[Call], terms: UpdateTerms) -> int:
        with self._workers.changing:  # a replacement that joined halfway would lack some
            for call in deliveries:
                self._workers.call(call)
            self._workers.call(Call("stage_tensors"))
        return self._apply(terms, _FROM_TENSORS)

    def _apply(self, terms: UpdateTerms, replay: Call | Unrepeatable) -> int:
        with self._barrier_closed(aborts=terms.abort_all_requests):
            self._workers.change(Call("apply_weights"), "weights", replay=replay)
            if terms.weight_version is not None:
                self._workers.weight_version = terms.weight_version
            return self._core.load().num_waiting

    @contextmanager
    def _barrier_closed(self, *, aborts: bool = False) -> Iterator[None]:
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
            self._open_barrier()

    def _open_barrier(self) -> None:
        if not self.released:
            with suppress(WorkerError):
                self._workers.call(Call("open_barrier"))

    def _require_weights(self, field: str) -> None:
        if "weights" in self.released:
            problem = 'the weights are released: resume_memory_occupation(tags=["weights"]) first'
            raise RequestError(field, problem)

    def _locate(self, path: str, load_format: str) -> str:
        """Downloads here, where that holds up no request and alarms no watchdog."""
        settings = self._core.settings  # --revision is of that model, and of no other
        weights = "pytorch_model*.bin*" if load_format == "pt" else "model*.safetensors*"
        revision = settings.revision if path == settings.model_path else None
        try:
            checkpoint = Checkpoint(path, revision, settings.download_dir, mmproj=settings.mmproj)
            files = ["*config.json", *TOKENIZER_FILES, *RECIPE_FILES, weights, f"[0-9]_*/{weights}"]
            found = checkpoint.fetch(files)
            # A file keeps its own name, by which the other parts of a GGUF model are found.
            return str(found.resolve() if found.is_dir() else found.parent.resolve() / found.name)
        except (StartupError, OSError, ValueError, RuntimeError) as error:
            raise RequestError("model_path", f"{error!s:.500}") from None


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    """A worker's refusal names its call, which means nothing to the caller."""
    try:
        yield
    except RequestError as error:
        raise RequestError(field, error.problem) from None
