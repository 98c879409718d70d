"""The engine behind every API: the offline `Engine` and the HTTP routes are thin layers on it.

    job = core.prepare({"text": "Oaks", "stream": True})  # raises RequestError
    with core.submit(job) as generation:  # leaving aborts whatever is unfinished
        for delta in generation:  # or `async for`; raises WorkerError
            ...

Any thread may call any method. `submit` and `abort` return at once. The others block, so an event
loop calls them through `asyncio.to_thread`.
"""

import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import msgspec

from sapwood.engine.adapters import Adapters
from sapwood.engine.info import model_info, server_info
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.checks import MAX_NAME_CHARACTERS, Checker, check_preferred_params
from sapwood.engine.inputs.job import BACKGROUND, EVERYTHING, NATIVE, Dialect, Job, Selection
from sapwood.engine.inputs.media import Media
from sapwood.engine.inputs.reading import PromptReader
from sapwood.engine.inputs.sessions import sessions_by_tenant
from sapwood.engine.inputs.text_files import load_text
from sapwood.engine.outputs.generation import Generation
from sapwood.engine.replicas.process import WorkerProcess
from sapwood.engine.replicas.profiles import merged, trace_of
from sapwood.engine.replicas.supervisor import Supervisor, replica_settings, total_load
from sapwood.models.adapters.room import max_rank_for, modules_for
from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.messages import Call, Load, Profile
from sapwood.protocol.settings import Settings
from sapwood.protocol.tenants import ANONYMOUS

PAUSE_MODES = ("abort", "retract", "in_place")

_PAUSE = "pause"
_FLUSH_RETRY_S = 0.02
_MAX_RID_CHARACTERS = 2 * MAX_NAME_CHARACTERS  # a request's own may gain suffixes


class Core:
    """Owns the workers. While none serves, whatever needs one raises WorkerError."""

    def __init__(self, settings: Settings) -> None:
        """Returns once every worker is ready. Raises StartupError."""
        self.settings = settings = pin_commits(settings)
        self.sessions = sessions_by_tenant(settings)
        if settings.dp_size > 1 and settings.dist_init_addr:
            raise StartupError("--dist-init-addr: replicas cannot share one address; drop it")
        if settings.has_adapters:
            settings.max_lora_rank = max_rank_for(settings)
            settings.lora_target_modules = modules_for(settings)
        check_preferred_params(settings)
        with ExitStack() as on_failure:
            processes = []
            for index in range(settings.dp_size):
                processes.append(process := WorkerProcess(replica_settings(settings, index)))
                on_failure.callback(process.channel.connection.close)
                on_failure.callback(process.stop)
            self.tokenizer, self.chat_template = load_text(settings)  # while the workers load
            self.media = Media.load(settings, self.tokenizer)
            workers = [(process, process.wait_until_ready()) for process in processes]
            self.supervisor = Supervisor(settings, workers, self.tokenizer)
            on_failure.pop_all()
            on_failure.callback(self.supervisor.close)
            self.info = self.supervisor.info
            reader = PromptReader(settings, self.info, self.tokenizer, self.media)
            self.adapters = Adapters(settings, self.supervisor)
            self._checker = Checker(
                settings, self.info, self.tokenizer, reader, self.sessions, self.adapters
            )
            on_failure.pop_all()
        self.encode = reader.encode
        self._close = weakref.finalize(self, _close, self.supervisor, self._checker)

    @property
    def worker_pid(self) -> int:
        """The first replica's."""
        return self.supervisor.replicas[0].process.pid

    @property
    def failure(self) -> str | None:
        """Why no worker serves, or None while one does."""
        return self.supervisor.failure

    def prepare(
        self, body: Mapping[str, Any], dialect: Dialect = NATIVE, tenant: str = ANONYMOUS
    ) -> Job:
        """Checks and tokenizes the body of a native request. Its values may be anything."""
        try:
            return self._checker.job(body, dialect, tenant)
        except RequestError as error:
            raise RequestError(dialect.names.get(error.field, error.field), error.problem) from None

    def submit(self, job: Job, *, background: bool = False) -> Generation:
        """Starts the job. Iterate over the result, or take `results()` / `async_results()`.

        In the `background` it runs only on what other requests leave.
        """
        if background:
            prompts = [replace(prompt, priority=BACKGROUND) for prompt in job.prompts]
            job = replace(job, prompts=prompts)
        generation = self.supervisor.submit(job, owner=self)
        if turns := [turn for prompt in job.prompts for turn in prompt.turns]:
            self.sessions[job.prompts[0].tenant].add(turns)
        return generation

    def abort(self, selection: Selection = EVERYTHING) -> None:
        """Ends those choices, with the reason "abort"."""
        self.supervisor.dispatcher.abort(selection)

    def abort_request(
        self, rid: object, abort_all: object, prefix: object, tenant: str | None = None
    ) -> None:
        """`abort`, for a caller's unchecked values. An empty `rid` never ends everything."""
        if fields.flag("abort_all", abort_all):
            self.abort(Selection(tenant=tenant))
        elif rid:
            rid = fields.string("rid", rid, _MAX_RID_CHARACTERS)
            self.abort(Selection(rid, fields.flag("prefix", prefix), tenant))
        else:
            raise RequestError("rid", "give a request's id, or set abort_all")

    @property
    def is_paused(self) -> bool:
        return _PAUSE in self.supervisor.standing.changes

    def pause_generation(self, mode: object = None) -> None:
        """Holds all requests, once it has aborted them, or sent them back to wait, or neither."""
        mode = "abort" if mode is None else mode
        if mode not in PAUSE_MODES:
            raise RequestError("mode", f"must be one of {', '.join(PAUSE_MODES)}")
        if mode == "abort":
            self.abort()
        call = Call("pause", (mode == "retract",))
        self.supervisor.change(call, _PAUSE, replay=call)

    def continue_generation(self) -> None:
        self.supervisor.change(Call("resume"), _PAUSE, replay=None)

    def flush_cache(self, timeout_s: float = 0.0) -> bool:
        """Empties each replica's prefix cache, unless requests run there until `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        flushed: set[int] = set()
        while True:
            answers = self.supervisor.call_each(Call("flush_cache"))
            for index in filter(answers.get, answers):
                self.supervisor.dispatcher.forget_cache(index)
                flushed.add(index)
            if flushed >= answers.keys() or not time.monotonic() < deadline_s:
                return flushed >= answers.keys()
            time.sleep(_FLUSH_RETRY_S)

    def load(self) -> Load:
        """Of all replicas together."""
        return total_load(self.supervisor.loads().values())

    def start_profile(self, with_host: bool = False) -> None:
        self.supervisor.call(Call("start_profile", (with_host,)))

    def stop_profile(self, trace_path: str | None = None) -> Profile:
        def stop(index: int) -> Call:
            return Call("stop_profile", (trace_path and trace_of(index, trace_path),))

        return merged(msgspec.convert([*self.supervisor.call_each(stop).values()], list[Profile]))

    def server_info(self) -> dict[str, Any]:
        """The reply of /get_server_info."""
        return server_info(self.settings, self.supervisor)

    def model_info(self) -> dict[str, Any]:
        """The reply of /get_model_info. Does not block."""
        return model_info(self.settings, self.info, self.chat_template, self.media is not None)

    def shutdown(self) -> None:
        """Stops the workers. Happens by itself at exit, and when the core is collected."""
        self._close()


def _close(supervisor: Supervisor, checker: Checker) -> None:
    supervisor.close()
    if checker.grammars:
        checker.grammars.close()
