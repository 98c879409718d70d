"""The engine behind every API: the offline `Engine` and the HTTP routes are thin layers on it.

    job = core.prepare({"text": "Oaks", "stream": True})  # raises RequestError
    with core.submit(job) as generation:  # leaving aborts whatever is unfinished
        for delta in generation:  # or `async for`; raises WorkerError
            ...

Any thread may call any method. `submit` and `abort` return at once. The others block, so an event
loop calls them through `asyncio.to_thread`.
"""

import random
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from sapwood import __version__
from sapwood.engine.checks import Checker
from sapwood.engine.client import WorkerClient
from sapwood.engine.generation import Generation
from sapwood.engine.job import NATIVE, Dialect, Job
from sapwood.engine.switchboard import Switchboard
from sapwood.models.checkpoint import fetch
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Load, Profile, WorkerInfo
from sapwood.protocol.settings import Settings
from sapwood.text.chat import ChatTemplate
from sapwood.text.tokenizer import Tokenizer


class Core:
    settings: Settings
    info: WorkerInfo
    tokenizer: Tokenizer | None  # None under --skip-tokenizer-init

    def __init__(self, settings: Settings) -> None:
        """Returns once the worker is ready. Raises StartupError."""

    @property
    def failure(self) -> str | None:
        """Why the worker is gone, or None while it serves."""

    def prepare(self, body: Mapping[str, Any], dialect: Dialect = NATIVE) -> Job:
        """Checks and tokenizes the body of a native request. Its values may be anything."""

    def chat_prompt(
        self,
        messages: object,
        *,
        template_kwargs: object = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Checks OpenAI-style messages (plain dicts) and renders them, for use as `input_ids`."""

    def submit(self, job: Job) -> Generation:
        """Starts the job. Iterate over the result, or take `results()` / `async_results()`."""

    def abort(self, rid_prefix: str) -> None:
        """Ends, with the reason "abort", every choice whose id starts so. "" ends them all."""

    def flush_cache(self, timeout_s: float = 0.0) -> bool:
        """Empties the prefix cache, unless requests are still running after `timeout_s`."""

    def load(self) -> Load: ...

    def start_profile(self) -> None: ...

    def stop_profile(self) -> Profile: ...

    def server_info(self) -> dict[str, Any]:
        """The reply of /get_server_info."""

    def model_info(self) -> dict[str, Any]:
        """The reply of /get_model_info. Does not block."""

    def shutdown(self) -> None:
        """Stops the worker. Happens by itself at exit, and when the core is collected."""
