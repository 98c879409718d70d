"""The engine behind every API: the offline `Engine` and the HTTP routes are thin layers on it.

    job = core.prepare(GenerateInput(text="Oaks"), JobOptions(stream=True))  # raises RequestError
    with core.submit(job) as generation:  # leaving aborts whatever is unfinished
        for delta in generation:  # or `async for`; raises WorkerError
            ...

Any thread may call any method. `submit` and `abort` return at once. The others block, so an event
loop calls them through `asyncio.to_thread`.
"""

import time
import weakref
from contextlib import ExitStack
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from sapwood.engine.adapters import AdapterRegistry
from sapwood.engine.inputs.checks import Checker, check_preferred_params
from sapwood.engine.inputs.generate_input import MAX_NAME_CHARACTERS, Inputs
from sapwood.engine.inputs.job import BACKGROUND, EVERYTHING, Job, JobOptions, Selection
from sapwood.engine.inputs.media import MediaExpander
from sapwood.engine.inputs.reading import PromptReader
from sapwood.engine.inputs.sessions import SessionsByTenant
from sapwood.engine.inputs.text_files import load_text
from sapwood.engine.outputs.generation import Generation
from sapwood.engine.replicas.process import WorkerProcess
from sapwood.engine.replicas.profiles import merged, trace_of
from sapwood.engine.replicas.supervisor import Supervisor, replica_settings, total_load
from sapwood.models.adapters.room import max_rank_for, modules_for
from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.messages import Call, Load, Profile
from sapwood.protocol.schema import doc
from sapwood.protocol.settings import ModelSettings

PauseMode = Literal["abort", "retract", "in_place"]

_PAUSE = "pause"
_FLUSH_RETRY_S = 0.02


class AbortBody(Struct):
    rid: Annotated[str, Meta(max_length=2 * MAX_NAME_CHARACTERS)] = ""  # it may have suffixes
    prefix: Annotated[bool, doc("All whose id starts so.")] = False
    abort_all: bool = False

    def selection(self, tenant: str | None = None) -> Selection:
        """An empty `rid` never ends everything."""
        if not (self.abort_all or self.rid):
            raise RequestError("rid", "give a request's id, or set abort_all")
        return Selection(None if self.abort_all else self.rid, self.prefix, tenant)


class Core:
    """Owns the workers. While none serves, whatever needs one raises WorkerError."""

    def __init__(
        self,
        settings: ModelSettings,
        num_tenants: int = 1,
        sessions: SessionsByTenant | None = None,
    ) -> None:
        """Returns once every worker is ready. `sessions` may be older. Raises StartupError."""
        settings = pin_commits(settings)
        self.sessions = SessionsByTenant(num_tenants) if sessions is None else sessions
        if settings.dp_size > 1 and settings.dist_init_addr:
            raise StartupError("--dist-init-addr: replicas cannot share one address; drop it")
        if settings.has_adapters:
            settings = settings.replace(max_lora_rank=max_rank_for(settings))
            settings = settings.replace(lora_target_modules=modules_for(settings))
        self.settings = settings  # as at the start
        self.checkpoint = settings.model_path, settings.load_format  # until a weight update
        check_preferred_params(settings)
        with ExitStack() as on_failure:
            processes = []
            for index in range(settings.dp_size):
                processes.append(process := WorkerProcess(replica_settings(settings, index)))
                on_failure.callback(process.channel.connection.close)
                on_failure.callback(process.stop)
            try:
                self.tokenizer, self.chat_template = load_text(settings)  # while the workers load
            except StartupError:
                from sapwood.models.config import read_config  # which imports PyTorch

                read_config(settings)  # no tokenizer would mend a model that cannot run
                raise
            self.media = MediaExpander.load(settings, self.tokenizer)
            workers = [(process, process.wait_until_ready()) for process in processes]
            self.supervisor = Supervisor(settings, workers, self.tokenizer, num_tenants)
            on_failure.pop_all()
            on_failure.callback(self.supervisor.close)
            self.info = self.supervisor.info
            reader = PromptReader(settings, self.info, self.tokenizer, self.media)
            self.adapters = AdapterRegistry(settings, self.supervisor)
            self._checker = Checker(
                settings, self.info, self.tokenizer, reader, self.sessions, self.adapters.find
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

    def prepare(self, inputs: Inputs, options: JobOptions) -> Job:
        """Checks them against the model, tokenizes, reads their media and compiles grammars."""
        return self._checker.job(inputs, options)

    def submit(self, job: Job, *, background: bool = False) -> Generation:
        """Starts the job. Iterate over the result, or take `results()` / `async_results()`.

        In the `background` it runs only on what other requests leave.
        """
        if background:
            for prompt in job.prompts:
                prompt.request = structs.replace(prompt.request, priority=BACKGROUND)
        generation = self.supervisor.submit(job, owner=self)
        if turns := [turn for prompt in job.prompts for turn in prompt.turns]:
            self.sessions[job.options.tenant].add(turns)
        return generation

    def abort(self, selection: Selection = EVERYTHING) -> None:
        """Ends those choices, with the reason "abort"."""
        self.supervisor.dispatcher.abort(selection)

    @property
    def is_paused(self) -> bool:
        return _PAUSE in self.supervisor.replay_log.changes

    def pause_generation(self, mode: PauseMode) -> None:
        """Holds all requests, once it has aborted them, or sent them back to wait, or neither."""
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

    def shutdown(self) -> None:
        """Stops the workers. Happens by itself at exit, and when the core is collected."""
        self._close()


def _close(supervisor: Supervisor, checker: Checker) -> None:
    supervisor.close()
    if checker.grammars:
        checker.grammars.close()
