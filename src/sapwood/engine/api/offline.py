"""`sapwood.Engine`: the engine as a library, with no HTTP."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from sapwood.engine.adapters import LoadAdapter, UnloadAdapter
from sapwood.engine.api.bodies import GenerateBody, bare_names
from sapwood.engine.api.given_tensors import pieces_of_tensors
from sapwood.engine.api.info import model_info, server_info
from sapwood.engine.api.pooling import PoolingBody, Ranked, RerankBody, Reranking, encoded, joined
from sapwood.engine.api.progress import progress
from sapwood.engine.api.replies import GenerateReply, NativeReplies
from sapwood.engine.api.score import ScoreBody, Scoring
from sapwood.engine.api.weights import (
    DEFAULT_GROUP,
    UPDATED,
    DiskUpdate,
    GroupUpdate,
    JoinGroup,
    LeaveGroup,
    MemoryTags,
    ReadWeights,
    TensorUpdate,
    WeightUpdates,
)
from sapwood.engine.core import AbortBody, Core, PauseMode
from sapwood.engine.inputs.generate_input import inputs_of
from sapwood.engine.inputs.job import Job
from sapwood.engine.inputs.sessions import SessionId
from sapwood.engine.outputs.generation import Generation
from sapwood.engine.replicas.node import run_node
from sapwood.protocol.errors import RequestError, renamed
from sapwood.protocol.json import Json
from sapwood.protocol.messages import Profile
from sapwood.protocol.schema import as_plain, convert, from_python
from sapwood.protocol.settings import ServerArgs
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.worker.sampling.processors.registry import entries_of

_NAMES = {"text": "prompt"}


class Engine:
    """Runs a model in a worker process. Any thread and any event loop may use it.

    Takes the server's settings as keywords, or one `ServerArgs` as `server_args`. A bad request
    raises ValueError, and leaves the engine as it was.
    """

    def __init__(
        self, model_path: Any = None, *, server_args: ServerArgs | None = None, **settings: Any
    ) -> None:
        if server_args is not None:
            if model_path is not None or settings or not isinstance(server_args, ServerArgs):
                raise ValueError("server_args: give one ServerArgs, or else keywords without it")
            entries = tuple(entries_of(vars(server_args)))
            chosen = server_args.replace(custom_logit_processors=entries)
        else:
            settings["custom_logit_processors"] = entries_of(settings)
            chosen = ServerArgs(model_path, **{"log_level": "error"} | settings)
        self._server_settings, model_settings = chosen.split()
        if chosen.node_rank:  # this machine only lends its ranks, until the first one shuts down
            run_node(model_settings)
            raise SystemExit
        self._core = Core(model_settings)
        self._updates = WeightUpdates(self._core)

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        image_data: Any = None,
        return_logprob: bool | list[bool] | None = False,
        logprob_start_len: int | list[int] | None = None,
        top_logprobs_num: int | list[int] | None = None,
        token_ids_logprob: list[int] | list[list[int]] | None = None,
        lora_path: str | list[str | None] | None = None,
        custom_logit_processor: Any = None,
        return_hidden_states: bool = False,
        stream: bool = False,
        *,
        rid: str | list[str] | None = None,
        return_text_in_logprobs: bool = False,
        cache_salt: str | list[str] | None = None,
        add_special_tokens: bool = True,
        input_embeds: Any = None,
        video_data: Any = None,
        modalities: Any = None,
        session_params: dict[str, Any] | list[dict[str, Any]] | None = None,
        priority: int | list[int] | None = None,
        progress_bar: bool | None = None,
    ) -> Any:
        """Returns a dict of `text`, `output_ids` and `meta_info`, or a list of them for a batch.

        With `stream`, returns an iterator of such dicts. Dropping it aborts the request.
        """
        job = self._prepare(locals())
        generation, replies = self._submit(job), NativeReplies(self._core, job)
        if job.stream:
            return _stream(generation, replies)
        done: dict[int, GenerateReply] = {}
        with generation, progress(job.num_choices, _shows_bar(job, progress_bar)) as advance:
            for result in generation:
                done[result.index] = replies.reply(result)
                advance(result)
        return _in_order(job, done)

    async def async_generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what `generate` does. With `stream`, the awaited value is an async iterator."""
        given = _GENERATE.bind(self, *args, **kwargs).arguments
        job = await asyncio.to_thread(self._prepare, given)
        generation, replies = self._submit(job), NativeReplies(self._core, job)
        if job.stream:
            return _async_stream(generation, replies)
        done: dict[int, GenerateReply] = {}
        shows_bar = _shows_bar(job, given.get("progress_bar"))
        with generation, progress(job.num_choices, shows_bar) as advance:
            async for result in generation:
                done[result.index] = replies.reply(result)
                advance(result)
        return _in_order(job, done)

    def encode(
        self,
        prompt: str | list[str],
        image_data: Any = None,
        lora_path: Any = None,
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Any:
        """A dict of `embedding` and `meta_info`, or a list of them. A classifier gives scores."""
        arguments = dict(locals())
        with ExitStack() as running:
            parts = self._start_pooling(arguments, running)
            return joined([encoded(job, generation) for job, generation in parts])

    async def async_encode(
        self,
        prompt: str | list[str],
        image_data: Any = None,
        lora_path: Any = None,
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Any:
        arguments = dict(locals())
        with ExitStack() as running:
            parts = await asyncio.to_thread(self._start_pooling, arguments, running)
            return joined([encoded(job, await each.async_results()) for job, each in parts])

    def rerank(
        self,
        query: str,
        documents: list[str],
        top_n: int | None = None,
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[Ranked]:
        """The documents, best first, each with its `score` and its `index` in the list given."""
        reranking = Reranking(
            self._core, from_python(locals(), RerankBody), ANONYMOUS, is_trusted=True
        )
        return reranking.whole(self._submit(reranking.job).results())

    def score(
        self,
        query: str | list[int],
        items: str | list[str] | list[list[int]],
        label_token_ids: list[int],
        apply_softmax: bool = False,
        item_first: bool = False,
        lora_path: str | None = None,
    ) -> list[list[float]]:
        """For each item, each label's probability of following the query and the item."""
        scoring = Scoring(self._core, from_python(locals(), ScoreBody), ANONYMOUS, is_trusted=True)
        return scoring.scores(self._submit(scoring.job).results())

    def load_lora_adapter(self, lora_name: str, lora_path: Any, pinned: bool = False) -> Json:
        """Loads a PEFT folder. A refusal is not raised: see `success` and `error_message`."""
        return self._change_adapters(self._core.adapters.load, LoadAdapter, locals())

    def unload_lora_adapter(self, lora_name: str) -> Json:
        """Requests that have been accepted finish with the adapter."""
        return self._change_adapters(self._core.adapters.unload, UnloadAdapter, locals())

    def open_session(self, capacity_of_str_len: int = 0, session_id: str | None = None) -> str:
        """Returns the id for `session_params`. As in SGLang, the capacity has no effect."""
        return self._core.sessions[ANONYMOUS].open(
            _checked("session_id", session_id, SessionId | None)
        )

    def close_session(self, session_id: str) -> None:
        self._core.sessions[ANONYMOUS].close(_checked("session_id", session_id, SessionId))

    def pause_generation(self, mode: str = "abort") -> None:
        """Holds generation. Running requests are aborted, `retract`ed or kept `in_place`."""
        self._core.pause_generation(_checked("mode", mode, PauseMode | None) or "abort")

    def continue_generation(self) -> None:
        self._core.continue_generation()

    def abort_request(
        self, rid: str | None = None, abort_all: bool = False, *, prefix: bool = False
    ) -> None:
        """Ends that request, or with `prefix` all whose id starts so. They keep their output."""
        self._core.abort(from_python(locals(), AbortBody).selection())

    def flush_cache(self) -> bool:
        """Empties the prefix cache. Returns False, and does nothing, while requests run."""
        return self._core.flush_cache()

    def update_weights_from_disk(
        self,
        model_path: Any,
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> tuple[bool, str, int]:
        """Returns whether it worked, a message, and how many requests it kept waiting."""
        try:
            return True, UPDATED, self._updates.from_disk(from_python(locals(), DiskUpdate))
        except RequestError as error:
            return False, str(error), 0

    def update_weights_from_tensor(
        self,
        named_tensors: Any,
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> tuple[bool, str]:
        """Takes any of the model's tensors, whole, as (name, tensor) pairs or a dict."""
        pieces = pieces_of_tensors(named_tensors)
        update = partial(self._updates.from_pieces, pieces=pieces, field="named_tensors")
        return _outcome(UPDATED, update, TensorUpdate, locals())

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> tuple[bool, str]:
        """Joins a trainer's process group, and returns once the trainer has too."""
        return _outcome("The group has formed.", self._updates.join_group, JoinGroup, locals())

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> tuple[bool, str]:
        return _outcome("The group is gone.", self._updates.leave_group, LeaveGroup, locals())

    def update_weights_from_distributed(
        self,
        names: Any = None,
        dtypes: Any = None,
        shapes: Any = None,
        group_name: str = DEFAULT_GROUP,
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        name: str | None = None,
        dtype: Any = None,
        shape: Any = None,
    ) -> tuple[bool, str]:
        """Takes what the group's rank 0 broadcasts, in the order named: one tensor, or lists."""
        return _outcome(UPDATED, self._updates.from_group, GroupUpdate, locals())

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> Any:
        """A tensor's leading rows, as lists."""
        return self._updates.read(from_python(locals(), ReadWeights))

    def release_memory_occupation(self, tags: list[str] | None = None) -> None:
        """Frees the device's memory: that of "weights", of the "kv_cache", or by default both."""
        self._updates.release_memory(from_python(locals(), MemoryTags))

    def resume_memory_occupation(self, tags: list[str] | None = None) -> None:
        self._updates.resume_memory(from_python(locals(), MemoryTags))

    def get_server_info(self) -> dict[str, Any]:
        """The settings in force. `internal_states` holds each replica's present load."""
        return server_info(self._core, self._server_settings)

    def get_model_info(self) -> dict[str, Any]:
        return dict(model_info(self._core))

    def start_profile(self) -> None:
        """Starts recording which kernels run."""
        self._core.start_profile()

    def stop_profile(self) -> Profile:
        return self._core.stop_profile()

    def shutdown(self) -> None:
        """Stops the worker. Also happens at exit, and when the engine is collected."""
        self._core.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _submit(self, job: Job) -> Generation:
        if self._updates.released:  # it would wait, most likely for the very thread that waits
            raise RequestError("memory", "is released: call resume_memory_occupation() first")
        return self._core.submit(job)

    def _prepare(self, arguments: dict[str, Any]) -> Job:
        """The arguments of `generate` are the fields of /generate, save for one name."""
        _checked("progress_bar", arguments.get("progress_bar"), bool | None)
        with renamed(_NAMES):
            with bare_names():
                body = _generate_body(arguments | {"text": arguments.get("prompt")})
            inputs = inputs_of(body, is_trusted=True)
            return self._core.prepare(inputs, body.options(is_trusted=True))

    def _start_pooling(self, arguments: Json, running: ExitStack) -> list[tuple[Job, Generation]]:
        with renamed(_NAMES):
            body = from_python(arguments | {"text": arguments["prompt"]}, PoolingBody)
            jobs = body.jobs(self._core)
            return [(job, running.enter_context(self._submit(job))) for job in jobs]

    def _change_adapters(self, change: Callable[[Any], None], kind: Any, arguments: Json) -> Json:
        try:
            change(from_python(arguments, kind))
        except RequestError as error:
            return self._core.adapters.outcome(error)
        return self._core.adapters.outcome()


_GENERATE = inspect.signature(Engine.generate)
Engine.async_generate.__signature__ = _GENERATE  # type: ignore[attr-defined]


def _generate_body(arguments: Json) -> GenerateBody:
    """In a list, sampling parameters that are one object are checked once, and stay one."""
    if not isinstance(given := arguments.get("sampling_params"), list | tuple):
        return from_python(arguments, GenerateBody)
    firsts: dict[int, int] = {}
    places = [firsts.setdefault(id(each), place) for place, each in enumerate(given)]
    once = [each if places[place] == place else None for place, each in enumerate(given)]
    body = from_python(arguments | {"sampling_params": once}, GenerateBody)
    checked: Any = body.sampling_params
    return replace(body, sampling_params=[checked[place] for place in places])


def _checked(name: str, value: object, kind: Any) -> Any:
    return convert(as_plain(value, name), kind, name)


def _outcome(
    message: str, act: Callable[[Any], object], kind: Any, arguments: Json
) -> tuple[bool, str]:
    try:
        act(from_python(arguments, kind))
    except RequestError as error:
        return False, str(error)
    return True, message


def _shows_bar(job: Job, progress_bar: bool | None) -> bool:
    if progress_bar is None:
        return job.num_choices > 1 and sys.stderr is not None and sys.stderr.isatty()
    return progress_bar


def _in_order(job: Job, replies: dict[int, GenerateReply]) -> Any:
    return [replies[index] for index in range(job.num_choices)] if job.is_batch else replies[0]


def _stream(generation: Generation, replies: NativeReplies) -> Iterator[GenerateReply]:
    with generation:
        for delta in generation:
            yield replies.reply(delta)


async def _async_stream(
    generation: Generation, replies: NativeReplies
) -> AsyncIterator[GenerateReply]:
    with generation:
        async for delta in generation:
            yield replies.reply(delta)
