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
from typing import Any

import msgspec

from sapwood.engine.checks import Checker
from sapwood.engine.client import WorkerClient
from sapwood.engine.generation import Generation
from sapwood.engine.info import model_info, server_info
from sapwood.engine.job import NATIVE, Dialect, Job
from sapwood.engine.process import WorkerProcess
from sapwood.models.checkpoint import fetch
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Call, Load, Profile
from sapwood.protocol.settings import Settings
from sapwood.text.chat import ChatTemplate
from sapwood.text.tokenizer import TOKENIZER_FILES, Tokenizer

_FLUSH_RETRY_S = 0.02


class Core:
    """Owns one worker. Once that has gone, whatever needs it raises WorkerError."""

    def __init__(self, settings: Settings) -> None:
        """Returns once the worker is ready. Raises StartupError."""
        self.settings = settings
        process = WorkerProcess(settings)
        try:
            self.tokenizer, self._chat_template = _load_text(settings)  # while the worker loads
            self.info = process.wait_until_ready()
        except BaseException:
            process.stop()
            process.channel.connection.close()
            raise
        self.worker_pid = process.pid
        self._checker = Checker(settings, self.info, self.tokenizer)
        self._client = WorkerClient(process, self.tokenizer, settings.random_seed)
        self._close = weakref.finalize(self, self._client.close)

    @property
    def failure(self) -> str | None:
        """Why the worker is gone, or None while it serves."""
        return self._client.failure

    def prepare(self, body: Mapping[str, Any], dialect: Dialect = NATIVE) -> Job:
        """Checks and tokenizes the body of a native request. Its values may be anything."""
        try:
            return self._checker.job(body, dialect)
        except RequestError as error:
            raise RequestError(dialect.names.get(error.field, error.field), error.problem) from None

    def chat_prompt(
        self,
        messages: object,
        *,
        template_kwargs: object = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Checks OpenAI-style messages (plain dicts) and renders them, for use as `input_ids`."""
        if self.tokenizer is None:
            raise RequestError("messages", "need a tokenizer: start without --skip-tokenizer-init")
        if self._chat_template is None:
            raise RequestError("messages", "this model has no chat template: pass --chat-template")
        text = self._chat_template.render(
            messages, variables=template_kwargs, continue_final_message=continue_final_message
        )
        return self._checker.encode("messages", [text], add_special_tokens=False)[0]

    def submit(self, job: Job) -> Generation:
        """Starts the job. Iterate over the result, or take `results()` / `async_results()`."""
        return self._client.submit(job, owner=self)

    def abort(self, rid_prefix: str) -> None:
        """Ends, with the reason "abort", every choice whose id starts so. "" ends them all."""
        self._client.abort(rid_prefix)

    def flush_cache(self, timeout_s: float = 0.0) -> bool:
        """Empties the prefix cache, unless requests are still running after `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        while not self._client.call(Call("flush_cache")):
            if not time.monotonic() < deadline_s:
                return False
            time.sleep(_FLUSH_RETRY_S)
        return True

    def load(self) -> Load:
        return msgspec.convert(self._client.call(Call("load")), Load)

    def start_profile(self) -> None:
        self._client.call(Call("start_profile"))

    def stop_profile(self) -> Profile:
        return msgspec.convert(self._client.call(Call("stop_profile")), Profile)

    def server_info(self) -> dict[str, Any]:
        """The reply of /get_server_info."""
        tokens_per_s = self._client.throughput.tokens_per_s
        return server_info(self.settings, self.info, self.load(), tokens_per_s)

    def model_info(self) -> dict[str, Any]:
        """The reply of /get_model_info. Does not block."""
        return model_info(self.settings, self.info)

    def shutdown(self) -> None:
        """Stops the worker. Happens by itself at exit, and when the core is collected."""
        self._close()


def _load_text(settings: Settings) -> tuple[Tokenizer | None, ChatTemplate | None]:
    if settings.skip_tokenizer_init:
        return None, None
    folder = fetch(
        settings.tokenizer_path,
        TOKENIZER_FILES,
        # A revision names a commit of the model's repository, and of no other.
        revision=settings.revision if settings.tokenizer_path == settings.model_path else None,
        download_dir=settings.download_dir,
    )
    tokenizer = Tokenizer.load(folder, through_transformers=settings.tokenizer_mode == "slow")
    return tokenizer, ChatTemplate.load(folder, tokenizer.named_tokens, settings.chat_template)
